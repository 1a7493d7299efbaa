"""Holds a few file descriptors back, so that a daemon with none left can still say so."""

import asyncio
import contextlib
import errno
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable, Iterator

RESERVED = 16
KEPT_FOR_CONTROL = 6  # Only the control socket may take the reserve below this many.
KEPT_FOR_FILES = 2  # No connection may take these, since answering one opens a file or two.
NOTIFY_SECONDS = 3.0
PAUSE_SECONDS = 0.1
ACCEPTS_AT_A_TIME = 64
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)

# The last argument says whether the connection's descriptor came from the reserve.
StreamHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter, bool], Awaitable[None]]


def _fewer_free_than(count: int) -> bool:
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(count):
                opened.callback(os.close, os.open("/", os.O_PATH))
        except OSError as error:
            return error.errno in OUT_OF_DESCRIPTORS
    return False


class DescriptorReserve:
    """Make this early. The limit is on a descriptor's number, so only low ones outlast a lowered limit."""

    def __init__(self) -> None:
        self._held: list[int] = []
        self._notifying_until = -math.inf
        self.refill()

    def __len__(self) -> int:
        return len(self._held)

    def exhausted(self) -> bool:
        """Say whether the process has too few descriptors to open a file or two, apart from the reserve."""
        self.refill()
        return len(self._held) < RESERVED or _fewer_free_than(KEPT_FOR_FILES)

    def refill(self) -> None:
        wanted = KEPT_FOR_CONTROL if time.monotonic() < self._notifying_until else RESERVED
        with contextlib.suppress(OSError):
            while len(self._held) < wanted:
                self._held.append(os.open("/", os.O_PATH))

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """If descriptors have run out, let a `with` block have the reserve. The block must not await."""
        if _fewer_free_than(KEPT_FOR_FILES):
            self._release(0)
        try:
            yield
        finally:
            self.refill()

    def lend_to_notifications(self) -> None:
        """If few are free, let go of some for long enough to start a webhook or a command."""
        if _fewer_free_than(RESERVED - KEPT_FOR_CONTROL):
            self._notifying_until = time.monotonic() + NOTIFY_SECONDS
            self._release(KEPT_FOR_CONTROL)

    def _release(self, keep: int) -> None:
        while len(self._held) > keep:
            os.close(self._held.pop())


class ReserveServer:
    """Serves a listening socket as `asyncio.start_server` does, but also when descriptors have run out.

    Connections wait in the listener's queue while the reserve is down to `keep`. `limit` is the reader's.
    """

    def __init__(
        self, listener: socket.socket, serve: StreamHandler, reserve: DescriptorReserve, keep: int, limit: int
    ) -> None:
        self._listener, self._serve, self._limit = listener, serve, limit
        self._reserve, self._keep = reserve, keep
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _resume(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept_waiting)

    def _accept_waiting(self) -> None:
        self._reserve.refill()
        for _ in range(ACCEPTS_AT_A_TIME):
            try:
                connection, from_reserve = self._accept()
            except BlockingIOError:
                return
            except OSError:
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(PAUSE_SECONDS, self._resume)
                return
            task = self._loop.create_task(self._converse(connection, from_reserve))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _accept(self) -> tuple[socket.socket, bool]:
        try:
            return self._listener.accept()[0], len(self._reserve) < RESERVED
        except OSError as error:
            if error.errno not in OUT_OF_DESCRIPTORS or len(self._reserve) <= self._keep:
                raise
        with self._reserve.lent():
            return self._listener.accept()[0], True

    async def _converse(self, connection: socket.socket, from_reserve: bool) -> None:
        reader = asyncio.StreamReader(self._limit)
        protocol = asyncio.StreamReaderProtocol(reader)
        try:
            transport, _ = await self._loop.connect_accepted_socket(lambda: protocol, connection)
        except OSError:
            connection.close()
            return
        await self._serve(reader, asyncio.StreamWriter(transport, protocol, reader, self._loop), from_reserve)
        self._reserve.refill()
