"""System tests reach the product's private modules through here, so that a rename changes one file.

The exceptions are tests whose very subject is a private module, such as those that compare the kernel's
verdicts with `decide()`.
"""

import contextlib
import fcntl
import os
import resource
import signal
import socket
import time

from ebpf_egress.broker import limits as broker_limits
from ebpf_egress.client import transport
from ebpf_egress.config.paths import DAEMON_LOCK, DAEMON_OUTPUT, RESTART_LOCK
from ebpf_egress.ipc.fd_store import peer_of
from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.programs import OBJECT as BPF_OBJECT
from ebpf_egress.lab import wait_for
from ebpf_egress.model.worker import MAX_RUN_CONNECTIONS
from ebpf_egress.node.daemon import TICK_SECONDS
from ebpf_egress.node.fd_store import SOCKET as STORE_SOCKET
from ebpf_egress.runs.denials import QUOTA as DENIAL_QUOTA
from tests.support.processes import has_exited

__all__ = [
    "BPF_OBJECT",
    "DAEMON_LOCK",
    "DAEMON_OUTPUT",
    "DENIAL_QUOTA",
    "MAX_RUN_CONNECTIONS",
    "attached_programs",
    "broker_limits",
    "call_daemon",
    "fd_store_pid",
    "forbid_restarts",
    "kill_fd_store",
    "out_of_descriptors",
    "pins",
]

ATTACH_TYPES = 43


def call_daemon(lab, operation, **arguments):
    """Make a call on the lab's control socket.

    If no daemon is up this raises `DaemonDown`. The public client would start one, outside the lab.
    """
    config = lab.config
    if lab.state_dir != lab.settings["state_dir"]:  # It is on a mount that only the node has.
        config = lab.dir / "outside.yaml"
        if not config.exists():
            lab.write(config.name, f"state_dir: {lab.state_dir}\n")
    return transport.call(operation, config=str(config), **arguments)


def pins(lab):
    """Return the folder in which the lab's daemon pins its maps."""
    own = lab.inside(lab.settings["state_dir"] / "bpf/pins")
    return own if own.exists() else next(lab.inside("/sys/fs/bpf").glob("ebpf-egress-*"))


def fd_store_pid(lab):
    """Return the pid of the lab's descriptor store, or None if none is listening."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        return None if link.connect_ex(str(lab.state_dir / STORE_SOCKET)) else peer_of(link)[0]


def kill_fd_store(lab):
    """Kill the descriptor store. With no daemon up, that closes every listener, as its time limit would."""
    pid = wait_for(lambda: fd_store_pid(lab), "the descriptor store")
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: has_exited(pid), "the descriptor store to exit")


def forbid_restarts(lab):
    """Keep a daemon that stops from being restarted unasked, until the lab or the returned file is closed.

    This holds the lock that a waiting `run` takes first. `lab.start_daemon()` and commands still start one.
    """
    lock = lab.site.cleanup.enter_context((lab.state_dir / RESTART_LOCK).open("a"))
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def attached_programs(cgroup):
    """Ask the kernel for the ids of the BPF programs on each of a cgroup's hooks."""
    found, target = {}, os.open(cgroup, os.O_RDONLY)
    for hook in range(ATTACH_TYPES):
        with contextlib.suppress(OSError):  # Not every attach type is a cgroup hook.
            if ids := libbpf.attached(target, hook):
                found[hook] = ids
    os.close(target)
    return found


@contextlib.contextmanager
def out_of_descriptors(lab):
    """Let the daemon open no descriptor during a `with` block, nor during its next few periodic checks."""
    daemon = lab.daemon_pid()
    limits = resource.prlimit(daemon, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
        # Time must pass for the checks to run, and a daemon that can accept no connection cannot be asked.
        time.sleep(3 * TICK_SECONDS)
    finally:
        resource.prlimit(daemon, resource.RLIMIT_NOFILE, limits)
