"""Runs between `autostart` and the daemon, so that the daemon keeps nothing of the command that needed it.

It sheds what a process inherits, starts the daemon, and exits once that answers, which leaves the daemon
with no parent among its callers. Standard input is the start lock, which thus stays held even if the caller
dies. Standard error is the daemon's output.
"""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ebpf_egress.client.connection import connect
from ebpf_egress.errors import EgressError
from ebpf_egress.kernel import cgroup_tree

DAEMON_KILLED = 2  # This is the exit status if a signal ended the daemon. Any other failure gives 1.
POLL_SECONDS = 0.005
_UNLIMITED = resource.RLIM_INFINITY
# These are the soft and hard limits that systemd would give the daemon.
_RESOURCE_LIMITS = {
    "CPU": (_UNLIMITED, _UNLIMITED),
    "FSIZE": (_UNLIMITED, _UNLIMITED),
    "DATA": (_UNLIMITED, _UNLIMITED),
    "AS": (_UNLIMITED, _UNLIMITED),
    "STACK": (8 << 20, _UNLIMITED),
    "CORE": (0, _UNLIMITED),
    "NPROC": (_UNLIMITED, _UNLIMITED),
    "MEMLOCK": (_UNLIMITED, _UNLIMITED),
    "NOFILE": (1 << 19, 1 << 19),
}
# A hard limit that stays is reported unless it is at least this. 4,096 runs take four descriptors each.
_ENOUGH = {"STACK": 8 << 20, "CORE": 0, "NPROC": 0, "MEMLOCK": 0, "NOFILE": 17_000}
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}
_IOPRIO_WHO_PROCESS = 1


def main(state_dir: str, cgroup_parent: str, seconds: str) -> int | str:
    _reset_resource_limits()
    with _or_keep("cgroup"):
        cgroup_tree.enter_daemon_cgroup(cgroup_parent or None)
    _reset_priorities()
    with _or_keep("groups"):
        os.setgroups([])
        os.setresgid(0, 0, 0)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    command = [sys.executable, "-P", "-m", "ebpf_egress", "daemon", "--on-demand"]
    daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    deadline = time.monotonic() + float(seconds)
    while not connect(state_dir):
        if (status := daemon.poll()) is not None:
            return DAEMON_KILLED if status < 0 else 1
        if time.monotonic() > deadline:
            return f"the daemon did not start within {seconds} s"
        time.sleep(POLL_SECONDS)
    os._exit(0)  # The caller is waiting, and taking the interpreter apart costs milliseconds.


def _reset_resource_limits() -> None:
    for name, (soft, hard) in _RESOURCE_LIMITS.items():
        kind = getattr(resource, f"RLIMIT_{name}")
        try:
            resource.setrlimit(kind, (soft, hard))
        except ValueError:  # Raising a hard limit takes CAP_SYS_RESOURCE.
            _, kept = resource.getrlimit(kind)
            resource.setrlimit(kind, (kept if soft == _UNLIMITED else min(soft, kept), kept))
            if name not in _ENOUGH or kept < _ENOUGH[name]:
                _warn(f"RLIMIT_{name} of {kept}", "it may not raise that")


def _reset_priorities() -> None:
    with _or_keep("scheduling priority"):
        os.setpriority(os.PRIO_PROCESS, 0, 0)
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    with _or_keep("CPU affinity"):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    with _or_keep("oom_score_adj"):
        Path("/proc/self/oom_score_adj").write_text("0")
    if call := _IOPRIO_SET.get(os.uname().machine):
        ctypes.CDLL(None).syscall(call, _IOPRIO_WHO_PROCESS, 0, 0)  # Any process may return to the default.


@contextlib.contextmanager
def _or_keep(what: str) -> Iterator[None]:
    """A daemon that keeps something of its caller's is better than none."""
    try:
        yield
    except OSError as error:
        _warn(what, error.strerror)
    except EgressError as error:
        _warn(what, str(error))


def _warn(what: str, cause: str | None) -> None:
    print(f"warning: the daemon keeps its caller's {what}: {cause}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
