"""These tests cover /v1/fetch and /v1/narrow, the in-sandbox client, expiry and --observe."""

import json
import queue
import textwrap
from pathlib import Path

import h2.events
import pytest

from ebpf_egress import sandbox
from ebpf_egress.lab import Reply
from tests.support.deadlines import before_deadline
from tests.system.broker.helpers import WRITES, Http2, expect_cut, new_name, read_answer, read_until


@pytest.fixture
def streaming(site, host):
    """Start an origin whose responses begin, and go on until the test is over."""
    gate = queue.Queue()

    def body():
        yield b"begun"
        gate.put(gate.get())

    yield site.world.https(
        host, app=lambda request: Reply(body() if request.path.endswith("stream") else b"ok")
    )
    gate.put(None)


def open_stream(agent, host, path):
    sock = agent.tls(host)
    sock.sendall(f"GET {path}/stream HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    read_until(sock, b"begun\r\n")
    return sock


def test_fetch_gives_the_origins_response_as_it_is(site, start, host):
    moved = Reply(b"moved", 302, {"Location": "https://unlisted.example.test/"})
    origin = site.world.https(host, app=lambda _: moved)
    agent = start({"destination": f"https://{host}/a"})
    answer = agent.ask_fetch("get", f"https://{host.upper()}/a/é b#part", payload_class="identifier-only")
    assert (answer.status, answer.headers["Location"], answer.body) == (
        302,
        moved.headers["Location"],
        b"moved",
    )
    answer = agent.ask_fetch("HEAD", f"https://{host}/a")
    assert (answer.body, answer.headers["Ebpf-Egress-Content-Length"]) == (b"", "5")
    assert [request.path for request in origin.requests] == ["/a/%C3%A9%20b", "/a"]


def test_fetch_refuses_false_claims(site, start, host, origin):
    agent = start(
        {"destination": f"https://{host}/a", **WRITES},
        {"destination": f"https://{host}/b", "payload_class": "none"},
    )
    for reason, url, claims in [
        ("identity-mismatch", f"https://{host}/a", {"agent": "other"}),
        ("identity-mismatch", f"https://{host}/a", {"run_id": "r-other"}),
        ("payload-not-allowed", f"https://{host}/a?q", {"payload_class": "none"}),
        ("payload-not-allowed", f"https://{host}/a", {"payload_class": "unheard-of"}),
        ("payload-not-allowed", f"https://{host}/b", {"payload_class": "any"}),
        ("host-not-allowed", "https://unlisted.example.test/", {}),
        ("host-not-allowed", f"https://{origin.address}/a", {}),
    ]:
        assert agent.denial(agent.ask_fetch("GET", url, **claims)) == reason
    assert origin.connections == []
    assert "unlisted.example.test" not in site.world.dns.names


def test_a_bad_call_is_told_what_is_wrong(start, host):
    agent = start({"destination": f"https://{host}/a"})
    for answer, words in [
        (agent.ask("POST", "http://192.0.0.8/v1/fetch", "{"), "not JSON"),
        (agent.call("/v1/fetch", {"agent": "tester"}), "must be a string"),
        (agent.ask_fetch("GET", f"https://user@{host}/a"), '"url"'),
        (agent.ask_fetch("GET", f"https://{host}/a", None, {"A": "b\r\nC: d"}), '"headers"'),
        (agent.ask_fetch("GET", f"https://{host}/a", header={}), "unknown key 'header'"),
        (agent.call("/v1/narrow", {"drop": "rule-0"}), "must be a list"),
        (agent.call("/v1/narrow", {"drop": ["nothing"]}), "no rule or class"),
        (agent.call("/v1/widen", {}), "/v1/narrow"),
    ]:
        assert answer.status in (400, 404)
        assert words in json.loads(answer.body)["message"]


def test_the_client_needs_only_the_standard_library(site, start, host):
    forged = Reply(b'{"error": "egress_denied"}', 403, {"Ebpf-Egress": "broker"})
    site.world.https(host, app=lambda request: forged if request.path == "/a/forged" else Reply(request.body))
    site.write("tool/sandbox.py", Path(sandbox.__file__).read_bytes())
    tool = f"""
        import sandbox
        print(sandbox.fetch("PUT", "https://{host}/a", agent="tester", body=b"\\xff").body)
        print(sandbox.fetch("GET", "https://{host}/a/forged", agent="tester").status)
        sandbox.narrow("rule-0")
        try:
            sandbox.fetch("GET", "https://{host}/a", agent="tester")
        except sandbox.EgressDenied as denial:
            print(denial.reason, denial.retryable, denial.run_id)
    """
    agent = start({"destination": f"https://{host}/a", **WRITES})
    _, printed, errors = agent.command(
        "/usr/bin/python3", "-S", site.write("tool/tool.py", textwrap.dedent(tool))
    )
    assert printed.splitlines() == ["b'\\xff'", "403", f"rule-dropped False {agent.id}"], errors


def test_the_client_says_when_it_is_outside_a_run(monkeypatch):
    monkeypatch.delenv("EBPF_EGRESS_BROKER", raising=False)
    with pytest.raises(sandbox.BadCall, match="not inside"):
        sandbox.narrow("pypi")


def test_narrowing_stops_the_open_flows_of_that_rule_alone(site, start, host, streaming):
    agent = start({"destination": f"https://{host}/a"}, {"destination": f"https://{host}/b"})
    dropped, kept = open_stream(agent, host, "/a"), agent.http(f"https://{host}")
    client = Http2(agent.tls(host, alpn="h2"))
    streams = [client.send("GET", f"https://{host}/{path}/stream") for path in "ab"]
    for stream in streams:
        client.wait(stream, h2.events.DataReceived)
    site.egress("narrow", agent.id, "--drop", "rule-0", check=True)
    expect_cut(dropped)
    client.wait(streams[0], h2.events.StreamReset)
    assert agent.denial(agent.ask("GET", f"https://{host}/a", on=kept)) == "rule-dropped"
    assert client.answer(client.send("GET", f"https://{host}/b")).status == 200
    assert not any(
        isinstance(e, h2.events.StreamReset) for e in client.wait(streams[1], h2.events.DataReceived)
    )
    assert len(agent.decisions(3, reason="rule-dropped")) == 3


def test_a_rule_that_expires_stops_its_open_flows(site, start, host, streaming):
    agent = start({"destination": f"https://{host}/b"})
    assert agent.ask("GET", f"https://{host}/b").status == 200

    def prepare(seconds):
        authority = ("--by", "me", "--ticket", "T", "--for", f"{seconds}s")
        site.egress("widen", agent.id, "--allow", f"https://{host}/a", *authority, check=True)
        sock = open_stream(agent, host, "/a")
        sock.settimeout(seconds + sock.gettimeout())
        return sock

    expect_cut(before_deadline(prepare))
    again = agent.tls(host)
    again.sendall(f"GET /a/stream HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    assert agent.denial(read_answer(again)) == "rule-expired"


def test_revoking_a_run_stops_its_open_flows(site, start, host, streaming):
    agent = start({"destination": f"https://{host}/a"})
    sock = open_stream(agent, host, "/a")
    site.egress("revoke", agent.id, check=True)
    expect_cut(sock)


def test_under_observe_would_be_denials_pass_without_the_credential(site, start, host, origin):
    site.write("credentials/token", "value-0123456789")
    plain, secure = site.world.http(unlisted := new_name()), site.world.https(unlisted)
    agent = start({"destination": f"https://{host}/a", "credential": "token"}, flags=["--observe"])
    assert agent.ask("GET", f"https://{host}/a").status == 200
    assert agent.ask("POST", f"https://{host}/a", b"x").status == 200
    assert ["Authorization" in request.headers for request in origin.requests] == [True, False]
    assert agent.ask("GET", f"http://{unlisted}/").status == 200
    agent.tls(unlisted, ca=site.ca.path)
    assert (len(plain.requests), len(secure.connections)) == (1, 1)
    events = agent.decisions(3) + agent.decisions(1, layer="tls")
    assert [(event["decision"], event["reason"], event.get("would_deny")) for event in events] == [
        ("allow", "allowed", None),
        ("allow", "method-not-allowed", True),
        ("allow", "host-not-allowed", True),
        ("allow", "host-not-allowed", True),
    ]


def test_under_observe_deny_the_guard_and_budgets_hold(site, start, host, origin):
    denied, private = new_name(), new_name()
    others = [site.world.https(denied), site.world.https(private, address=site.world.private)]
    agent = start(
        {"destination": f"https://{host}/a"}, flags=["--observe"], deny=[denied], budget={"bytes_out": 999}
    )
    assert agent.denial(agent.ask_fetch("GET", f"https://{denied}/")) == "host-denied"
    assert agent.denial(agent.ask_fetch("GET", f"https://{private}/")) == "address-guard"
    assert agent.denial(agent.ask("POST", f"https://{host}/", bytes(1000))) == "bytes-exhausted"
    assert [other.connections for other in (*others, origin)] == [[], [], []]
