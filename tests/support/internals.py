"""System tests reach the product's private modules through here, so that a rename changes one file.

The exceptions are tests whose very subject is a private module, such as those that compare the kernel's
verdicts with `decide()`.
"""

import contextlib
import os
import resource
import time

from ebpf_egress.broker import limits as broker_limits
from ebpf_egress.client import transport
from ebpf_egress.config.paths import DAEMON_LOCK, DAEMON_OUTPUT
from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.programs import OBJECT as BPF_OBJECT
from ebpf_egress.model.worker import MAX_RUN_CONNECTIONS
from ebpf_egress.node.daemon import TICK_SECONDS
from ebpf_egress.runs.denials import QUOTA as DENIAL_QUOTA

__all__ = [
    "BPF_OBJECT",
    "DAEMON_LOCK",
    "DAEMON_OUTPUT",
    "DENIAL_QUOTA",
    "MAX_RUN_CONNECTIONS",
    "attached_programs",
    "broker_limits",
    "call_daemon",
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
