"""Nothing malformed crashes or stalls the daemon or the broker."""

import contextlib
import json
import random
import socket

import pytest

from tests.support.client_hellos import openssl_hello
from tests.support.fuzz import fuzz_control, fuzz_dns
from tests.support.sandboxes import InCgroup
from tests.system.resilience.helpers import all_paths_work, chain_verifies, three_paths

REQUEST = (
    b"POST /a/b?c=d HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n"
)
HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0\0\0\3\1\5\0\0\0\1\x82\x86\x84"


def mutants(seeds, count):
    """Yield the same messages every time. Each is a seed with a few bytes changed, added or cut."""
    rng = random.Random(7)
    for _ in range(count):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice((0, 1, 1, 1, 1000))] = rng.randbytes(rng.choice((0, 1, 1, 1, 4)))
        yield bytes(data)


@contextlib.contextmanager
def unharmed(lab):
    """Afterwards the same processes serve every path, and have had nothing to complain of."""
    lab.start_daemon()
    agent = InCgroup(lab, *three_paths(lab), id="agent")
    assert all_paths_work(agent)
    before = lab.status()["node"]
    yield agent
    assert all_paths_work(agent)
    after = lab.status()["node"]
    assert (after["pid"], after["broker_pids"]) == (before["pid"], before["broker_pids"])
    assert lab.daemon_log.read_text() == ""
    assert chain_verifies(lab)


def test_malformed_dns_messages(lab, world, origins):
    messages = list(mutants(fuzz_dns.SEEDS, 500))
    with unharmed(lab) as agent:
        agent.each("send_datagram", [(world.dns.address, 53, message) for message in messages])
        framed = [len(message).to_bytes(2) + message for message in messages[:50]]
        results = agent.each("deliver", [(world.dns.address, 53, m) for m in mutants(framed, 100)])
        assert "TimeoutError" not in results
    assert world.dns.names == {"db.test", "tunnel.test", "api.test"}


@pytest.mark.parametrize("spliced", [False, True])
def test_malformed_client_hellos(lab, origins, spliced):
    lab.configure(splice_tunnels=spliced)
    with unharmed(lab) as agent:
        hellos = [
            (origins.tunnel.address, 443, hello) for hello in mutants([openssl_hello("tunnel.test")], 150)
        ]
        assert "TimeoutError" not in agent.each("deliver", hellos, 8)
    assert {connection.server_name for connection in origins.tunnel.connections} <= {None, "tunnel.test"}


def test_malformed_http_requests(lab, origins):
    with unharmed(lab) as agent:
        seeds = [REQUEST, REQUEST.replace(b"POST", b"GET"), HTTP2]
        requests = [(origins.api.address, 80, request) for request in mutants(seeds, 300)]
        assert "TimeoutError" not in agent.each("deliver", requests, 8)
    assert {request.method for request in origins.api.requests} == {"GET"}


def dial_control(lab):
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(60)
    sock.connect(str(lab.state_dir / "control.sock"))
    return sock


def tell(lab, message):
    with dial_control(lab) as sock, sock.makefile("rb") as answer:
        sock.sendall(message)
        sock.shutdown(socket.SHUT_WR)
        return json.loads(answer.readline())


def call(op, files=None, **args):
    return json.dumps({"v": 1, "op": op, "args": args, "files": files or {}}).encode() + b"\n"


ALLOW = {"allow": ["a.test"]}
AUTHORITY = {"by": "operator", "ticket": "OPS-1"}
BAD_CALLS = [
    *(
        b"",
        b"\n",
        b"\xff\0\n",
        b"[]\n",
        b"null\n",
        b'"args"\n',
        b"[" * 100_000,
        b'{"args": ' + b"9" * 5000 + b"}",
    ),
    b'{"v": 2, "op": "status", "args": {}}\n',
    call("__init__"),
    call("status", run=7),
    call("status", run="\ud800"),
    call("status", colour=True),
    call("revoke"),
    call("narrow", run="agent", drop=[None]),
    call("narrow", run="agent", drop=["\0"]),
    call("launch", flags={"allow": [["a.test"]], "id": {}}),
    call("launch", flags={"contracts": ["c"]}, files={"c": 7}),
    call("launch", flags={"contracts": ["c"]}, files={"c": [["c", "\u20ac"]]}),
    call("launch", flags=ALLOW | {"max_bytes": 2**63 * 1.5e200}),
    call("launch", flags=ALLOW | {"window": "9" * 400}),
    call("attach", flags=ALLOW),
    call("attach", flags=ALLOW, cgroup="\0"),
    call("attach", flags=ALLOW, cgroup="/" + "x" * 5000),
    call("attach", flags=ALLOW, cgroup="/nowhere", authorization=AUTHORITY | {"budget": 7}),
    call("widen", run="agent", flags=ALLOW, duration="nan", **AUTHORITY),
    call("widen", run="agent", flags={"contracts": ["c"]}, files={"c": {"a": 1}}, **AUTHORITY),
    call("reauthorize", run="agent", flags={"max_bytes": [[]]}, **AUTHORITY),
]


def test_malformed_control_messages(lab, origins):
    with unharmed(lab), dial_control(lab) as silent, dial_control(lab) as unfinished:
        unfinished.sendall(b'{"v": 1')
        answers = {message[:200]: tell(lab, message) for message in BAD_CALLS}
        assert {
            message: answer
            for message, answer in answers.items()
            if "error" not in answer or "the daemon failed" in answer["message"]
        } == {}
        for message in mutants(fuzz_control.SEEDS[:1], 100):
            assert tell(lab, message).keys() & {"result", "error"}
        silent.close()
    assert [run["id"] for run in lab.status()["runs"]] == ["agent"]
