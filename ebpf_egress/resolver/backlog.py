"""Tells a listener's backlog, which must drain, from a flood, which must not take the loop."""

import socket
import struct

# A queue this full belongs to a flood, if datagrams also arrive this fast.
FLOOD_FILL = 0.7
FLOOD_RATE = 20_000
RATE_SECONDS = 0.025
# A queue that stays this full for this long while we read it gets more than we can answer. The kernel may
# count up to a quarter of the limit for datagrams that were read already, so a lower mark would mean nothing.
LONG_FILL = 0.25
OVERLOAD_SECONDS = 2.0
# After a gap this long we were not reading, and the queue has its time again.
AWAY_SECONDS = 1.0

_SO_MEMINFO = 55
_MEMINFO = struct.Struct("II24xI")  # These are the bytes queued, the limit, and the datagrams dropped.


class Backlog:
    """This measures the queue of one UDP socket.

    A full queue alone proves no flood: the daemon may have been away, and reading slowly would keep it full.
    So the datagrams that are read or dropped are counted too, and a flood ends when the sandbox slows down.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._fill = self._rate = self._since = 0.0
        self._read = self._dropped = 0
        self._long_since = self._measured_at = 0.0

    @property
    def is_overloaded(self) -> bool:
        return self._measured_at - self._long_since > OVERLOAD_SECONDS

    @property
    def is_flood(self) -> bool:
        return self._fill > FLOOD_FILL and self._rate > FLOOD_RATE

    def measure(self, read: int, now: float) -> None:
        """Look at the queue after reading this many datagrams from it."""
        queued, room, dropped = _MEMINFO.unpack(
            self.sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)
        )
        self._fill = queued / room
        if self._fill <= LONG_FILL or now - self._measured_at > AWAY_SECONDS:
            self._long_since = now
        self._measured_at = now
        self._read += read
        if now - self._since >= RATE_SECONDS:
            self._rate = (self._read + (dropped - self._dropped) % (1 << 32)) / (now - self._since)
            self._read, self._dropped, self._since = 0, dropped, now
