"""Taking everything of this node's out of the kernel. The log, the CA and the settings stay."""

import os
from typing import Any

from ebpf_egress.client import autostart, transport
from ebpf_egress.config import paths, settings
from ebpf_egress.errors import EgressError
from ebpf_egress.kernel import mounts

EXIT_SECONDS = 60


def uninstall(force: bool, config: str | None = None) -> dict[str, Any]:
    """The daemon does the work, so that each run's end is logged. One is started if pins have none."""
    if os.geteuid():
        raise EgressError("uninstall needs root; use sudo")
    node = settings.load(config)
    if not os.path.isdir(node.state_dir) and not _pinned(node.state_dir):
        return {"revoked": [], "detached": []}
    done = transport.call("uninstall", start=True, config=config, force=force)
    with autostart.locked(node, paths.DAEMON_LOCK, EXIT_SECONDS):  # it removes the pins as it exits
        if _pinned(node.state_dir):
            raise EgressError("the pins are still there, as if a run had started meanwhile; try again")
    return {"revoked": done["revoked"], "detached": done["detached"]}


def _pinned(state_dir: str) -> bool:
    return os.path.exists(mounts.pin_root(state_dir, mount=False))
