"""Sends typed messages as JSON lines on a Unix stream socket, some with another socket attached."""

import asyncio
import json
import re
import socket
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from ebpf_egress.ipc.readiness import ReadinessWatcher

READ_SIZE = 256 * 1024

Sent = TypeVar("Sent")
Received = TypeVar("Received")

_SURROGATE = re.compile("[\ud800-\udfff]")
_ENCODER = msgspec.json.Encoder()


def _encode_line(message: object) -> bytes:
    """Encode a message. UTF-8 cannot carry a lone surrogate, so one is spelled out with a backslash."""
    try:
        return _ENCODER.encode(message) + b"\n"
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(message), ensure_ascii=False)
        return _SURROGATE.sub(lambda found: f"\\\\u{ord(found[0]):04x}", text).encode() + b"\n"


class Channel(Generic[Sent, Received]):
    """This is one end of the stream. Sending never blocks; `backlog` counts the bytes that wait."""

    def __init__(
        self,
        sock: socket.socket,
        decode: Callable[[bytes], Received],
        on_message: Callable[[Received], None],
        on_close: Callable[[], None],
        batch_seconds: float = 0,
    ) -> None:
        """A busy channel is read only once in `batch_seconds`, so that messages gather in the socket."""
        self.backlog = 0
        self._sock = sock
        self._decode = decode
        self._on_message = on_message
        self._on_close = on_close
        self._batch_seconds = batch_seconds
        self._last_read = 0.0
        self._loop = asyncio.get_running_loop()
        self._watcher = ReadinessWatcher()
        self._unsent: deque[tuple[bytes, socket.socket | None]] = deque()
        self._held: list[tuple[bytes, socket.socket | None]] | None = None
        self._partial = b""
        self._received: deque[socket.socket] = deque()
        self._closed = False
        sock.setblocking(False)
        self._listen()

    def send(self, message: Sent, attached: socket.socket | None = None) -> None:
        """Queue a message. The channel takes over `attached`, and closes it once it has been sent."""
        if self._closed:
            if attached:
                attached.close()
            return
        line = _encode_line(message)
        self.backlog += len(line)
        if self._held is None:
            self._queue(line, attached)
        else:
            self._held.append((line, attached))

    def hold(self) -> None:
        """Keep later messages back until `release`, so that the other end can change hands between two."""
        self._held = self._held or []

    def release(self) -> None:
        held, self._held = self._held or [], None
        for line, attached in held:
            self._queue(line, attached)

    def take_socket(self) -> socket.socket | None:
        """Return the socket attached to the current message, or None if no descriptor was free for it."""
        return self._received.popleft() if self._received else None

    def close(self) -> None:
        if not self._closed:
            self.detach()
            self._on_close()

    def detach(self) -> None:
        """Close our descriptor without calling `on_close`. The stream lives on if another process has one."""
        if self._closed:
            return
        self._closed = True
        self._watcher.close()
        self._unsent.extend(self._held or ())
        for sock in (self._sock, *self._received, *(attached for _, attached in self._unsent)):
            if sock:
                sock.close()
        self._unsent.clear()

    def _queue(self, line: bytes, attached: socket.socket | None) -> None:
        self._unsent.append((line, attached))
        if len(self._unsent) == 1 and not self._drain():
            self._watcher.writing(self._sock.fileno(), self._writable)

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
            self._watcher.writing(self._sock.fileno(), None)

    def _listen(self) -> None:
        if not self._closed:
            self._watcher.reading(self._sock.fileno(), self._readable)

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
                self._on_message(self._decode(line))
            except msgspec.DecodeError as error:
                # The package was upgraded under a running daemon. Closing refuses its requests at once.
                message = "the daemon and its broker worker are of different releases; restart the daemon"
                self._loop.call_exception_handler({"message": f"{message} ({error})"})
                self.close()
                return
            except Exception as error:
                self._loop.call_exception_handler({"message": "broker message failed", "exception": error})
        if self._batch_seconds and not self._closed:
            now = self._loop.time()
            if now - self._last_read < 2 * self._batch_seconds and len(data) < READ_SIZE // 2:
                self._watcher.reading(self._sock.fileno(), None)
                self._loop.call_later(self._batch_seconds, self._listen)
            self._last_read = now
