"""These tests narrow and widen a live run."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from ebpf_egress import client
from ebpf_egress.lab import Reply, wait_for
from tests.support.agent import refused
from tests.support.deadlines import before_deadline, let_pass
from tests.support.sandboxes import InCgroup, Launched
from tests.system.operator.helpers import AUTHORITY

ECHOES = {
    "db": ("db.test", 5432, "tcp"),
    "stats": ("stats.test", 8125, "udp"),
    "mirror": ("mirror.test", 443, "tls"),
}


def open_flows(agent):
    """Open and use a flow on every path, and return their handles."""
    flows = {name: agent.connect(*destination) for name, destination in ECHOES.items()}
    for flow in flows.values():
        assert agent.exchange(flow, "before") == "ok"
    flows["records"] = agent.connect("api.test", 443, "tls")
    assert agent.request("GET", "https://api.test/before", on=flows["records"]) == 200
    return flows


def assert_stopped(agent, flows, far):
    for name in ECHOES:
        assert refused(agent.attempt("exchange", flows[name], "after")), name
    assert refused(agent.attempt("request", "GET", "https://api.test/after", on=flows["records"]))
    assert [far.db.received, far.stats.received, far.mirror.received] == [len("before")] * 3
    assert [request.path for request in far.api.requests] == ["/before"]


@pytest.mark.parametrize("by", ["operator", "agent"])
def test_narrowing_stops_open_flows_on_every_path(lab, far, contract, by):
    agent = Launched(lab, *contract)
    flows = open_flows(agent)
    drop = ["internal-service", "mirror", "records"]

    if by == "agent":
        assert agent.call_broker("/v1/narrow", {"drop": drop}) == 200
    else:
        lab.egress("narrow", agent.id, *(f"--drop={name}" for name in drop), check=True)

    assert_stopped(agent, flows, far)
    assert refused(agent.attempt("echo", far.db.address, 5432, "anew"))
    assert lab.wait_event(event="narrowed", by=by, drop=drop)["policy"]["rules"] == []
    assert agent.exit() == 0
    assert lab.wait_event(event="reconciled")["findings"] == []


def test_a_rule_that_expires_stops_open_flows_on_every_path(lab, far):
    destinations = ["tcp://db.test:5432", "udp://stats.test:8125", "mirror.test", "https://api.test/"]

    def prepare(seconds):
        for records in (far.db.connections, far.stats.datagrams, far.mirror.connections, far.api.requests):
            records.clear()
        client.widen(
            agent.id, by="dana", ticket="OPS-7", allow=destinations, duration=seconds, config=str(lab.config)
        )
        return time.monotonic() + seconds + 0.1, open_flows(agent)

    agent = Launched(lab, "--allow", "other.test")
    assert agent.call_broker("/v1/narrow", {"drop": []}) == 400  # The broker is up before the clock starts.
    expired, flows = before_deadline(prepare)

    let_pass(expired)

    assert_stopped(agent, flows, far)
    lab.wait_event(decision="deny", reason="rule-expired")


def test_narrowing_cuts_a_response_in_mid_stream_and_spares_other_flows(lab, far, contract):
    def ticks():
        for _ in range(3000):
            yield b"tick"
            time.sleep(0.05)  # The origin paces its stream, which is still flowing when the rule goes.

    far.api.app = lambda _: Reply(ticks())
    agent = Launched(lab, *contract)
    db = agent.connect(*ECHOES["db"])
    agent.begin("finish_download", agent.start_download("https://api.test/stream"))

    lab.egress("narrow", agent.id, "--drop", "third-party-api", check=True)

    assert refused(agent.outcome())
    assert agent.exchange(db, "still") == "ok"


def test_dropping_one_capability_keeps_the_rest(lab, far, contract):
    agent = Launched(lab, *contract)
    assert agent.request("POST", "https://api.test/1", "{}") == 200
    lab.egress("narrow", agent.id, "--drop", "records:authenticated-write", check=True)

    assert agent.request("POST", "https://api.test/2", "{}") == 403
    assert agent.request("GET", "https://api.test/3") == 200
    assert [request.path for request in far.api.requests] == ["/1", "/3"]
    mistyped = lab.egress("narrow", agent.id, "--drop", "recrods")
    assert (mistyped.returncode, 'did you mean "records"' in mistyped.stderr) == (2, True)


def test_inside_a_sandbox_the_command_narrows_but_cannot_widen(node, far, contract):
    agent = InCgroup(node, *contract, id="r")
    inside = {"cgroup": agent.cgroup, "env": {"EBPF_EGRESS_BROKER": "http://192.0.0.8"}}

    assert node.egress("narrow", "--drop", "db", **inside).returncode == 0
    assert node.egress("widen", "r", "--allow", "tcp://db.test:5432", *AUTHORITY, **inside).returncode == 1

    assert refused(agent.attempt("echo", "db.test", 5432, "x"))
    assert [event["by"] for event in node.events(event="narrowed")] == ["agent"]
    assert node.events(event="widened") == far.db.connections == []


def test_widening_is_recorded_in_full_and_adds_no_budget(lab, far, contract):
    agent = Launched(lab, *contract)
    assert agent.echo("db.test", 5432, "x" * 1000) == "ok"
    assert refused(agent.attempt("echo", "extra.test", 443, "before", "tls"))
    before = lab.status(agent.id)["budget"]["bytes_out"]
    assert lab.egress("widen", agent.id, "--allow", "extra.test", "--by", "dana").returncode == 2

    lab.egress("widen", agent.id, "--allow", "extra.test", *AUTHORITY, "--for", "1h", check=True)

    assert lab.status(agent.id)["budget"]["bytes_out"] == before
    assert agent.echo("extra.test", 443, "after", "tls") == "ok"
    assert far.extra.received == len("after")
    event = lab.wait_event(event="widened", by="dana", ticket="OPS-7", uid=0)
    (rule,) = event["rules"]
    assert (rule["destination"], "tunnel" in rule["capabilities"]) == (["https://extra.test"], True)
    left = datetime.fromisoformat(rule["expires_at"]) - datetime.now(UTC)
    assert timedelta(minutes=55) < left <= timedelta(minutes=61)
    assert event["budget"]["bytes_out"] == before
    contact = wait_for(lambda: lab.events(host="extra.test", port=443, decision="allow"))[0]
    assert (contact["rule"], "OPS-7" in contact["justification"]) == (rule["id"], True)


def test_widening_does_not_override_deny(lab, far, contract):
    agent = Launched(lab, *contract)
    lab.egress("widen", agent.id, "--allow", "banned.test", *AUTHORITY)
    lab.egress("widen", agent.id, "--allow", "*.test", *AUTHORITY, check=True)

    assert agent.echo("extra.test", 443, "x", "tls") == "ok"
    assert refused(agent.attempt("echo", "banned.test", 443, "x", "tls"))
    assert far.banned.connections == []
