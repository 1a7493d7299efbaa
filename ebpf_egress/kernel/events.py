"""The ring buffer of kernel events."""

import ctypes
import errno
from collections.abc import Callable

from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.structs import Event

BATCH = 256


class EventRing:
    """An event leaves the ring only once it has been handled, so a crash can repeat one but not lose it."""

    def __init__(self, folder: str, handle: Callable[[Event], None]) -> None:
        self.fd = libbpf.open_pin(f"{folder}/events")
        self._handle = handle
        self._left = 0
        self._sampler = libbpf.SAMPLER(self._sample)
        self._ring = libbpf.library().ring_buffer__new(self.fd, self._sampler, None, None)
        if not self._ring:
            libbpf.checked(-ctypes.get_errno())
        self.capacity: int = libbpf.map_info(self.fd).max_entries // ctypes.sizeof(Event)

    def drain(self, most: int = BATCH) -> None:
        """Handle up to `most` events. The handler must neither call this nor raise."""
        self._left = most
        libbpf.library().ring_buffer__consume(self._ring)

    def _sample(self, _context: int, data: int, size: int) -> int:
        self._handle(Event.from_buffer_copy(ctypes.string_at(data, size)))
        self._left -= 1
        return 0 if self._left else -errno.EAGAIN


class Unlogged:
    """How many events the daemon holds only in memory. The count outlasts a full disk and a kill."""

    def __init__(self, folder: str) -> None:
        self._map = libbpf.pinned_map(folder, "unlogged", ctypes.c_uint32, ctypes.c_uint64)

    def get(self) -> int:
        return (self._map.get(ctypes.c_uint32(0)) or ctypes.c_uint64(0)).value

    def set(self, count: int) -> None:
        self._map.put(ctypes.c_uint32(0), ctypes.c_uint64(count))
