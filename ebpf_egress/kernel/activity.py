"""Says whether a workload has begun in a cgroup or behind a link that we are not attached to."""

import contextlib
import errno
import re
import socket
import struct
from enum import Enum, auto
from pathlib import Path

from ebpf_egress.kernel.cgroups import Cgroup

RTM_NEWLINK, RTM_GETLINK, NLM_F_REQUEST, IFF_LOWER_UP = 16, 18, 1, 0x10000
# These are a message's length, type and flags, and then a link's index and flags.
_LINK = struct.Struct("=IHH12xiI4x")
# These are the command lines of the processes that precede a workload in its cgroup.
_PRELUDE = re.compile(
    rb"""
      \Z                                # a process that is exiting, or is in execve()
    | \([^\0]*\)\0*\Z                   # a child of systemd, before execve()
    | [^\0]*/systemd-executor\0         # the same, since systemd 255
    | [^\0]*runc\0init\0                # runc, until the container is started
    | [^\0]*crun\0(.*\0)?create\0       # the same for crun
    | .*/systemd-run\0.*\0attach\0--unit\0  # our drop-in for systemd
    """,
    re.VERBOSE | re.DOTALL,
)


class Activity(Enum):
    ABSENT = auto()
    IDLE = auto()
    """The cgroup has never had a process, or the link has no carrier."""
    STARTING = auto()
    """The cgroup holds only what prepares a workload, which may yet be attached before it runs."""
    RUNNING = auto()
    """The workload runs, or has run."""


def of_cgroup(path: str) -> Activity:
    try:
        cgroup = Cgroup(path)
        unused = Path(path, "cpu.stat").read_text().startswith("usage_usec 0\n")
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
        return Activity.ABSENT
    if pids := cgroup.pids():
        return Activity.STARTING if all(map(_is_prelude, pids)) else Activity.RUNNING
    return Activity.IDLE if unused else Activity.RUNNING


def of_link(name: str) -> Activity:
    """This asks netlink itself: pyroute2 cannot run on the daemon's loop, and no ioctl gives the carrier."""
    try:
        index = socket.if_nametoindex(name)
    except OSError as error:
        if error.errno not in (None, errno.ENODEV):
            raise
        return Activity.ABSENT
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as route:
        route.send(_LINK.pack(_LINK.size, RTM_GETLINK, NLM_F_REQUEST, index, 0))
        _, kind, _, _, flags = _LINK.unpack(route.recv(_LINK.size))
    if kind != RTM_NEWLINK:
        return Activity.ABSENT
    return Activity.RUNNING if flags & IFF_LOWER_UP else Activity.IDLE


def _is_prelude(pid: int) -> bool:
    with (
        contextlib.suppress(FileNotFoundError, ProcessLookupError),
        open(f"/proc/{pid}/cmdline", "rb") as file,
    ):
        return bool(_PRELUDE.match(file.read(1024)))
    return True
