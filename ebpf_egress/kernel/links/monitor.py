"""Netlink says which links have changed, so watching a thousand of them costs nothing while they do not."""

import socket
import struct

# These are route netlink's multicast groups.
LINKS, TC, IPV4_ADDRESSES, IPV6_ADDRESSES = 0x1, 0x8, 0x10, 0x100
_INDEX = struct.Struct("=20xi")  # The messages of all four groups have the device's index in the same place.


class LinkMonitor:
    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self._socket.bind((0, LINKS | TC | IPV4_ADDRESSES | IPV6_ADDRESSES))

    def drain(self) -> set[int] | None:
        """Return the indexes of the devices that changed since the last call, or None if any may have."""
        changed: set[int] = set()
        overflowed = False
        while True:
            try:
                changed.update(_INDEX.unpack(self._socket.recv(_INDEX.size)))
            except BlockingIOError:
                return None if overflowed else changed
            except OSError:  # More came than the socket could hold.
                overflowed = True
