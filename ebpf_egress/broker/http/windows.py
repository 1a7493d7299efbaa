"""Sizes HTTP/2 receive windows. A window must cover a round trip, yet all of it may have to be buffered."""

from ebpf_egress.broker import limits

# TCP's slow start can nearly triple its rate in one round trip, and a window must stay ahead of that.
HEADROOM = 4
# An upload is fast if this much of it passes in this time, which is more than all our buffers could take.
FAST_BYTES, FAST_SECONDS = 2 * limits.MIB, 0.2


class WindowBudget:
    """A run's streams share these bytes, beyond the BUFFER_BYTES that each open request may hold."""

    def __init__(self) -> None:
        self.left = limits.WINDOW_BYTES


class ReceiveWindow:
    """This is one stream's window. Like TCP's, it grows with what the reader takes in one round trip."""

    def __init__(self, budget: WindowBudget) -> None:
        self._budget = budget
        self._size = limits.BUFFER_BYTES
        self._owed = self._in_round = 0
        self._round_ends = 0.0

    def received(self, size: int) -> None:
        self._owed += size

    def grow(self, size: int, now: float, rtt: float) -> None:
        """Count bytes from an origin that the reader kept up with."""
        self._grow_to(HEADROOM * self._count(size, now, rtt))

    def grow_if_fast(self, size: int, now: float) -> None:
        """Count bytes from the agent. With the first window, it would stand still while we relay them."""
        if self._count(size, now, FAST_SECONDS) > FAST_BYTES:
            self._grow_to(limits.FAST_UPLOAD_WINDOW_BYTES)

    def take_increment(self) -> int:
        """Return the bytes for a WINDOW_UPDATE, or 0 while they are too few to be worth one."""
        if self._owed < limits.BUFFER_BYTES // 2:
            return 0
        increment, self._owed = self._owed, 0
        return increment

    def close(self) -> None:
        self._budget.left += self._size - limits.BUFFER_BYTES
        self._size = limits.BUFFER_BYTES

    def _count(self, size: int, now: float, round_seconds: float) -> int:
        if now > self._round_ends:
            self._round_ends, self._in_round = now + round_seconds, 0
        self._in_round += size
        return self._in_round

    def _grow_to(self, wanted: int) -> None:
        """A stream leaves the others as much as it has taken."""
        taken = self._size - limits.BUFFER_BYTES
        more = min(wanted - self._size, (self._budget.left - taken) // 2)
        if more > 0:
            self._budget.left -= more
            self._size += more
            self._owed += more
