"""With no `cgroup_parent`, `run` nests in its caller's cgroup only where that is safe.

The limits themselves need controllers, so tests/system/vm/test_limits.py has them.
"""

import os
import re

import pytest

from ebpf_egress.lab import Lab, wait_for
from tests.support.cgroup_root import cgroup_in, kill_cgroup, make_cgroup, use_default_parent
from tests.system.launcher.helpers import run, shell, start, unique

NOBODY = 65534


@pytest.fixture(scope="module")
def node():
    with Lab() as lab:
        lab.root = use_default_parent(lab)
        lab.start_daemon(cgroup=make_cgroup(lab.root / "service"))
        yield lab


@pytest.fixture
def unit(node):
    """Give a cgroup in a slice of its own, marked as systemd marks that of a unit with Delegate=yes."""
    path = make_cgroup(node.root / unique("slice") / "unit")
    os.setxattr(path, "trusted.delegate", b"1")
    return path


def parent_of_command(node, caller):
    done = run(node, "cat", "/proc/self/cgroup", cgroup=caller, check=True)
    return node.root / re.fullmatch(r"/(.*)/run-\w{16}", cgroup_in(done.stdout))[1]


def test_a_run_nests_in_a_delegated_cgroup_of_roots_and_leaves_nothing_there(node, unit):
    assert parent_of_command(node, unit) == unit
    assert parent_of_command(node, make_cgroup(unit / "job")) == unit / "job"
    assert list(unit.rglob("run-*")) == []


SPOILERS = {
    "not delegated": lambda unit: os.removexattr(unit, "trusted.delegate"),
    "no longer delegated": lambda unit: os.setxattr(unit, "trusted.delegate", b"0"),
    "a user's": lambda unit: os.chown(unit, NOBODY, NOBODY),
    "under a user's": lambda unit: os.chown(unit.parent / "cgroup.procs", NOBODY, NOBODY),
    "writable by a group": lambda unit: (unit / "cgroup.procs").chmod(0o664),
    "at its depth limit": lambda unit: make_cgroup(unit, cgroup_max_depth=0),
    "threaded": lambda unit: make_cgroup(unit / "threads", cgroup_type="threaded"),
}


@pytest.mark.parametrize("kind", SPOILERS)
def test_a_run_does_not_nest_in_a_cgroup_that_is(node, unit, kind):
    SPOILERS[kind](unit)
    assert parent_of_command(node, unit) == node.root / "ebpf-egress"


def test_a_nested_run_is_enforced_and_is_closed_when_its_callers_cgroup_is_killed(node, unit):
    origin, witness, run_id = node.world.sink(None, 22), node.world.witness(), unique("nested")
    script = f"busybox nc {origin.address} 22 </dev/null; echo ready; cat"
    start(node, *shell(script), flags=("--id", run_id), cgroup=unit)
    node.wait_event(run_id=run_id, decision="deny", ip=origin.address)
    assert witness.packets(origin.address) == []
    assert len(list(unit.glob("run-*"))) == 1

    kill_cgroup(unit)
    node.wait_event(run_id=run_id, event="run_ended")
    wait_for(lambda: not list(unit.glob("run-*")), "the run's cgroup to go")


def test_a_caller_whose_limits_cannot_be_read_is_refused(node):
    done = run(node, "echo", "started")  # The lab's own processes are outside what the daemon sees.
    assert (done.returncode, done.stdout) == (125, "")
    assert "its limits cannot be read; set cgroup_parent" in done.stderr


def test_an_explicit_parent_wins_over_a_delegated_caller(shared):
    unit = shared.cgroup()
    os.setxattr(unit, "trusted.delegate", b"1")
    done = run(shared, "cat", "/proc/self/cgroup", cgroup=unit, check=True)
    assert f"/{shared.dir.name}/runs/run-" in cgroup_in(done.stdout)


def test_an_autostarted_daemon_takes_its_cgroup_and_the_default_parent_away(lab):
    root = use_default_parent(lab)
    process = start(lab, *shell("echo ready; cat"), cgroup=make_cgroup(root / "job"))
    (procs,) = root.glob("ebpf-egress/daemon-*/cgroup.procs")
    assert str(lab.daemon_pid()) in procs.read_text().split()
    process.communicate("", 60)
    wait_for(lambda: not (root / "ebpf-egress").exists(), "the idle daemon to clear away", 60)
