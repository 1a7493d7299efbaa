"""Starts the daemon when a command needs one and none is running."""

import _socket
import os
import subprocess
import sys
import time

from ebpf_egress.client.connection import connect
from ebpf_egress.config import paths, settings
from ebpf_egress.config.settings import Settings
from ebpf_egress.config.state_dir import POLL_SECONDS, START_SECONDS, locked, prepare_state_dir
from ebpf_egress.errors import CannotEnforce, DaemonDown

OUTPUT_LIMIT = 1 << 20


def autostart(config: str | None) -> _socket.socket:
    """Connect to the node's daemon, starting it first if there is none."""
    node = settings.load(config)
    if os.geteuid():
        raise DaemonDown(f"no daemon is running for {node.state_dir}, and starting one needs root; use sudo")
    prepare_state_dir(node)
    with locked(node, paths.START_LOCK, START_SECONDS):
        return connect(node.state_dir) or _start(node)


def _start(node: Settings) -> _socket.socket:
    command = [sys.executable, "-P", "-m", "ebpf_egress", "daemon", "--on-demand"]
    environment = os.environ | ({"EBPF_EGRESS_CONFIG": node.file} if node.file else {})
    environment.pop("NOTIFY_SOCKET", None)
    with open(os.path.join(node.state_dir, paths.DAEMON_OUTPUT), "a+", errors="replace") as output:
        if output.tell() > OUTPUT_LIMIT:
            output.truncate(0)
        begins = output.seek(0, os.SEEK_END)
        daemon = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            env=environment,
            start_new_session=True,
            umask=0o022,
        )
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            if link := connect(node.state_dir):
                daemon.returncode = 0  # It is meant to outlive us, so Popen need not warn of that.
                return link
            if daemon.poll() is not None:
                output.seek(begins)
                said = output.read().strip() or f"the daemon exited with {daemon.returncode} as it started"
                raise (DaemonDown if daemon.returncode < 0 else CannotEnforce)(said)
            time.sleep(POLL_SECONDS)
    raise CannotEnforce(f"the daemon did not start within {START_SECONDS} s; see {output.name}")
