"""Calls back when a socket can be read or written.

The loop's own `add_reader` will not do: once a socket has an error pending, uvloop calls back one last time
and stops watching. If that call reads data that came before the reset, the end is never seen.
"""

import asyncio
import select
from collections.abc import Callable

_TROUBLE = select.EPOLLERR | select.EPOLLHUP
_EVENTS_AT_A_TIME = 32


class ReadinessWatcher:
    """Watches sockets with an epoll instance of its own, which the event loop watches in turn."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._writers: dict[int, Callable[[], None]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._epoll.fileno(), self._dispatch)

    def reading(self, descriptor: int, callback: Callable[[], None] | None) -> None:
        """Call back while the socket is readable. A call may find nothing to read.

        A callback of None stops the watching, which must be done before the socket is closed.
        """
        self._set(self._readers, descriptor, callback)

    def writing(self, descriptor: int, callback: Callable[[], None] | None) -> None:
        self._set(self._writers, descriptor, callback)

    def close(self) -> None:
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()
        self._readers.clear()
        self._writers.clear()

    def _set(
        self, table: dict[int, Callable[[], None]], descriptor: int, callback: Callable[[], None] | None
    ) -> None:
        before = self._mask(descriptor)
        if callback:
            table[descriptor] = callback
        else:
            table.pop(descriptor, None)
        after = self._mask(descriptor)
        if before and after:
            self._epoll.modify(descriptor, after)
        elif after:
            self._epoll.register(descriptor, after)
        elif before:
            self._epoll.unregister(descriptor)

    def _mask(self, descriptor: int) -> int:
        return select.EPOLLIN * (descriptor in self._readers) | select.EPOLLOUT * (
            descriptor in self._writers
        )

    def _dispatch(self) -> None:
        for descriptor, events in self._epoll.poll(0, _EVENTS_AT_A_TIME):
            if events & (select.EPOLLIN | _TROUBLE) and (reader := self._readers.get(descriptor)):
                reader()
            if events & (select.EPOLLOUT | _TROUBLE) and (writer := self._writers.get(descriptor)):
                writer()
