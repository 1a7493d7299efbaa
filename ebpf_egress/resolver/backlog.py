"""Tells a listener's backlog, which must drain, from a flood, which must not take the loop."""

import socket
import struct

# A queue this full belongs to a flood, if datagrams also arrive this fast.
FLOOD_FILL = 0.7
FLOOD_RATE = 20_000
RATE_SECONDS = 0.025
# A query at the back of a queue this full would outlast its client, if the sandbox is held to its share.
LONG_FILL = 0.2

_SO_MEMINFO = 55
_MEMINFO = struct.Struct("II24xI")  # These are the bytes queued, the limit, and the datagrams dropped.


class Backlog:
    """This measures the queue of one UDP socket.

    A full queue alone proves no flood: the daemon may have been away, and reading slowly would keep it full.
    So the datagrams that are read or dropped are counted too, and a flood ends when the sandbox slows down.
    """

    __slots__ = ("_dropped", "_fill", "_rate", "_read", "_since", "sock")

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._fill = self._rate = self._since = 0.0
        self._read = self._dropped = 0

    @property
    def is_long(self) -> bool:
        return self._fill > LONG_FILL

    @property
    def is_flood(self) -> bool:
        return self._fill > FLOOD_FILL and self._rate > FLOOD_RATE

    def measure(self, read: int, now: float) -> None:
        """Look at the queue after reading this many datagrams from it."""
        queued, room, dropped = _MEMINFO.unpack(
            self.sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)
        )
        self._fill = queued / room
        self._read += read
        if now - self._since >= RATE_SECONDS:
            self._rate = (self._read + (dropped - self._dropped) % (1 << 32)) / (now - self._since)
            self._read, self._dropped, self._since = 0, dropped, now
