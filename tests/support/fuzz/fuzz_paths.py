"""`except` and `exact`. No origin below reads an allowed path as excepted, or as another path."""

import posixpath
import re
from itertools import permutations
from urllib.parse import unquote

from ebpf_egress.policy.decide.verdict import decide
from ebpf_egress.policy.request import RequestFacts
from tests.support.policies import NOW, policy

EXCEPT = policy("destination: a.test/a, except: [/a/b/c]")
EXACT = policy("destination: 'a.test/a/*%2F*/c', exact: true")
SEEDS = [b"b/c", b"b/d/../%63", b"x/y/../z;p", b"B%2Fx/c", b"b%5C.%252e/c/"]
STEPS = [
    unquote,
    lambda path: re.sub(";[^/]*", "", path),
    lambda path: posixpath.normpath(path.replace("\\", "/")),
]
ORIGINS = [steps for length in range(4) for steps in permutations([*STEPS, unquote], length)]


def readings(path):
    for steps in ORIGINS:
        read = path
        for step in steps:
            read = step(read)
        yield read.lower()


def check(data):
    path = "/a/" + data[:60].decode("ascii", "surrogateescape")
    request = RequestFacts("https", "a.test", 443, "GET", path)
    if decide(EXCEPT, request, NOW).allowed:
        assert not any(f"{read}/".startswith("/a/b/c/") for read in readings(path))
    if decide(EXACT, request, NOW).allowed:
        assert all(read.rstrip("/").count("/") <= 4 for read in readings(path))
