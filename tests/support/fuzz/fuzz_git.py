"""The reader of git pushes. It gives one answer however the bytes are cut, and misses no command."""

import gzip
import re

from ebpf_egress.policy.matchers.git_push import PROBE, PushReader
from ebpf_egress.policy.matchers.messages import UnreadableMessage
from tests.support.operations import push

BODY = push("refs/heads/agent/x", "refs/tags/v1", options=["ci.skip"], shallow=True)
SEEDS = [b"\0" + BODY, b"\1" + gzip.compress(BODY), b"\0" + push(":refs/heads/main"), b"\0" + b"0000"]


def read(coding, pieces):
    reader = PushReader(coding)
    try:
        return next(filter(None, map(reader.feed, pieces)), None)
    except UnreadableMessage:
        return None


def refs_as_git_reads_them(body):
    while (length := int(body[:4], 16)) > 0:
        line, body = body[4:length].removesuffix(b"\n").partition(b"\0")[0], body[length:]
        if not line.startswith(b"shallow "):
            yield line.split(b" ", 2)[2].decode()


def check(data):
    is_gzip, body = sum(data[:1]) % 2, data[1:]
    found = read(b"gzip" if is_gzip else b"", [body])
    if is_gzip:
        return
    assert found == read(b"", [body[at : at + 3] for at in range(0, len(body), 3)])
    if found and found != (PROBE,):
        refs = [name.split(" ", 1)[1] for name in found if re.match("(push|delete) ", name)]
        assert refs == list(refs_as_git_reads_them(body))
