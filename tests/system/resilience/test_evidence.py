"""No decision goes missing silently."""

import json

import pytest

from ebpf_egress.lab import wait_for
from tests.support.processes import stalled
from tests.support.sandboxes import InCgroup
from tests.system.resilience.faults import SmallDisk
from tests.system.resilience.helpers import all_paths_work, chain_verifies, restart, three_paths


def deny_many(agent, count):
    assert agent.each("echo", [("192.0.2.1", 1000 + n) for n in range(count)]) == {"EPERM": count}


def lost(events):
    return sum(event["count"] for event in events if event["event"] == "events_lost")


def test_what_overflows_the_ring_is_counted_and_the_end_is_found_in_the_map(lab, origins):
    lab.configure(event_buffer=4096)
    lab.start_daemon()
    agent = InCgroup(lab, *three_paths(lab, budget={"bytes_out": 1000}))
    flow = agent.connect("db.test", 7)
    lab.wait_event(layer="connect", decision="allow")
    with stalled(lab):
        deny_many(agent, 200)
        # A stalled daemon cannot reset the flow, so the send can only time out.
        assert agent.attempt("exchange", flow, "x" * 2000, timeout=0.1) != "ok"
    ended = lab.wait_event(event="run_ended")
    assert (ended["state"], ended["reason"]) == ("budget_exhausted", "bytes_out")
    assert sum(row["ip"] == "192.0.2.1" for row in ended["denied"]) == 200
    logged = len(lab.events(decision="deny", ip="192.0.2.1"))
    assert 0 < logged < 200
    assert 200 <= logged + lost(lab.events()) <= ended["denials"]
    assert agent.attempt("exchange", flow) in ("ECONNRESET", "ECONNABORTED", "EPIPE")


@pytest.mark.parametrize("layer", ["connect", "dns"])
def test_distinct_denials_past_a_runs_quota_are_counted(node, origins, layer):
    agent = InCgroup(node, *three_paths(node))
    if layer == "connect":
        deny_many(agent, 1200)
    else:
        assert agent.each("resolve", [(f"n{n}.portal.test", 4) for n in range(1200)]) == {"unresolved": 1200}
    node.egress("finish", agent.id, check=True)
    logged = len(node.events(decision="deny"))
    assert logged < 1200
    assert logged + lost(node.events()) == node.wait_event(event="run_ended")["denials"] == 1200


def test_a_torn_last_record_is_repaired_and_recorded(node, origins):
    agent = InCgroup(node, *three_paths(node))
    assert all_paths_work(agent)
    node.kill_daemon()
    before = node.events()
    torn = json.dumps(before[-1])[:50]
    with max(node.state_dir.glob("audit/*.jsonl")).open("a") as segment:
        segment.write(torn)
    node.start_daemon()
    restart(node)
    assert node.events()[: len(before)] == before
    assert [(event["bytes"], event["fragment"]) for event in node.events(event="log_repaired")] == [
        (50, torn)
    ]
    assert chain_verifies(node)


def test_while_the_log_cannot_be_written_grants_and_brokered_requests_are_refused(lab, world, origins):
    disk = SmallDisk(lab, lab.state_dir / "audit")
    lab.start_daemon()
    agent = InCgroup(lab, *three_paths(lab))
    assert (agent.echo("db.test", 7), agent.get("api.test")) == ("ok", 200)
    disk.fill()
    deny_many(agent, 30)  # This is more than fits in the file's last page.
    wait_for(lambda: not lab.status()["node"]["log"]["writable"], "the log to fail")

    assert agent.attempt("resolve", "tunnel.test") == "SERVFAIL"
    assert agent.get("api.test", "/", origins.api.address) == "log-unwritable"
    assert (len(origins.api.requests), "tunnel.test" in world.dns.names) == (1, False)
    assert agent.echo(origins.db.address, 7) == "ok"
    refused = lab.egress("run", *three_paths(lab), "--", "echo", "started")
    assert (refused.returncode, refused.stdout, "No space left" in refused.stderr) == (125, "", True)
    widen = ("widen", agent.id, "--allow", "tcp://portal.test:7", "--by", "operator", "--ticket", "OPS-1")
    assert lab.egress(*widen).returncode == 1

    disk.free()
    wait_for(lambda: agent.attempt("get", "api.test") == 200, "the log to recover")
    assert all_paths_work(agent)
    assert agent.attempt("resolve", "portal.test") == "unresolved"
    events = disk.events()
    assert sum(event.get("destination", {}).get("ip") == "192.0.2.1" for event in events) == 30
    assert {event["layer"] for event in events if event.get("reason") == "log-unwritable"} == {"dns", "http"}
    assert chain_verifies(lab)


def test_decisions_that_waited_for_the_log_are_not_lost_silently_with_the_daemon(lab, origins):
    disk = SmallDisk(lab, lab.state_dir / "audit")
    lab.start_daemon()
    agent = InCgroup(lab, *three_paths(lab))
    disk.fill()
    deny_many(agent, 100)
    wait_for(lambda: not lab.status()["node"]["log"]["writable"], "the log to fail")
    lab.kill_daemon()
    disk.free()
    lab.start_daemon()
    lab.egress("finish", agent.id, check=True)
    events = disk.events()
    assert sum(event.get("decision") == "deny" for event in events) + lost(events) >= 100


def test_a_narrowing_on_a_full_disk_is_not_undone_by_a_restart(lab, origins):
    disk = SmallDisk.for_all_state(lab)
    lab.start_daemon()
    agent = InCgroup(lab, *three_paths(lab))
    assert agent.echo("db.test", 7) == "ok"
    disk.fill()
    deny_many(agent, 30)

    def records_are_unwritable():
        disk.fill()
        agent.attempt("resolve", "portal.test")
        return "runs.db" in " ".join(lab.status()["node"]["problems"])

    wait_for(records_are_unwritable)
    disk.fill()
    assert lab.egress("narrow", agent.id, "--drop", "db", "--drop", "api").returncode == 0
    assert agent.attempt("echo", origins.db.address, 7) == "EPERM"
    lab.kill_daemon()
    disk.free()
    lab.start_daemon()
    assert agent.attempt("echo", "db.test", 7) != "ok"
    assert agent.attempt("get", "api.test") != 200
    assert (len(origins.db.connections), origins.api.requests) == (1, [])
