"""Narrowing and widening a live run."""

import itertools
import time
from datetime import UTC, datetime, timedelta

import pytest

from ebpf_egress import client
from ebpf_egress.lab.host import wait_for
from ebpf_egress.lab.origins import Reply
from tests.system.operator.helpers import AUTHORITY, Agent, refused

ECHOES = {
    "db": ("db.test", 5432, "tcp"),
    "stats": ("stats.test", 8125, "udp"),
    "mirror": ("mirror.test", 443, "tls"),
}


def open_flows(agent):
    for name, place in ECHOES.items():
        assert agent.connect(name, *place) == agent.echo(name, "before") == "ok"
    assert agent.connect("records", "api.test", 443, "web") == "ok"
    assert agent.ask("records", "GET", "/before") == 200


def assert_stopped(agent, far):
    for name in ECHOES:
        assert refused(agent.echo(name, "after")), name
    assert refused(agent.ask("records", "GET", "/after"))
    assert [far.db.received, far.stats.received, far.mirror.received] == [len("before")] * 3
    assert [request.path for request in far.api.requests] == ["/before"]


@pytest.mark.parametrize("by", ["operator", "agent"])
def test_narrowing_stops_open_flows_on_every_path(lab, far, contract, by):
    agent = Agent(lab, *contract)
    open_flows(agent)
    drop = ["internal-service", "mirror", "records"]

    if by == "agent":
        assert agent.call("/v1/narrow", {"drop": drop}) == 200
    else:
        lab.egress("narrow", agent.run, *(f"--drop={name}" for name in drop), check=True)

    assert_stopped(agent, far)
    assert refused(agent.send(far.db.address, 5432, "anew"))
    assert lab.wait_event(event="narrowed", by=by, drop=drop)["policy"]["rules"] == []
    assert agent.finish() == 0
    assert lab.wait_event(event="reconciled")["findings"] == []


def test_a_rule_that_expires_stops_open_flows_on_every_path(lab, far):
    agent = Agent(lab, "--allow", "other.test")
    assert agent.call("/v1/narrow", {"drop": []}) == 400  # The broker is up before the clock starts.
    allow = ["tcp://db.test:5432", "udp://stats.test:8125", "mirror.test", "https://api.test/"]
    client.widen(agent.run, by="dana", ticket="OPS-7", allow=allow, duration=4, config=str(lab.config))
    expired = time.monotonic() + 4.1
    open_flows(agent)

    time.sleep(max(0, expired - time.monotonic()))

    assert_stopped(agent, far)
    lab.wait_event(decision="deny", reason="rule-expired")


def test_narrowing_cuts_a_response_in_mid_stream_and_spares_other_flows(lab, far, contract):
    far.api.app = lambda _: Reply(time.sleep(0.05) or b"tick" for _ in itertools.repeat(None, 600))
    agent = Agent(lab, *contract)
    agent.connect("db", *ECHOES["db"])
    agent.connect("records", "api.test", 443, "web")
    assert agent.listen("records") == "listening"

    lab.egress("narrow", agent.run, "--drop", "third-party-api", check=True)

    assert refused(agent.answer())
    assert agent.echo("db", "still") == "ok"


def test_dropping_one_capability_keeps_the_rest(lab, far, contract):
    agent = Agent(lab, *contract)
    assert agent.request("POST", "https://api.test/1", "{}") == 200
    lab.egress("narrow", agent.run, "--drop", "records:authenticated-write", check=True)

    assert agent.request("POST", "https://api.test/2", "{}") == 403
    assert agent.request("GET", "https://api.test/3") == 200
    assert [request.path for request in far.api.requests] == ["/1", "/3"]
    mistyped = lab.egress("narrow", agent.run, "--drop", "recrods")
    assert (mistyped.returncode, 'did you mean "records"' in mistyped.stderr) == (2, True)


def test_inside_a_sandbox_the_command_narrows_but_cannot_widen(node, far, contract):
    cgroup = node.cgroup()
    node.egress("attach", *contract, "--id", "r", "--cgroup", cgroup, check=True)
    inside = {"cgroup": cgroup, "env": {"EBPF_EGRESS_BROKER": "http://192.0.0.8"}}

    assert node.egress("narrow", "--drop", "db", **inside).returncode == 0
    assert node.egress("widen", "r", "--allow", "tcp://db.test:5432", *AUTHORITY, **inside).returncode == 1

    assert refused(Agent(node, cgroup=cgroup).send("db.test", 5432, "x"))
    assert [event["by"] for event in node.events(event="narrowed")] == ["agent"]
    assert node.events(event="widened") == far.db.connections == []


def test_widening_is_recorded_in_full_and_adds_no_budget(lab, far, contract):
    agent = Agent(lab, *contract)
    assert agent.send("db.test", 5432, "x" * 1000) == "ok"
    assert refused(agent.send("extra.test", 443, "before", "tls"))
    before = lab.status(agent.run)["budget"]["bytes_out"]
    assert lab.egress("widen", agent.run, "--allow", "extra.test", "--by", "dana").returncode == 2

    lab.egress("widen", agent.run, "--allow", "extra.test", *AUTHORITY, "--for", "1h", check=True)

    assert lab.status(agent.run)["budget"]["bytes_out"] == before
    assert agent.send("extra.test", 443, "after", "tls") == "ok"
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
    agent = Agent(lab, *contract)
    lab.egress("widen", agent.run, "--allow", "banned.test", *AUTHORITY)
    lab.egress("widen", agent.run, "--allow", "*.test", *AUTHORITY, check=True)

    assert agent.send("extra.test", 443, "x", "tls") == "ok"
    assert refused(agent.send("banned.test", 443, "x", "tls"))
    assert far.banned.connections == []
