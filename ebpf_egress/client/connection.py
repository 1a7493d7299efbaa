"""Finds a node's control socket and connects to it. Every command imports this, so it stays light."""

import _socket
import os

from ebpf_egress.config import paths
from ebpf_egress.errors import EgressError


def find_state_dir(chosen: str | None) -> str:
    """Give the node's state_dir. The settings file is parsed only if it has no state-dir link."""
    config = paths.config_file(chosen)
    if config is None:
        return paths.DEFAULT_STATE_DIR
    try:
        return os.readlink(paths.state_dir_link(config))
    except OSError:
        from ebpf_egress.config import settings

        return settings.load(config).state_dir


def connect(state_dir: str) -> _socket.socket | None:
    """Connect to the control socket in `state_dir`, or give None if no daemon is up."""
    link = _socket.socket(_socket.AF_UNIX)
    try:
        folder = os.open(state_dir, os.O_PATH)
        try:
            link.connect(f"/proc/self/fd/{folder}/{paths.CONTROL_SOCKET}")  # A socket's path must be short.
        finally:
            os.close(folder)
    except OSError as error:
        link.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        raise EgressError(
            f"cannot reach the daemon in {state_dir}: {error.strerror}; use sudo, or join its control_group"
        ) from None
    return link
