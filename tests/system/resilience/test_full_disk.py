"""A run that ends while the disk is full is recorded with its true end, whatever happens next."""

import pytest

from ebpf_egress.lab import wait_for
from tests.support.sandboxes import InCgroup, Launched
from tests.system.resilience.faults import SmallDisk, reboot
from tests.system.resilience.helpers import chain_verifies, three_paths


def fill_until_nothing_can_be_written(lab, disk, agent):
    def both_fail():
        disk.fill()
        agent.each("echo", [("192.0.2.1", next(ports)) for _ in range(10)])
        agent.addresses("portal.test")
        problems = " ".join(lab.status()["node"]["problems"])
        return "runs.db" in problems and "audit log" in problems

    ports = iter(range(1000, 2000))
    wait_for(both_fail, "the log and the records to fail", 60)


@pytest.mark.parametrize("then", ["kill", "stop", "reboot"])
def test_an_exhausted_run_keeps_its_end_and_its_tasks_hold(lab, origins, then):
    disk = SmallDisk.for_all_state(lab)
    lab.start_daemon()
    policy = "--task", "job", *three_paths(lab, budget={"bytes_out": 5000})
    agent = Launched(lab, *policy)
    assert agent.echo("db.test", 7, "x" * 3000) == "ok"
    fill_until_nothing_can_be_written(lab, disk, agent)
    agent.begin("echo", origins.db.address, 7, "x" * 3000)
    assert agent.process.wait(60) == 123
    assert lab.events(event="run_ended") == []

    lab.stop_daemon() if then == "stop" else lab.kill_daemon()
    disk.free()
    if then == "reboot":
        reboot(lab)
    lab.start_daemon()
    ended = lab.wait_event(event="run_ended")
    assert (ended["state"], ended["reason"], ended["exit_status"]) == ("budget_exhausted", "bytes_out", 137)
    assert ended["budget"]["bytes_out"]["used"] == 3000 + len("db.test")
    assert {row["host"] for row in ended["destinations"]} == (set() if then == "reboot" else {"db.test"})
    retry = lab.egress("run", *policy, "--", "echo", "started")
    assert (retry.returncode, retry.stdout, "exhausted its budget" in retry.stderr) == (125, "", True)
    assert chain_verifies(lab)


def test_a_revoked_run_keeps_its_reason_and_its_neighbour_says_that_it_lost_service(lab, origins):
    disk = SmallDisk.for_all_state(lab)
    lab.start_daemon()
    revoked, neighbour = (InCgroup(lab, *three_paths(lab), id=name) for name in ("revoked", "neighbour"))
    fill_until_nothing_can_be_written(lab, disk, revoked)
    lab.egress("revoke", "revoked", check=True)
    wait_for(lambda: neighbour.status()["service_lost"], "the outage to be counted")
    assert [loss["cause"] for loss in neighbour.status()["service_lost"]] == ["log-unwritable"]
    lab.kill_daemon()
    disk.free()
    lab.start_daemon()
    ended = revoked.ending()
    assert (ended["state"], ended["reason"]) == ("revoked", "operator")
