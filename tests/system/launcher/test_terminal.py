"""At a terminal, shells, job control and pipelines behave as they would without us."""

import os
import shlex
import signal
import termios
from pathlib import Path

import pytest

from ebpf_egress.lab import wait_for
from tests.system.launcher.helpers import (
    Screen,
    members,
    parent_of,
    python,
    run_words,
    shell,
    state_of,
    unique,
)

CTRL_C, CTRL_D, CTRL_Z = "\x03", "\x04", "\x1a"
BASH = ("bash", "--norc", "--noediting", "+o", "history", "-i")
SHELLS = {"bash": BASH, "dash": ("dash", "-i")}
ECHO = python("""
    import sys
    print("listen" + "ing")
    for line in sys.stdin:
        print("heard", line.strip())
""")


def line(lab, *command, flags=()):
    """Return a short line that runs the command, because a terminal limits the length of a line."""
    words = shlex.join(map(str, (*lab.program, *run_words(*command, flags=flags))))
    return str(lab.write(unique("launch"), f"#!/bin/sh\nexec {words}\n", 0o755))


@pytest.fixture
def prompt(shared):
    """Start the caller's own shell."""
    screen = Screen(shared, "env", "PS1=outer> ", *BASH)
    screen.expect("outer> ")
    yield screen
    screen.hang_up()


def assert_back_at(prompt, status):
    prompt.expect("outer> ")
    prompt.type("echo status $?\n")
    assert int(prompt.expect(r"status (\d+)\n")[1]) == status


@pytest.mark.parametrize("name", SHELLS)
def test_an_interactive_shell_has_job_control(shared, prompt, name):
    prompt.type(line(shared, "env", "PS1=inner> ", *SHELLS[name]) + "\n")
    prompt.expect("inner> ")
    prompt.type("sh -c 'echo on$0; exec cat' ward\n")
    prompt.expect("onward")
    prompt.type(CTRL_Z)
    prompt.expect("(?s)Stopped.*inner> ")
    prompt.type("fg\nagain\n")
    prompt.expect("(?s)again\n.*again\n")
    prompt.type(CTRL_C)
    prompt.expect("inner> ")
    prompt.type("exit 5\n")
    assert_back_at(prompt, 5)
    assert "job control" not in prompt.text and "process group" not in prompt.text


@pytest.mark.parametrize("rest", ["", " | cat"])
def test_ctrl_z_bg_and_fg(shared, prompt, rest):
    prompt.type(f"{line(shared, *ECHO)}{rest}\n")
    prompt.expect("listening")
    prompt.type(CTRL_Z)
    prompt.expect("(?s)Stopped.*outer> ")
    prompt.type("set -b; bg\n")
    prompt.expect("Stopped")  # it read from the terminal
    prompt.type("fg\nthis\n")
    prompt.expect("heard this")
    prompt.type(CTRL_D)
    prompt.expect("completed")
    assert_back_at(prompt, 0)


