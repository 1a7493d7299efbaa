"""The autostarted daemon belongs to no caller, and a waiting `run` restarts a daemon that has gone."""

import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from ebpf_egress.lab import wait_for
from tests.support.cgroup_root import kill_cgroup, name_of_cgroup
from tests.support.internals import DAEMON_OUTPUT, forbid_restarts
from tests.support.released import NEW, OLD
from tests.support.sandboxes import Launched
from tests.system.launcher.helpers import run_words, shell, start

WAITING = shell("echo ready; cat")
# This gives a command all that a job runner might, and that a daemon for the whole node must not keep.
SPOILED = """
import ctypes, os, resource, signal, sys
for kind, soft in ((resource.RLIMIT_NOFILE, 40), (resource.RLIMIT_FSIZE, 4096), (resource.RLIMIT_CPU, 30)):
    resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))
os.nice(5)
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
os.setgroups([4242])
with open("/proc/self/oom_score_adj", "w") as file:
    file.write("900")
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
os.set_inheritable(os.open("held-by-the-caller", os.O_CREAT), True)
os.execvpe("ionice", ["ionice", "-c", "idle", *sys.argv[1:]], os.environ | {"JOB_TOKEN": "secret"})
"""


def next_daemon(lab, former):
    return wait_for(lambda: (pid := lab.daemon_pid()) != former and pid, "another daemon", 60)


def test_the_daemon_keeps_nothing_of_its_caller(lab):
    caller = lab.popen(sys.executable, "-c", SPOILED, *lab.program, *run_words(*WAITING))
    assert caller.stdout.readline() == "ready\n", caller.stderr.read()
    pid = lab.daemon_pid()
    daemon = Path(f"/proc/{pid}")
    status = dict(line.split(":\t", 1) for line in (daemon / "status").read_text().splitlines())

    assert name_of_cgroup(pid).startswith("daemon-")
    assert int(status["PPid"]) != caller.pid
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE)[0] > 1024
    for kind in (resource.RLIMIT_FSIZE, resource.RLIMIT_CPU):
        assert resource.prlimit(pid, kind)[0] == resource.RLIM_INFINITY
    assert (os.getpriority(os.PRIO_PROCESS, pid), os.sched_getscheduler(pid)) == (0, os.SCHED_OTHER)
    assert os.sched_getaffinity(pid) >= os.sched_getaffinity(0)
    assert "idle" not in lab.run("ionice", "-p", pid, check=True).stdout
    assert (daemon / "oom_score_adj").read_text() == "0\n"
    assert "4242" not in status["Groups"]
    assert not int(status["SigIgn"], 16) >> (signal.SIGUSR1 - 1) & 1
    assert "JOB_TOKEN" not in (daemon / "environ").read_text()
    assert not [fd for fd in (daemon / "fd").iterdir() if "held-by" in os.path.realpath(fd)]


def test_what_the_daemon_cannot_shed_is_reported(lab):
    lab.configure(cgroup_parent=lab.scratch / "no-cgroup")
    confined = "prlimit", "--nofile=500:600", "setpriv", "--bounding-set=-sys_resource"
    lab.run(*confined, *lab.program, "attach", "--cgroup", lab.cgroup(), "--allow", "a.test", check=True)
    output = (lab.state_dir / DAEMON_OUTPUT).read_text()
    assert "keeps its caller's RLIMIT_NOFILE of 600" in output
    assert "keeps its caller's cgroup: cgroup_parent" in output
    assert not (lab.scratch / "no-cgroup").exists()


def test_a_job_outlives_the_one_that_started_the_daemon_and_the_daemon_itself(lab, world):
    names = [f"db{number}.test" for number in range(3)]
    for name in names:
        world.tcp(name, 7)
    first_job = lab.cgroup()
    start(lab, *WAITING, cgroup=first_job)
    daemon, agent = lab.daemon_pid(), Launched(lab, *(f"--allow=tcp://{name}:7" for name in names))
    others = [start(lab, *WAITING) for _ in range(3)]

    kill_cgroup(first_job)
    assert agent.echo(names.pop(), 7) == "ok"
    assert lab.daemon_pid() == daemon

    lab.kill_daemon()
    daemon = next_daemon(lab, daemon)
    assert agent.echo(names.pop(), 7) == "ok"

    kill_cgroup(lab.cgroup_parent / name_of_cgroup(daemon))  # Only the waiting runs are left to restart it.
    next_daemon(lab, daemon)
    assert agent.echo(names.pop(), 7) == "ok"
    assert len(lab.events(event="daemon_recovered")) == 2
    assert "another daemon" not in (lab.state_dir / DAEMON_OUTPUT).read_text()

    assert [other.communicate("", 60)[1].count("cannot be") for other in others] == [0, 0, 0]
    assert agent.exit() == 0
    wait_for(lambda: not list(lab.cgroup_parent.glob("*/cgroup.procs")), "every cgroup to go", 60)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_a_daemon_that_was_started_by_hand_is_replaced_and_takes_over_again(node, world, number):
    world.tcp("db.test", 7)
    agent, former = Launched(node, "--allow", "tcp://db.test:7"), node.daemon_pid()
    node.stop_daemon(number)
    next_daemon(node, former)
    by_hand = node.start_daemon()
    assert agent.echo("db.test", 7) == "ok"
    assert agent.exit() == 0
    assert node.daemon_pid() == by_hand.pid


def test_a_run_says_once_that_the_daemon_cannot_start_and_keeps_trying(node):
    process = start(node, *WAITING)
    node.configure(programs=node.dir / "missing.o")
    node.kill_daemon()
    complaint = process.stderr.readline()
    assert "until the daemon can be restarted" in complaint and "missing.o: No such file" in complaint
    output = node.state_dir / DAEMON_OUTPUT
    wait_for(lambda: output.read_text().count("cannot load") >= 2, "another attempt", 60)

    node.configure(programs=None)
    next_daemon(node, None)
    assert "restarted" not in process.communicate("", 60)[1]
    assert process.returncode == 0


def test_a_waiting_run_restarts_the_daemon_after_a_rollback_replaced_its_files(lab):
    installed = shutil.copytree(NEW.package, lab.dir / "site-packages/ebpf_egress")
    lab.program = ["env", f"PYTHONPATH={installed.parent}", NEW.interpreter, "-P", "-m", "ebpf_egress"]
    process, former = start(lab, *WAITING), lab.daemon_pid()
    with forbid_restarts(lab):
        lab.stop_daemon()
        shutil.rmtree(installed)
        shutil.copytree(OLD.package, installed)
    next_daemon(lab, former)
    process.communicate("", 60)
    assert process.returncode == 0
