"""`attach --unit`, with a stand-in for `systemctl show`. tests/system/vm has the drop-in under systemd."""

import pytest

from ebpf_egress.integrations.systemd import UNITS_FOLDER
from ebpf_egress.kernel import mounts
from ebpf_egress.runs.departures import ALERT_KIND

UNIT = "agent.service"
OURS = (
    "ExecCondition={ path=/bin/sh ; argv[]=/bin/sh -c ... ebpf-egress attach --unit agent.service ; pid=1 }"
)


class Unit:
    def __init__(self, lab, *properties):
        self.lab, self.cgroup = lab, lab.cgroup()
        inner = str(self.cgroup).removeprefix(mounts.cgroup_root())
        shown = lab.write("shown", "\n".join([f"Id={UNIT}", f"ControlGroup={inner}", *properties]))
        lab.write("bin/systemctl", f"#!/bin/sh\ncat {shown}\n", 0o755)

    def attach(self, *flags, name="agent"):
        path = {"PATH": f"{self.lab.dir}/bin:{self.lab.env['PATH']}"}
        return self.lab.egress("attach", "--unit", name, "--allow", "https://api.test/v1/", *flags, env=path)

    def run(self, script):
        loaded = f"set -a; . {UNITS_FOLDER}/{UNIT}.env; {script}"
        return self.lab.run("sh", "-c", loaded, cgroup=self.cgroup, user="nobody")

    def new_cgroup(self):
        self.cgroup.rmdir()
        self.cgroup.mkdir()


def test_the_unit_is_enforced_and_given_the_ca_and_its_run(node, world):
    world.https("api.test")
    unlisted, witness = world.http(None), world.witness()
    unit = Unit(node, OURS, "InvocationID=1f")
    run = unit.attach().stdout.strip()
    script = f"curl -s {unlisted.address}; echo $? $EBPF_EGRESS_RUN_ID; curl -s https://api.test/v1/"
    assert unit.run(script).stdout.split() == ["7", run, "ok"]
    assert witness.packets(unlisted.address) == []
    assert node.status(run)["sandbox"] == {"unit": UNIT, "systemd_invocation_id": "1f"}

    assert unit.attach().stdout.strip() == run, "a cgroup that is used again keeps its run"
    unit.new_cgroup()
    assert unit.attach().stdout.strip() not in ("", run)
    assert node.status(run)["state"] == "completed"


def test_a_restart_gets_no_new_budget_after_exhaustion_until_reauthorize(node, world):
    world.https("api.test")
    unit = Unit(node, OURS)
    run = unit.attach("--max-bytes", "10").stdout.strip()
    unit.run("curl -s https://api.test/v1/")
    assert f"belongs to run {run} (budget_exhausted)" in unit.attach("--max-bytes", "10").stderr
    unit.new_cgroup()
    assert f"ebpf-egress reauthorize {run}" in unit.attach("--max-bytes", "10").stderr
    unit.cgroup.rmdir()

    approval = ("--by", "alice", "--ticket", "T-1", "--id", "second", "--max-bytes", "1MiB")
    node.egress("reauthorize", run, *approval, check=True)
    unit.cgroup.mkdir()
    assert unit.attach("--max-bytes", "10").stdout == "second\n"
    assert unit.run("curl -s https://api.test/v1/").stdout == "ok\n"
    assert node.events(kind=ALERT_KIND) == []


def test_without_the_drop_in_a_restart_raises_the_alert(node):
    unit = Unit(node)
    run = unit.attach().stdout.strip()
    unit.new_cgroup()
    unit.run("true")
    node.wait_event(kind=ALERT_KIND, run_id=run)


@pytest.mark.parametrize(
    ("name", "properties", "cause"),
    [
        ("agent", ["ExecCondition={ path=/bin/true }", OURS], "runs before ours"),
        ("agent", [OURS, "RemainAfterExit=yes", "ExecStop={ path=/bin/true }"], "ExecStop= in a new cgroup"),
        ("agent", [OURS, "ExecStopPost={ path=/bin/true }"], "after a start that is refused"),
        ("agent*", [], "not the name of a systemd unit"),
        ("../agent", [], "not the name of a systemd unit"),
        ("agent", [OURS], "no daemon is running"),
    ],
)
def test_a_start_that_cannot_be_enforced_is_refused(lab, name, properties, cause):
    refused = Unit(lab, *properties).attach(name=name)
    assert refused.returncode and cause in refused.stderr
    assert lab.daemon_pid() is None
