"""Starts the daemon when a command needs one and none is running."""

import _socket
import os
import site
import subprocess
import sys

from ebpf_egress.client.connection import connect
from ebpf_egress.client.inside import refuse_inside_sandbox
from ebpf_egress.config import paths, settings
from ebpf_egress.config.settings import Settings
from ebpf_egress.config.state_dir import START_SECONDS, locked, prepare_state_dir
from ebpf_egress.errors import CannotEnforce, DaemonDown

OUTPUT_LIMIT = 1 << 20
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Of the caller's variables, the daemon gets only the node's name and those that locate this installation
# and the system's CAs.
KEPT_VARIABLES = (
    "EBPF_EGRESS_NODE_NAME",
    "LD_LIBRARY_PATH",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONHOME",
    "PYTHONPATH",
    "PYTHONPYCACHEPREFIX",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
)


def autostart(config: str | None) -> _socket.socket:
    """Connect to the node's daemon, starting it first if there is none."""
    refuse_inside_sandbox(config)  # The daemon would leave the sandbox's cgroup for one of its own.
    node = settings.load(config)
    if os.geteuid():
        raise DaemonDown(f"no daemon is running for {node.state_dir}, and starting one needs root; use sudo")
    prepare_state_dir(node)
    with locked(node, paths.START_LOCK, START_SECONDS) as lock:
        return connect(node.state_dir) or _start(node, lock)


def _start(node: Settings, lock: int) -> _socket.socket:
    command = [sys.executable, "-P", "-m", "ebpf_egress.client.starter"]
    with open(os.path.join(node.state_dir, paths.DAEMON_OUTPUT), "a+", errors="replace") as output:
        if output.tell() > OUTPUT_LIMIT:
            output.truncate(0)
        begins = output.seek(0, os.SEEK_END)
        status = subprocess.Popen(
            [*command, node.state_dir, node.cgroup_parent or "", str(START_SECONDS)],
            stdin=lock,
            stdout=output,
            stderr=output,
            cwd="/",
            env=_environment(node),
            start_new_session=True,
            umask=0o022,
        ).wait()
        if link := connect(node.state_dir):
            return link
        output.seek(begins)
        said = output.read().strip()
    if status == 1:
        raise CannotEnforce(said or "the daemon exited as it started")
    raise DaemonDown(f"{said}\nthe daemon was killed as it started".lstrip())


def _environment(node: Settings) -> dict[str, str]:
    environment = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    environment["PATH"] = f"{SYSTEM_PATH}:{os.path.dirname(sys.executable)}"
    environment["HOME"] = os.path.expanduser("~root")
    environment["LANG"] = "C.UTF-8"
    if site.ENABLE_USER_SITE:
        environment["PYTHONUSERBASE"] = site.getuserbase()
    if node.file:
        environment["EBPF_EGRESS_CONFIG"] = node.file
    return environment
