"""Takes everything of this node's out of the kernel. The log, the CA and the settings stay."""

import os
from typing import TypedDict

from ebpf_egress.client import calls
from ebpf_egress.client.inside import refuse_inside_sandbox
from ebpf_egress.config import paths, settings, state_dir
from ebpf_egress.errors import EgressError
from ebpf_egress.kernel import mounts

EXIT_SECONDS = 60


class Uninstalled(TypedDict):
    """These are the ids of the runs that were ended, and of those whose sandboxes are no longer enforced."""

    revoked: list[str]
    detached: list[str]


def uninstall(force: bool, config: str | None = None) -> Uninstalled:
    """Have the daemon do the work, so that each run's end is logged. One is started if none is up."""
    refuse_inside_sandbox(config)
    if os.geteuid():
        raise EgressError("uninstall needs root; use sudo")
    node = settings.load(config)
    if not os.path.isdir(node.state_dir) and not _pinned(node.state_dir):
        return {"revoked": [], "detached": []}
    done = calls.uninstall(force, config=config)
    with state_dir.locked(node, paths.DAEMON_LOCK, EXIT_SECONDS):  # It removes the pins as it exits.
        if _pinned(node.state_dir):
            raise EgressError("the pins are still there, as if a run had started meanwhile; try again")
    return {"revoked": done["revoked"], "detached": done["detached"]}


def _pinned(folder: str) -> bool:
    return os.path.exists(mounts.pin_root(folder, mount=False))
