"""Says where a node's files are. Every command imports this, so it imports nothing heavy."""

import os

DEFAULT_CONFIG = "/etc/ebpf-egress/node.yaml"
DEFAULT_STATE_DIR = "/var/lib/ebpf-egress"
STATE_DIR_LINKS = "/run/ebpf-egress-nodes"
SANDBOX_FILES = "/run/ebpf-egress"  # A sandbox finds the CA certificate and the trust bundles here.
CONTROL_SOCKET = "control.sock"
START_LOCK = "start.lock"
RESTART_LOCK = "restart.lock"  # While it is held, nothing else restarts the daemon unasked.
DAEMON_LOCK = "daemon.lock"
RESTART_LOCK = "restart.lock"
DAEMON_OUTPUT = "daemon.log"
RUN_RECORDS = "runs.db"
RESERVED_ENDS = "ends.reserve"
HEARTBEAT = "heartbeat"


def config_file(chosen: str | None = None) -> str | None:
    """Give the path of the settings file in use. Only the default one may be absent."""
    named = chosen or os.environ.get("EBPF_EGRESS_CONFIG")
    if named:
        return os.path.abspath(named)
    return DEFAULT_CONFIG if os.path.exists(DEFAULT_CONFIG) else None


def state_dir_link(config: str) -> str:
    """Give the path of the state-dir link for this very version of the settings file.

    A running daemon keeps a symbolic link there to its `state_dir`. That saves each command from importing
    a YAML parser, which would take longer than all else that the command does.
    """
    file = os.stat(config)
    return f"{STATE_DIR_LINKS}/{file.st_dev}-{file.st_ino}-{file.st_ctime_ns}"
