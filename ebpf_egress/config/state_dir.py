"""Prepares a node's state_dir, and takes the locks in it that keep the node to one daemon."""

import contextlib
import fcntl
import grp
import os
import stat
import time
from collections.abc import Iterator

from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import CannotEnforce

START_SECONDS = 180  # A daemon may need this long to recover thousands of runs on a slow machine.
POLL_SECONDS = 0.01


def control_gid(node: Settings) -> int | None:
    """Give the id of the group whose members may call the daemon, if the settings name one."""
    try:
        return grp.getgrnam(node.control_group).gr_gid if node.control_group else None
    except KeyError:
        raise CannotEnforce(f'{node.file}: control_group: there is no group "{node.control_group}"') from None


def prepare_state_dir(node: Settings) -> None:
    """Make state_dir if it is missing, check that it is root's, and let the control group into it."""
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
def locked(node: Settings, name: str, seconds: float) -> Iterator[int]:
    """Hold the lock file `name` in state_dir, waiting up to `seconds` for it, and give its descriptor."""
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
        yield fd
    finally:
        os.close(fd)


def _take(fd: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
