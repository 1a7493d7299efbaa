import json

import pytest

from ebpf_egress.errors import InvalidInput
from ebpf_egress.node.control import Caller, NeedFile, parse_request
from ebpf_egress.node.operations import Operations

OPERATIONS = object.__new__(Operations).table()


def line(op, args, **more):
    return json.dumps({"v": 1, "op": op, "args": args} | more).encode()


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("status", {}),
        ("status", {"run": None, "all": True}),
        ("wait", {"run": "r", "timeout": 1}),
        ("wait", {"run": "r", "timeout": 0.5}),
        ("narrow", {"run": "r", "drop": ["a", "b"]}),
        ("attach", {"flags": {"allow": ["a.test"]}, "cgroup": "/c", "sandbox": {"pod": "p"}}),
    ],
)
def test_a_call_that_fits_is_taken_as_it_is(op, args):
    assert parse_request(line(op, args, files={"c": []}), OPERATIONS) == (op, args, {"c": []})


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (b"status", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (line("status", {"run": "\ud800"}), "well-formed text"),
        (line("status", {}, v=2), "version 1"),
        (line("table", {}), "no operation"),
        (line("_describe", {"run": "r"}), "no operation"),
        (line(["status"], {}), "no operation"),
        (line("status", []), "no operation"),
        (line("revoke", {}), '"run"'),
        (line("revoke", {"run": None}), '"run"'),
        (line("revoke", {"run": "r", "caller": {"uid": 0}}), '"caller"'),
        (line("narrow", {"run": "r", "drop": "web"}), '"drop"'),
        (line("narrow", {"run": "r", "drop": [1]}), '"drop"'),
        (line("finish", {"run": "r", "follow": "false"}), '"follow"'),
        (line("widen", {"run": "r", "flags": {}, "by": "b"}), '"ticket"'),
    ],
)
def test_any_other_is_refused_with_its_cause(request_, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_request(request_, OPERATIONS)


def test_files_come_from_the_caller_and_never_from_the_daemons_disk():
    every_byte = bytes(range(256))
    caller = Caller(1, 0, {"folder": [["caf\udce9.yaml", every_byte.decode("latin-1")]]})
    assert caller.read("folder") == [("caf\\udce9.yaml", every_byte)]
    with pytest.raises(NeedFile):
        caller.read(__file__)
