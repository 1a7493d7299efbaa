"""Moves a tunnel's bytes between two sockets inside the kernel, never reading them."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Callable
from functools import partial

from ebpf_egress.broker.limits import PIPE_BYTES, SPARE_PIPES
from ebpf_egress.ipc.readiness import ReadinessWatcher

_FLAGS = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK
_spare_pipes: list[tuple[int, int]] = []


class SplicePump:
    """Moves the bytes of one direction.

    It holds a pipe only while its sink is behind, so an idle tunnel costs only its two sockets.
    """

    def __init__(
        self,
        watcher: ReadinessWatcher,
        source: socket.socket,
        sink: socket.socket,
        admit: Callable[[int], bool | None] | None,
        on_end: Callable[[bool], None],
    ) -> None:
        """`admit` must accept each piece's size before it is sent, or give None to keep it until `resume`.

        `on_end` gets False for a reset.
        """
        self.done = False
        self._source = source.fileno()
        self._sink = sink
        self._admit = admit
        self._on_end = on_end
        self._pipe: tuple[int, int] | None = None
        self._waiting = 0
        self._kept = False
        self._watcher = watcher
        self._watcher.reading(self._source, self._readable)

    def stop(self) -> None:
        if not self.done:
            self.done = True
            self._watcher.reading(self._source, None)
            self._watcher.writing(self._sink.fileno(), None)
            self._release()

    def _readable(self) -> None:
        try:
            pipe = self._pipe = _spare_pipes.pop() if _spare_pipes else _new_pipe()
            self._waiting = os.splice(self._source, pipe[1], PIPE_BYTES, flags=_FLAGS)
            if not self._waiting:
                self._sink.shutdown(socket.SHUT_WR)
                self._end(True)
            else:
                self._offer(pipe)
        except BlockingIOError:
            self._release()
        except OSError:
            self._end(False)

    def resume(self) -> None:
        """Offer the piece that was kept back again."""
        if self._kept and self._pipe:
            self._kept = False
            self._watcher.reading(self._source, self._readable)
            try:
                self._offer(self._pipe)
            except OSError:
                self._end(False)

    def _offer(self, pipe: tuple[int, int]) -> None:
        admitted = self._admit(self._waiting) if self._admit else True
        if admitted is None:
            self._kept = True
            self._watcher.reading(self._source, None)
        elif not admitted:
            self._end(False)
        elif not self._send(pipe):
            self._watcher.reading(self._source, None)
            self._watcher.writing(self._sink.fileno(), partial(self._writable, pipe))

    def _writable(self, pipe: tuple[int, int]) -> None:
        try:
            if self._send(pipe):
                self._watcher.writing(self._sink.fileno(), None)
                self._watcher.reading(self._source, self._readable)
        except OSError:
            self._end(False)

    def _send(self, pipe: tuple[int, int]) -> bool:
        try:
            self._waiting -= os.splice(pipe[0], self._sink.fileno(), self._waiting, flags=_FLAGS)
        except BlockingIOError:
            return False
        if self._waiting:
            return False
        self._release()
        return True

    def _release(self) -> None:
        """Only an empty pipe is reused: what is left in one belongs to this tunnel."""
        pipe, self._pipe = self._pipe, None
        if pipe and not self._waiting and len(_spare_pipes) < SPARE_PIPES:
            _spare_pipes.append(pipe)
        elif pipe:
            os.close(pipe[0])
            os.close(pipe[1])

    def _end(self, orderly: bool) -> None:
        self.stop()
        self._on_end(orderly)


def _new_pipe() -> tuple[int, int]:
    pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with contextlib.suppress(PermissionError):  # Past the node's allowance for pipes, a small one will do.
        fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return pipe
