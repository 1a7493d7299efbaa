"""These tests cover signals, the life of children, and freezing, with no terminal."""

import os
import signal

import pytest

from ebpf_egress.lab import wait_for
from tests.support.internals import forbid_restarts
from tests.system.launcher.helpers import members, python, run, run_words, shell, start, state_of, unique

# Reports each signal, in order of number. SIGWINCH is the highest, so it can mark the end of a batch.
REPORTER = python("""
    import signal
    awaited = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGTERM, signal.SIGWINCH}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    print("ready")
    while received := signal.sigtimedwait(awaited, 60):
        print(signal.Signals(received.si_signo).name)
""")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(shared, send):
    process = start(shared, *REPORTER, start_new_session=True)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGTERM):
        # Hold `run` back, or its copy could merge with the one that is still pending.
        os.kill(process.pid, signal.SIGSTOP)
        wait_for(lambda: state_of(process.pid) == "T")
        send(process.pid, number)
        if send is os.killpg:
            assert process.stdout.readline() == f"{number.name}\n"
        os.kill(process.pid, signal.SIGCONT)
        if send is os.kill:
            assert process.stdout.readline() == f"{number.name}\n"
        os.kill(process.pid, signal.SIGWINCH)
        assert process.stdout.readline() == "SIGWINCH\n"
    process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_that_kills_the_command_gives_its_status(shared, number):
    process = start(
        shared, *shell("echo ready; exec sleep 100"), preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    process.send_signal(number)
    assert process.wait(30) == 128 + number
    assert "completed" in process.stderr.read()


def test_a_signal_to_the_group_follows_a_command_that_left_it(shared):
    process = start(shared, "setsid", *shell("echo ready; sleep 100"), start_new_session=True)
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(30) == 128 + signal.SIGTERM


def test_the_command_ignores_and_blocks_what_it_would_without_us(shared):
    command = ("grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status")
    bare = shared.run("nohup", *command).stdout
    assert int(bare.split()[-1], 16) & 1 << signal.SIGHUP - 1
    assert shared.run("nohup", *shared.program, *run_words(*command)).stdout == bare


def test_no_child_outlives_the_command(shared):
    script = "setsid sleep 1001 & (sleep 1001 &); echo ready; cat"
    process = start(shared, *shell(script))
    children = wait_for(lambda: len(found := members(shared, "sleep\x001001")) == 2 and found)
    process.communicate("", 30)
    assert [state_of(pid) for pid in children] == [None, None]


def test_no_child_outlives_run_even_with_the_daemon_dead(node):
    forbid_restarts(node)
    process = start(node, *shell("setsid sleep 1002 & echo ready; wait"))
    (child,) = wait_for(lambda: members(node, "sleep\x001002"))
    node.kill_daemon()
    process.kill()
    wait_for(lambda: state_of(child) is None, "the child to die")


def test_the_run_of_a_killed_launcher_is_closed(shared):
    run_id = unique("killed")
    start(shared, *shell("echo ready; sleep 100"), flags=("--id", run_id)).kill()
    assert shared.wait_event(event="run_ended", run_id=run_id)["state"] == "completed"


def test_orphans_are_reaped(shared):
    script = """
        orphan=$(sh -c 'sleep 100 >/dev/null & echo $!')
        kill -KILL $orphan || exit 2
        for _ in $(seq 300); do test -e /proc/$orphan || exit 0; sleep 0.1; done; exit 1
    """
    assert run(shared, *shell(script)).returncode == 0


def test_a_killed_run_keeps_its_status_though_it_is_reauthorized_before_run_notices(shared):
    run_id = unique("overtaken")
    process = start(shared, *shell("echo ready; sleep 100"), flags=("--id", run_id))
    process.send_signal(signal.SIGSTOP)
    shared.egress("revoke", run_id, check=True)
    shared.egress(
        "reauthorize", run_id, "--by", "operator", "--ticket", "T-1", "--id", f"{run_id}b", check=True
    )
    process.send_signal(signal.SIGCONT)
    assert (process.wait(30), shared.status(f"{run_id}b")["state"]) == (122, "active")


def frozen(lab):
    run_id = unique("frozen")
    process = start(lab, *shell("echo ready; cat; exit 3"), flags=("--id", run_id, "--on-terminal", "freeze"))
    lab.egress("revoke", run_id, check=True)
    assert "frozen" in process.stderr.readline()
    return run_id, process


def test_run_follows_a_frozen_command_into_its_reauthorized_run(shared):
    run_id, process = frozen(shared)
    shared.egress(
        "reauthorize", run_id, "--by", "operator", "--ticket", "T-1", "--id", f"{run_id}b", check=True
    )
    assert process.communicate("thawed\n", 30) == ("thawed\n", f"ebpf-egress: run {run_id}b completed\n")
    assert process.returncode == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_frozen_run(shared, number):
    _, process = frozen(shared)
    process.send_signal(number)
    assert process.wait(30) == 122
