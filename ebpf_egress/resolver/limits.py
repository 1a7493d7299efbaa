"""A cache and a token bucket bound the resolver's memory and time. The caller supplies the clock."""

from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Its entries expire, and have a total size. When it is full, the oldest go."""

    __slots__ = ("_capacity", "_size", "entries")

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        # (value, expires, size). The resolver's hot loop reads it directly.
        self.entries: OrderedDict[K, tuple[V, float, int]] = OrderedDict()

    def get(self, key: K, now: float) -> tuple[V, float] | None:
        """Give the value and the seconds that it has left."""
        entry = self.entries.get(key)
        return (entry[0], entry[1] - now) if entry and now < entry[1] else None

    def put(self, key: K, value: V, size: int, now: float, ttl: float) -> None:
        if old := self.entries.pop(key, None):
            self._size -= old[2]
        if ttl > 0:
            self.entries[key] = (value, now + ttl, size)
            self._size += size
        while self.entries and (self._size > self._capacity or next(iter(self.entries.values()))[1] <= now):
            self._size -= self.entries.popitem(last=False)[1][2]

    def clear(self) -> None:
        self.entries.clear()
        self._size = 0


class TokenBucket:
    """It fills at `share` tokens a second, up to `burst`. A token is a second of the loop's time."""

    __slots__ = ("_burst", "_paid_until", "_share")

    def __init__(self, share: float, burst: float) -> None:
        self._share = share
        self._burst = burst
        self._paid_until = 0.0

    def spend(self, seconds: float, now: float) -> None:
        self._paid_until = max(self._paid_until, now) + seconds / self._share

    def delay(self, now: float) -> float:
        """Say how long to wait before spending more."""
        return max(0.0, self._paid_until - now - self._burst / self._share)
