import json
import subprocess
import sys

import pytest

from ebpf_egress.errors import InvalidInput
from ebpf_egress.model import control as calls
from ebpf_egress.node.control import Caller, NeedFile, parse_request


def line(op, args, **more):
    return json.dumps({"v": 1, "op": op, "args": args} | more).encode()


@pytest.mark.parametrize(
    ("op", "args", "call"),
    [
        ("status", {}, calls.StatusCall()),
        ("status", {"run": None, "all": True}, calls.StatusCall(all=True)),
        ("wait", {"run": "r", "timeout": 1}, calls.WaitCall("r", timeout=1)),
        ("wait", {"run": "r", "timeout": 0.5}, calls.WaitCall("r", timeout=0.5)),
        ("narrow", {"run": "r", "drop": ["a", "b"]}, calls.NarrowCall("r", ["a", "b"])),
        ("give_way", {}, calls.HandoverCall()),
        (
            "attach",
            {"flags": {"allow": ["a.test"]}, "cgroup": "/c", "sandbox": {"pod": "p"}},
            calls.AttachCall({"allow": ["a.test"]}, cgroup="/c", sandbox={"pod": "p"}),
        ),
        (
            "attach",
            {
                "flags": {},
                "authorization": {"parent": "p", "by": "b", "ticket": "t", "budget": {"window": 5}},
            },
            calls.AttachCall({}, authorization=calls.RemoteAuthorization("b", "t", "p", {"window": 5})),
        ),
    ],
)
def test_a_call_that_fits_is_taken_as_it_is(op, args, call):
    assert parse_request(line(op, args, files={"c": []})) == (call, {"c": []}, None, {})


def test_a_call_id_is_passed_on():
    assert parse_request(line("trust", {}, call_id="0a" * 16)).call_id == "0a" * 16


@pytest.mark.parametrize(
    ("flag", "sent", "taken"),
    [
        ("allow", "a.test", ["a.test"]),
        ("reach", [7], ["7"]),
        ("credentials", "", [""]),
        ("credentials", [], []),
        ("credentials", None, None),
        ("identity", 1001, "1001"),
        ("identity", ["user:a"], "user:a"),
        ("spec", "", None),
        ("max_bytes", 0, 0),
        ("window", 1.5, 1.5),
        ("max_bytes", ["1MiB"], "1MiB"),
        ("max_destinations", True, "True"),
        ("observe", 1, True),
    ],
)
def test_a_flag_may_have_any_shape_that_the_client_passes_on(flag, sent, taken):
    flags = parse_request(line("launch", {"flags": {flag: sent}})).call.flags
    assert flags == {flag: taken} and type(flags[flag]) is type(taken)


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
        (line("revoke", {"run": "r", "op": "detach"}), '"op"'),
        (line("revoke", {"run": "r\0"}), '"run"'),
        (line("narrow", {"run": "r", "drop": ["a\0"]}), '"drop"'),
        (line("launch", {"flags": []}), '"flags"'),
        (line("launch", {"flags": {"task": 7}}), "--task takes 1 to 256 characters"),
        (line("attach", {"flags": {}, "authorization": {"budget": 7}}), '"authorization.budget"'),
        (line("attach", {"flags": {}, "sandbox": {"a": json.loads("[" * 300 + "]" * 300)}}), "well-formed"),
        (b"[" * 100_000, "not a JSON object"),
        (line("trust", {}, call_id="a" * 65), "call_id"),
        (line("trust", {}, call_id="\ud800"), "call_id"),
        (line("trust", {}, call_id=7), "call_id"),
        (line("trust", {}, files=[]), "names and contents"),
        (line("trust", {}, files={"c": [["c.yaml"]]}), "names and contents"),
        (line("trust", {}, files={"c": [["c.yaml", "\u0100"]]}), "names and contents"),
    ],
    ids=lambda value: repr(value[:90]),
)
def test_any_other_is_refused_with_its_cause(request_, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_request(request_)


def test_files_come_from_the_caller_and_never_from_the_daemons_disk():
    every_byte = bytes(range(256))
    files = {"f\udce9": [["caf\udce9.yaml", every_byte.decode("latin-1")]]}
    caller = Caller(1, 0, parse_request(line("trust", {}, files=files)).files)
    assert caller.read("f\udce9") == [("caf\\udce9.yaml", every_byte)]
    assert caller.size == 256
    with pytest.raises(NeedFile):
        caller.read(__file__)


@pytest.mark.parametrize(
    ("uid", "variables", "found"),
    [
        (0, {"SUDO_UID": "1001"}, 1001),
        (0, {"SUDO_UID": "x"}, None),
        (0, {}, None),
        (5, {"SUDO_UID": "1"}, None),
    ],
)
def test_only_root_is_believed_about_who_called_sudo(uid, variables, found):
    waits = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(waits, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        sudo_uid = Caller(process.pid, uid).sudo_uid
        process.communicate(b"\n")
    assert sudo_uid == found