def test_a_stop_that_fg_has_undone_is_not_repeated(shared, prompt):
    """With init held back, it gets its orders only after the job is running again."""
    prompt.type(f"{line(shared, *ECHO, 'held-back')} | cat\n")
    prompt.expect("listening")
    (command,) = members(shared, "held-back")
    init = parent_of(command)
    cgroup = shared.cgroup()
    (cgroup / "cgroup.procs").write_text(str(init))
    (cgroup / "cgroup.freeze").write_text("1")
    prompt.type(CTRL_Z)
    wait_for(lambda: state_of(command) == "T")
    supervisor = os.getpgid(command)
    wait_for(lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{supervisor}/status").read_text())
    os.killpg(supervisor, signal.SIGCONT)
    (cgroup / "cgroup.freeze").write_text("0")
    prompt.type(f"this\n{CTRL_D}")
    prompt.expect("heard this")
    assert_back_at(prompt, 0)


def test_a_run_started_in_the_background_leaves_the_terminal_alone_until_fg(shared, prompt):
    gate = shared.scratch / unique("gate")
    os.mkfifo(gate)
    script = f"echo wait''ing; cat {gate}; read word; echo heard $word"
    prompt.type(line(shared, *shell(script)) + " &\n")
    prompt.expect("waiting")
    prompt.type("echo still $((6 * 7)); fg\n")
    prompt.expect("still 42\n.*launch")
    wait_for(lambda: os.tcgetpgrp(prompt.master) != prompt.process.pid, "the shell to give up the terminal")
    gate.write_text("")
    prompt.type("this\n")
    prompt.expect("heard this")
    assert_back_at(prompt, 0)


def test_a_pager_after_us_in_a_pipeline_can_read_the_terminal(shared, prompt):
    pager = "{ read first; echo got $first; read key </dev/tty; echo pressed $key; }"
    prompt.type(f"{line(shared, 'yes')} | {pager}\n")
    prompt.expect("got y")
    prompt.type("q\n")
    prompt.expect("pressed q")
    assert_back_at(prompt, 0)


@pytest.mark.parametrize("rest", ["", " </dev/null"])
def test_ctrl_c_arrives_once(shared, prompt, rest):
    """`run` forwards signals in order, so a second SIGINT would arrive before the SIGUSR1 sent after it."""
    counter = python("""
        import signal
        awaited = {signal.SIGINT, signal.SIGUSR1}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        print("counting")
        signal.sigwait({signal.SIGINT})
        print("interrupted")
        raise SystemExit(12 if signal.sigwait(awaited) == signal.SIGINT else 11)
    """)
    mark = unique("counter")
    prompt.type(f"{line(shared, *counter, mark)}{rest}\n")
    prompt.expect("counting")
    (command,) = members(shared, f"{mark}\0")
    prompt.type(CTRL_C)
    prompt.expect("interrupted")
    os.kill(parent_of(parent_of(command)), signal.SIGUSR1)
    assert_back_at(prompt, 11)


@pytest.mark.parametrize("rest", ["", " </dev/null"])
def test_ctrl_c_stops_the_script_that_called_us(shared, prompt, rest):
    sleeper = line(shared, *shell("echo asleep; exec sleep 100"))
    prompt.type(f"bash -c '{sleeper}{rest}; exit 9'\n")
    prompt.expect("asleep")
    prompt.type(CTRL_C)
    prompt.expect("completed")
    assert_back_at(prompt, 130)


def test_a_script_gets_its_terminal_back(shared):
    screen = Screen(shared, *shell(f"{line(shared, 'true')}; read word; echo heard $word"))
    screen.expect("completed")
    screen.type("this\n")
    screen.expect("heard this")


def test_with_no_shell_to_return_to_ctrl_z_does_nothing(shared):
    screen = Screen(shared, line(shared, *ECHO))
    screen.expect("listening")
    screen.type(f"{CTRL_Z}this\n")
    screen.expect("heard this")
    screen.type(CTRL_D)
    assert screen.wait() == 0


def test_a_new_window_size_reaches_the_command(shared):
    reporter = python("""
        import signal, termios
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGWINCH})
        print("ready")
        signal.sigwait({signal.SIGWINCH})
        print(*termios.tcgetwinsize(0))
    """)
    screen = Screen(shared, line(shared, *reporter))
    screen.expect("ready")
    termios.tcsetwinsize(screen.master, (31, 97))
    screen.expect("31 97")


def test_closing_the_terminal_ends_the_run(shared):
    screen = Screen(shared, line(shared, *shell("echo ready; exec sleep 1003")))
    (child,) = wait_for(lambda: members(shared, "sleep\x001003"))
    screen.hang_up()
    assert (screen.process.wait(30), state_of(child)) == (128 + signal.SIGHUP, None)


def test_a_killed_full_screen_program_does_not_leave_the_terminal_raw(shared):
    run_id = unique("raw")
    screen = Screen(
        shared, line(shared, *shell("stty raw -echo; echo ready; sleep 100"), flags=("--id", run_id))
    )
    screen.expect("ready")
    assert not termios.tcgetattr(screen.master)[3] & termios.ECHO
    shared.egress("revoke", run_id, check=True)
    assert screen.wait() == 122
    assert termios.tcgetattr(screen.master)[3] & termios.ECHO


def freeze(lab, prompt, *command):
    run_id = unique("frozen-at-terminal")
    prompt.type(line(lab, *command, flags=("--id", run_id, "--on-terminal", "freeze")) + "\n")
    prompt.expect("inner> ")
    lab.egress("revoke", run_id, check=True)
    prompt.expect("frozen until")
    return run_id


def test_ctrl_c_ends_a_frozen_full_screen_program(shared, prompt):
    freeze(shared, prompt, *shell("trap '' INT; stty raw; echo 'inner> '; cat"))
    prompt.type(CTRL_C)
    assert_back_at(prompt, 122)


def test_a_frozen_shell_carries_on_once_reauthorized(shared, prompt):
    run_id = freeze(shared, prompt, "env", "PS1=inner> ", *BASH)
    shared.egress("reauthorize", run_id, "--by", "operator", "--ticket", "T-1", check=True)
    prompt.type("exit $((6 * 7))\n")
    assert_back_at(prompt, 42)


def test_the_command_cannot_type_into_the_callers_shell(shared):
    typist = python("""
        import ctypes, errno, termios
        libc = ctypes.CDLL(None, use_errno=True)
        for request in (termios.TIOCSTI, termios.TIOCSTI | 1 << 32, termios.TIOCLINUX):
            failed = libc.ioctl(0, ctypes.c_ulong(request), b"x")
            print(errno.errorcode[ctypes.get_errno()] if failed else "typed")
    """)
    Screen(shared, line(shared, *typist)).expect("^EPERM\nEPERM\nEPERM\n")
