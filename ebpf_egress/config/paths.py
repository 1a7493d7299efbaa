"""Where a node's files are. Every command imports this, so it imports nothing heavy."""

import os

DEFAULT_CONFIG = "/etc/ebpf-egress/node.yaml"
DEFAULT_STATE_DIR = "/var/lib/ebpf-egress"
STATE_DIR_LINKS = "/run/ebpf-egress-nodes"
CONTROL_SOCKET = "control.sock"
START_LOCK = "start.lock"
DAEMON_LOCK = "daemon.lock"
DAEMON_OUTPUT = "daemon.log"
RUN_RECORDS = "runs.db"


def config_file(chosen: str | None = None) -> str | None:
    """The settings file in use. Only the default one may be absent."""
    named = chosen or os.environ.get("EBPF_EGRESS_CONFIG")
    if named:
        return os.path.abspath(named)
    return DEFAULT_CONFIG if os.path.exists(DEFAULT_CONFIG) else None


def state_dir_link(config: str) -> str:
    """A running daemon keeps a link here to its `state_dir`, for this very version of the settings file.

    It saves each command importing a YAML parser, which would take longer than all else that it does.
    """
    file = os.stat(config)
    return f"{STATE_DIR_LINKS}/{file.st_dev}-{file.st_ino}-{file.st_ctime_ns}"


def state_dir(chosen: str | None = None) -> str:
    config = config_file(chosen)
    if config is None:
        return DEFAULT_STATE_DIR
    try:
        return os.readlink(state_dir_link(config))
    except OSError:
        from ebpf_egress.config import settings

        return settings.load(config).state_dir
