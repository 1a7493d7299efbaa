"""This talks to the kernel by route netlink."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ebpf_egress.kernel import namespaces

DUMP_TRIES = 10


@contextlib.contextmanager
def netlink(namespace: int | None = None) -> Iterator[Any]:
    """Open pyroute2's `IPRoute`, with its errors as OSError. It runs an event loop, so use a thread."""
    from pyroute2 import IPRoute, NetlinkError

    try:
        with namespaces.entered(namespace), IPRoute(groups=0) as route:
            yield route
    except NetlinkError as error:
        raise OSError(error.code, os.strerror(error.code)) from error


def dump(listing: Callable[..., Iterable[Any]], *args: Any, **filters: Any) -> list[Any]:
    """Return a netlink dump. The kernel interrupts one whose contents change, so this then asks again."""
    from pyroute2.netlink.exceptions import NetlinkDumpInterrupted

    for _ in range(DUMP_TRIES - 1):
        with contextlib.suppress(NetlinkDumpInterrupted):
            return list(listing(*args, **filters))
    return list(listing(*args, **filters))


class Changes:
    """This says that something changed in these multicast groups, but not what."""

    def __init__(self, groups: int) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self.socket.bind((0, groups))

    def drain(self) -> bool:
        """Say whether anything has changed since the last call."""
        changed = False
        while True:
            try:
                self.socket.recv(1)
            except BlockingIOError:
                return changed
            except OSError:  # More came than the socket could hold.
                return True
            changed = True
