"""Which links have changed, so that watching a thousand of them costs nothing while they do not."""

import socket
import struct

LINKS, TC, IPV4_ADDRESSES, IPV6_ADDRESSES = 0x1, 0x8, 0x10, 0x100  # route netlink's multicast groups
_INDEX = struct.Struct("=20xi")  # the notices of all four groups have it in the same place


class Notices:
    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self._socket.bind((0, LINKS | TC | IPV4_ADDRESSES | IPV6_ADDRESSES))

    def drain(self) -> set[int] | None:
        """The indexes of the devices that have changed since this was last asked. None if any may have."""
        changed: set[int] = set()
        overflowed = False
        while True:
            try:
                changed.update(_INDEX.unpack(self._socket.recv(_INDEX.size)))
            except BlockingIOError:
                return None if overflowed else changed
            except OSError:  # more came than the socket could hold
                overflowed = True
