"""Route netlink."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ebpf_egress.kernel import namespaces

DUMP_TRIES = 10


@contextlib.contextmanager
def netlink(namespace: int | None = None) -> Iterator[Any]:
    """pyroute2's `IPRoute`, with its errors as OSError. It runs an event loop, so use it in a thread."""
    from pyroute2 import IPRoute, NetlinkError

    try:
        with namespaces.entered(namespace), IPRoute(groups=0) as route:
            yield route
    except NetlinkError as error:
        raise OSError(error.code, os.strerror(error.code)) from error


def dump(listing: Callable[..., Iterable[Any]], *args: Any, **filters: Any) -> list[Any]:
    """The kernel gives up on a listing that changes under it, so ask again."""
    from pyroute2.netlink.exceptions import NetlinkDumpInterrupted

    for _ in range(DUMP_TRIES - 1):
        with contextlib.suppress(NetlinkDumpInterrupted):
            return list(listing(*args, **filters))
    return list(listing(*args, **filters))


class Changes:
    """Says that something changed in these multicast groups, but not what."""

    def __init__(self, groups: int) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self.socket.bind((0, groups))

    def drain(self) -> bool:
        """Has anything changed since this was last asked?"""
        changed = False
        while True:
            try:
                self.socket.recv(1)
            except BlockingIOError:
                return changed
            except OSError:  # more came than the socket could hold
                return True
            changed = True
