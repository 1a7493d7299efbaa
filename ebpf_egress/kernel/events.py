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
        self._failure: Exception | None = None
        self._sampler = libbpf.SAMPLER(self._sample)
        self._ring = libbpf.library().ring_buffer__new(self.fd, self._sampler, None, None)
        if not self._ring:
            libbpf.checked(-ctypes.get_errno())
        self.capacity: int = libbpf.map_info(self.fd).max_entries // ctypes.sizeof(Event)

    def drain(self, most: int = BATCH) -> None:
        """Handle up to `most` events. The handler must not call this."""
        self._left = most
        libbpf.library().ring_buffer__consume(self._ring)
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _sample(self, _context: int, data: int, size: int) -> int:
        try:
            self._handle(Event.from_buffer_copy(ctypes.string_at(data, size)))
        except Exception as error:  # ctypes would swallow it
            self._failure, self._left = error, 1
        self._left -= 1
        return 0 if self._left else -errno.EAGAIN
