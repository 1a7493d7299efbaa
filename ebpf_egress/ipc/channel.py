"""Messages between the daemon and a worker: JSON lines on a Unix stream, some with a socket attached."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

import orjson

from ebpf_egress.ipc.readiness import Watch

READ_SIZE = 256 * 1024


class Channel:
    """A message is a list whose first item names it. Sending never blocks; `backlog` says what waits."""

    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[list[Any]], None],
        on_close: Callable[[], None],
        rest: float = 0,
    ) -> None:
        """With `rest`, a busy channel is read only that often: the socket then gathers a batch for free."""
        self.backlog = 0
        self._sock = sock
        self._on_message = on_message
        self._on_close = on_close
        self._rest = rest
        self._last_read = 0.0
        self._loop = asyncio.get_running_loop()
        self._watch = Watch()
        self._unsent: deque[tuple[bytes, socket.socket | None]] = deque()
        self._partial = b""
        self._received: deque[socket.socket] = deque()
        self._closed = False
        sock.setblocking(False)
        self._listen()

    def send(self, message: list[Any], attached: socket.socket | None = None) -> None:
        """Takes over `attached`, and closes it once the other side holds it."""
        if self._closed:
            if attached:
                attached.close()
            return
        line = orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
        self.backlog += len(line)
        self._unsent.append((line, attached))
        if len(self._unsent) == 1 and not self._drain():
            self._watch.writing(self._sock.fileno(), self._writable)

    def take_socket(self) -> socket.socket | None:
        """The socket attached to the message being handled; None if this process had no descriptor for it."""
        return self._received.popleft() if self._received else None

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._watch.close()
        for sock in (self._sock, *self._received, *(attached for _, attached in self._unsent)):
            if sock:
                sock.close()
        self._unsent.clear()
        self._on_close()

    def _drain(self) -> bool:
        while self._unsent:
            line, attached = self._unsent[0]
            try:
                if attached:
                    sent = socket.send_fds(self._sock, [line], [attached.fileno()])
                    attached.close()
                else:
                    sent = self._sock.send(line)
            except BlockingIOError:
                return False
            except OSError:
                # The reader sees the end too, after whatever the other side had sent.
                self._sock.shutdown(socket.SHUT_RDWR)
                return True
            self.backlog -= sent
            if sent < len(line):
                self._unsent[0] = (line[sent:], None)
                return False
            self._unsent.popleft()
        return True

    def _writable(self) -> None:
        if self._drain():
            self._watch.writing(self._sock.fileno(), None)

    def _listen(self) -> None:
        if not self._closed:
            self._watch.reading(self._sock.fileno(), self._readable)

    def _readable(self) -> None:
        # The kernel ends a read at each attached socket, so one read never brings two.
        try:
            data, descriptors, _, _ = socket.recv_fds(self._sock, READ_SIZE, 1)
        except BlockingIOError:
            return
        except OSError:
            data, descriptors = b"", []
        if not data:
            self.close()
            return
        self._received.extend(socket.socket(fileno=descriptor) for descriptor in descriptors)
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            try:
                self._on_message(orjson.loads(line))
            except Exception as error:
                self._loop.call_exception_handler({"message": "broker message failed", "exception": error})
        if self._rest and not self._closed:
            now = self._loop.time()
            if now - self._last_read < 2 * self._rest and len(data) < READ_SIZE // 2:
                self._watch.reading(self._sock.fileno(), None)
                self._loop.call_later(self._rest, self._listen)
            self._last_read = now
