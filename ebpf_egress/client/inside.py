"""Refuses a process in a sandbox the node's daemon and state. Every command imports this, so it stays light.

This gives the reason, and keeps a command from acting on what little the sandbox can see. What keeps a
hostile sandbox out is the files' permissions, the mounts of `run` and the daemon's own check.
"""

import os

from ebpf_egress.client.connection import find_state_dir
from ebpf_egress.config import paths
from ebpf_egress.errors import EgressError
from ebpf_egress.kernel import marks


def refuse_inside_sandbox(config: str | None = None) -> None:
    """Raise EgressError if there is a sign that this process is in a sandbox."""
    if sign := _sign(config):
        raise EgressError(
            f"this process is inside a sandbox ({sign}), which cannot use the node's daemon or state; "
            "do this on the node, outside any sandbox"
        )


def _sign(config: str | None) -> str | None:
    if os.path.ismount(paths.SANDBOX_FILES) and not _holds_anything("/sys/fs/cgroup"):
        return "it was started by `ebpf-egress run`"
    if marks.marked_around_us():
        return "a run is attached to its cgroup"
    # An orchestrator on the node may have set this for the sandboxes that it starts.
    if os.environ.get("EBPF_EGRESS_BROKER") and not _sees_node(config):
        return "EBPF_EGRESS_BROKER is set, and no node's state is in sight"
    return None


def _holds_anything(folder: str) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder))


def _sees_node(config: str | None) -> bool:
    try:
        return os.path.exists(os.path.join(find_state_dir(config), paths.DAEMON_LOCK))
    except EgressError:
        return False
