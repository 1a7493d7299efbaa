"""A run whose record is damaged is closed and reported. Every other run, and every command, works."""

import pytest

from tests.support.sandboxes import BehindVeth, InCgroup
from tests.system.resilience.faults import damage, sql
from tests.system.resilience.helpers import all_paths_work, three_paths

APPROVAL = "--by", "operator", "--ticket", "OPS-1"
DAMAGE = {
    "junk": {},
    "zeros at the end": {"junk": bytes(40), "at": -40},
    "still valid JSON": {"junk": b'"observe": true', "at": b'"observe":false'},
}


def no_command_fails_with_a_traceback(lab, run):
    for words in (("status",), ("status", "--all"), ("status", run), ("log", "--run", run)):
        done = lab.egress(*words)
        assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return True


@pytest.mark.parametrize(("kind", "how"), [*((InCgroup, how) for how in DAMAGE), (BehindVeth, "junk")])
def test_an_active_run_is_revoked_and_can_be_reauthorized_in_place(node, world, origins, kind, how):
    victim, neighbour = kind(node, *three_paths(node), id="victim"), InCgroup(node, *three_paths(node))
    assert victim.echo("db.test", 7, "x" * 100) == "ok"
    node.stop_daemon()
    damage(node, "victim", **DAMAGE[how])
    assert no_command_fails_with_a_traceback(node, "victim")
    assert "record of run victim is damaged" in " ".join(node.status()["node"]["problems"])

    node.start_daemon()
    ended = victim.ending()
    assert (ended["state"], ended["reason"]) == ("revoked", "record-damaged")
    assert ended["budget"]["bytes_out"]["used"] >= 100
    assert node.wait_event(event="alert", kind="record-damaged")["run_id"] == "victim"
    witness = world.witness()
    assert not victim.reaches(origins.db.address, 7) and not victim.reaches(origins.portal.address, 7)
    assert [packet for packet in witness.packets() if packet.payload] == []
    assert all_paths_work(neighbour)
    node.egress("reauthorize", "victim", *APPROVAL, check=True)
    assert all_paths_work(victim)


def test_a_run_that_has_no_spare_record_stays_closed(node, origins):
    """The first release wrote no spare records."""
    victim = InCgroup(node, *three_paths(node), id="victim")
    assert victim.echo("db.test", 7) == "ok"
    node.stop_daemon()
    damage(node, "victim")
    sql(node, "DELETE FROM spare_records")
    node.start_daemon()
    assert victim.ending()["reason"] == "record-damaged"
    assert not victim.reaches(origins.db.address, 7) and not victim.reaches(origins.portal.address, 7)
    assert no_command_fails_with_a_traceback(node, "victim")


@pytest.mark.parametrize("victim", ["exhausted", "pending"])
def test_a_task_stays_held_and_an_end_stays_as_it_was(node, origins, victim):
    policy = "--task", "job", *three_paths(node, budget={"bytes_out": 100})
    spender = InCgroup(node, *policy, id="exhausted")
    spender.attempt("echo", "db.test", 7, "x" * 200)
    assert spender.exit_status() == 123
    node.egress("detach", "exhausted", check=True)
    if victim == "pending":
        node.egress("reauthorize", "exhausted", "--id", "pending", *APPROVAL, check=True)
    before = node.status("exhausted")
    damage(node, victim)

    retry = node.egress("run", *policy, "--", "echo", "started")
    assert (retry.returncode, retry.stdout, f"reauthorize {victim} " in retry.stderr) == (125, "", True)
    assert node.wait_event(event="alert", kind="record-damaged")["run_id"] == victim
    after = node.status("exhausted")
    assert all(after[field] == before[field] for field in ("state", "reason", "budget", "policy_hash"))
    assert no_command_fails_with_a_traceback(node, victim)
    assert len(node.events(event="alert", kind="record-damaged")) == 1


def test_a_damaged_policy_is_restored_from_the_log(node, origins):
    agent = InCgroup(node, *three_paths(node), id="victim")
    node.egress("narrow", "victim", "--drop", "tunnel", check=True)
    before = agent.status()["policy_hash"]
    node.stop_daemon()
    damage(node, "victim", junk=b"tcp://bd", at=b"tcp://db", part="policy")
    node.start_daemon()
    assert "restored" in node.wait_event(event="alert", kind="record-damaged")["message"]
    assert (agent.status()["state"], agent.status()["policy_hash"]) == ("active", before)
    assert (agent.echo("db.test", 7), agent.addresses("tunnel.test")) == ("ok", [])
