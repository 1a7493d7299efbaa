"""This lets a thread work inside another network namespace."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

CLONE_NEWNET = 0x40000000
OWN = "/proc/thread-self/ns/net"

_libc = ctypes.CDLL(None, use_errno=True)


def _enter(fd: int) -> None:
    if _libc.setns(fd, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def entered(namespace: int | None) -> Iterator[None]:
    """Make this thread's new sockets in a descriptor's namespace; None is ours. Do not await inside."""
    if namespace is None:
        yield
        return
    home = os.open(OWN, os.O_RDONLY)
    try:
        _enter(namespace)
        try:
            yield
        finally:
            _enter(home)
    finally:
        os.close(home)


def open_of(pid: int) -> int | None:
    """Open a process's network namespace, or return None if it is ours."""
    fd = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    if os.fstat(fd).st_ino != os.stat(OWN).st_ino:
        return fd
    os.close(fd)
    return None
