"""test_limits.py runs these tests in its guest. They need controllers that the root cgroup has enabled."""

import os
import resource

import pytest

from ebpf_egress.lab import Lab, wait_for
from tests.support.cgroup_root import make_cgroup, use_default_parent
from tests.system.launcher.helpers import run, run_words, shell, start, unique

CONTROLLERS = "+memory +pids +cpu +cpuset +io +hugetlb"
WAITING = shell("echo ready; cat")
MIB = 1 << 20


@pytest.fixture(scope="module")
def node():
    """A job with a low hard limit on descriptors autostarts the daemon, and keeps it up."""
    with Lab() as lab:
        lab.root = use_default_parent(lab)
        for cgroup in (lab.site.cgroup, lab.root):
            (cgroup / "cgroup.subtree_control").write_text(CONTROLLERS)
        words = "prlimit", "--nofile=64:64", *lab.program, *run_words(*WAITING)
        first = lab.popen(*words, cgroup=make_cgroup(lab.root / "first"))
        assert first.stdout.readline() == "ready\n", first.stderr.read()
        yield lab


def make_unit(node, delegated=False, of_slice=None, **limits):
    above = make_cgroup(node.root / unique("slice"), **of_slice or {})
    (above / "cgroup.subtree_control").write_text(CONTROLLERS)
    unit = make_cgroup(above / "unit", **limits)
    if delegated:
        os.setxattr(unit, "trusted.delegate", b"1")
    return unit


def copies(node):
    return list(node.root.glob("ebpf-egress/caller-*"))


def test_the_daemon_raised_its_hard_limit(node):
    assert resource.prlimit(node.daemon_pid(), resource.RLIMIT_NOFILE)[0] > 64


def test_a_limit_that_cannot_be_carried_over_refuses_the_run(node):
    """The memory controller cannot be enabled for the children of a cgroup that holds a process."""
    parent = node.root / "ebpf-egress"
    (parent / "cgroup.subtree_control").write_text(CONTROLLERS.replace("+", "-"))
    with node.popen(*WAITING, cgroup=parent) as resident:
        resident.stdout.readline()
        done = run(node, "echo", "started", cgroup=make_unit(node, memory_max=900 * MIB), timeout=600)
    assert (done.returncode, done.stdout, copies(node)) == (125, "", [])
    assert "cannot carry the caller's limit memory.max" in done.stderr


@pytest.mark.parametrize("delegated", [False, True])
def test_memory_and_processes_are_bounded(node, delegated):
    unit = make_unit(node, delegated, {"memory_max": 100 * MIB}, memory_max=900 * MIB, pids_max=12)
    script = """
        for size in 10M 200M; do dd if=/dev/zero of=/dev/null bs=$size count=1 2>/dev/null; echo $?; done
        for count in 2 20; do (for _ in $(seq $count); do sleep 600 & done) >/dev/null 2>&1; echo $?; done
    """
    done = run(node, *shell(script), cgroup=unit, timeout=600)
    assert done.stdout.split() == ["0", "137", "0", "2"], done.stderr


def test_a_callers_runs_share_one_copy_of_the_tightest_limits(node):
    above = {"memory_high": 500 * MIB, "cpu_max": "90000 100000", "cpuset_cpus": 0, "io_max": "7:0 rbps=4096"}
    own = {"memory_swap_max": 0, "cpu_weight": 30, "io_max": "7:0 rbps=8192 wiops=9", "hugetlb_2MB_max": 0}
    unit = make_unit(node, False, above, **own, pids_max=50, cpuset_mems=0, io_weight=40)
    runs = [start(node, *WAITING, cgroup=unit) for _ in range(2)]
    (copy,) = copies(node)
    assert len(list(copy.glob("run-*"))) == 2
    expected = {
        "memory.max": "max",
        "memory.high": str(500 * MIB),
        "memory.swap.max": "0",
        "pids.max": "50",
        "cpu.max": "90000 100000",
        "cpu.weight": "30",
        "cpuset.cpus": "0",
        "cpuset.mems": "0",
        "io.max": "7:0 rbps=4096 wbps=max riops=max wiops=9",
        "io.weight": "default 40",
        "hugetlb.2MB.max": "0",
    }
    assert {file: (copy / file).read_text().strip() for file in expected} == expected
    for process in runs:
        process.communicate("", 600)
    wait_for(lambda: not copies(node), "the copy to go")
