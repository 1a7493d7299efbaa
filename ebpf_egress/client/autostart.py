"""Starting the daemon on demand, and the locks that make it the only one."""

import _socket
import contextlib
import fcntl
import grp
import os
import stat
import subprocess
import sys
import time
from collections.abc import Iterator

from ebpf_egress.client import transport
from ebpf_egress.config import paths, settings
from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import CannotEnforce, DaemonDown

START_SECONDS = 180  # adopting thousands of runs, on a slow machine
POLL_SECONDS = 0.01
OUTPUT_LIMIT = 1 << 20


def autostart(config: str | None) -> _socket.socket:
    """A connection to the node's daemon, which is started if there is none."""
    node = settings.load(config)
    if os.geteuid():
        raise DaemonDown(f"no daemon is running for {node.state_dir}, and starting one needs root; use sudo")
    prepare_state_dir(node)
    with locked(node, paths.START_LOCK, START_SECONDS):
        return transport.connect(node.state_dir) or _start(node)


def control_gid(node: Settings) -> int | None:
    try:
        return grp.getgrnam(node.control_group).gr_gid if node.control_group else None
    except KeyError:
        raise CannotEnforce(f'{node.file}: control_group: there is no group "{node.control_group}"') from None


def prepare_state_dir(node: Settings) -> None:
    group = control_gid(node)
    try:
        os.makedirs(node.state_dir, mode=0o700, exist_ok=True)
        folder = os.stat(node.state_dir)
        if folder.st_uid != 0 or folder.st_mode & stat.S_IWOTH:
            raise CannotEnforce(
                f"state_dir {node.state_dir} must be a folder of root's that others cannot write"
            )
        if group is not None:
            os.chown(node.state_dir, -1, group)
            os.chmod(node.state_dir, 0o750)
    except OSError as error:
        raise CannotEnforce(f"cannot make state_dir {node.state_dir}: {error.strerror}") from None


@contextlib.contextmanager
def locked(node: Settings, name: str, seconds: float) -> Iterator[None]:
    try:
        fd = os.open(os.path.join(node.state_dir, name), os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise CannotEnforce(f"cannot write in state_dir {node.state_dir}: {error.strerror}") from None
    try:
        deadline = time.monotonic() + seconds
        while not _take(fd):
            if time.monotonic() > deadline:
                raise CannotEnforce(f"another daemon is starting or running for {node.state_dir}")
            time.sleep(POLL_SECONDS)
        yield
    finally:
        os.close(fd)


def _take(fd: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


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
            if link := transport.connect(node.state_dir):
                daemon.returncode = 0  # it is meant to outlive us, so Popen need not warn of that
                return link
            if daemon.poll() is not None:
                output.seek(begins)
                said = output.read().strip() or f"the daemon exited with {daemon.returncode} as it started"
                raise (DaemonDown if daemon.returncode < 0 else CannotEnforce)(said)
            time.sleep(POLL_SECONDS)
    raise CannotEnforce(f"the daemon did not start within {START_SECONDS} s; see {output.name}")
