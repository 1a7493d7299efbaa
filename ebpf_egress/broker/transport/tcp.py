"""Carries one TCP connection, plain or TLS, with back-pressure both ways.

TLS runs here over memory buffers rather than in the event loop's transport, for three reasons. The
ClientHello has been read already, a half-closed connection must still get its response, and the work must
count towards the run's time slice.
"""

import asyncio
import contextlib
import os
import socket
import ssl
from collections import deque
from typing import Protocol, cast

from ebpf_egress.broker.limits import (
    BUFFER_BYTES,
    GUEST_RECEIVE_BYTES,
    HALF_CLOSED_SECONDS,
    HEAD_BYTES,
    KEEP_ALIVE_SECONDS,
    RECEIVE_BYTES,
    UNSENT_BYTES,
)
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.ipc.sockets import finish_on_close, reset_on_close

RECORD_BYTES = 16384
TCP_NOTSENT_LOWAT = 25  # Some builds of Python lack this name.


def set_tcp_options(sock: socket.socket) -> None:
    """Turn Nagle's algorithm off and keep-alive on, and make a reset the socket's default end.

    A stream may be silent for hours, so only TCP can tell that the other side has vanished. If the worker
    dies, the kernel closes its sockets, and a FIN would let either side take half a message for the whole.
    """
    reset_on_close(sock)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEP_ALIVE_SECONDS)


def limit_sending(sock: socket.socket) -> None:
    """Let an upstream socket hold little beyond what is in flight, so that back-pressure reaches the agent.

    Otherwise it takes megabytes at once, and the agent's wait for a response begins long before they leave.
    """
    sock.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES)


def limit_receiving(sock: socket.socket) -> None:
    """Keep a downstream socket's buffer from growing, for the same reason. The agent is near.

    Over loopback the connect hook limits the agent's own buffer. A guest's is kept small only by our window.
    """
    is_guest = sock.getsockname()[0] not in ("127.0.0.1", "::1")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, GUEST_RECEIVE_BYTES if is_guest else RECEIVE_BYTES)


class TransportHandler(Protocol):
    """A `Transport` reports to this object, which implements the application protocol."""

    def received(self, data: bytes) -> None: ...

    def ended(self) -> None:
        """The other side will send no more, but may still read."""

    def lost(self) -> None:
        """The connection is gone. This is the last call, and always comes."""

    def congested(self, congested: bool) -> None:
        """The write buffer has filled, so writing should stop, or it has drained again."""


class Transport(asyncio.Protocol):
    def __init__(self, scheduler: FairScheduler, handler: TransportHandler, first: bytes = b"") -> None:
        """`first` is what has been read from the socket already."""
        self.handler = handler
        self.error: ssl.SSLError | None = None
        self.errno: int | None = None
        """The socket failed with this error."""
        self.unfinished_handshake = b""
        """An origin has sent these bytes of a TLS handshake that is not done. They may show why it fails."""
        self.tls: ssl.SSLObject | None = None
        self.is_congested = False
        self._scheduler = scheduler
        self._tcp: asyncio.Transport
        self._arrived: deque[bytes] = deque([first] if first else [])
        self._arrived_bytes = len(first)
        self._unread = b""
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._wanted_more = False
        self._close_timer: asyncio.TimerHandle | None = None
        self._handshaking = self._queued = self._paused = self._reading_stopped = False
        self._at_end = self._reported_end = self._gone = self._reported_gone = self._closing = False

    def start_tls(self, context: ssl.SSLContext, origin: str | None) -> None:
        """Speak TLS as a client of `origin`, or as the server if that is None.

        The handler receives b"" once the handshake is done.
        """
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, origin is None, origin)
        self._handshaking = True

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._scheduler.at_end(self._flush)
        self._unsent.append(data)
        self._unsent_bytes += len(data)

    def takes_more(self) -> bool:
        """Say whether to write more now. After a no, the handler is told when the congestion is over."""
        if self._unsent_bytes >= BUFFER_BYTES:
            self._wanted_more = True
            return False
        return not self.is_congested

    def set_paused(self, paused: bool) -> None:
        """Stop or resume delivering. The socket is read a little further, so that its end is noticed."""
        self._paused = paused
        if not paused and (self._arrived or self._unread):
            self._queue()

    def unread(self, data: bytes) -> None:
        """Take back the end of what the handler is being given. It gets that first in its next turn."""
        self._unread = data

    @property
    def backlog(self) -> int:
        return self._tcp.get_write_buffer_size() if self.is_congested else 0

    def half_close(self) -> None:
        """Send what has been written, then TLS's close_notify and a FIN."""
        self._flush()
        if self._closing or not self._socket:
            return
        if self.tls and not self._handshaking:
            # Shutting down would otherwise trip over data that is waiting to be read.
            unread = self._incoming.read()
            with contextlib.suppress(ssl.SSLError):
                self.tls.unwrap()
            self._incoming.write(unread)
            self._send(self._outgoing.read())
        self._closing = True
        if self._socket:
            self._tcp.write_eof()

    def close(self) -> None:
        self.half_close()
        self._discard()
        if not self._socket or self._close_timer:
            return
        if self._tcp.get_write_buffer_size():
            # A closing transport cannot be aborted, and would wait for ever on a side that does not read.
            self._close_timer = asyncio.get_running_loop().call_later(HALF_CLOSED_SECONDS, self.abort)
            self._tcp.set_write_buffer_limits(0)
        else:
            self._finish()

    def abort(self) -> None:
        self._unsent.clear()
        self._discard()
        self._closing = True
        if sock := self._socket:
            reset_on_close(sock)
            self._tcp.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._tcp = cast(asyncio.Transport, transport)
        if self.tls and not self.tls.server_side:
            self._decrypt(self.tls, b"")
        elif self._arrived:
            self._queue()

    def data_received(self, data: bytes) -> None:
        if self._close_timer:
            return
        self._arrived.append(data)
        self._arrived_bytes += len(data)
        if self._arrived_bytes > self._read_ahead and not self._reading_stopped:
            self._reading_stopped = True
            self._tcp.pause_reading()
        if not self._queued and not self._paused:
            self._queued = True
            self._scheduler.add(self._deliver)

    def eof_received(self) -> bool:
        self._at_end = True
        self._queue()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        # What came before a reset is still delivered: an origin may answer and then refuse the rest.
        if self._close_timer:
            self._close_timer.cancel()
        self.errno = exc.errno if isinstance(exc, OSError) else None
        if exc and not self._reported_end and (sock := self._tcp.get_extra_info("socket")):
            with contextlib.suppress(OSError):  # A write may have met the reset before this could be read.
                if last := os.read(sock.fileno(), BUFFER_BYTES):
                    self._arrived.append(last)
                    self._arrived_bytes += len(last)
        self._gone = True
        self._paused = False
        self._queue()

    def pause_writing(self) -> None:
        self.is_congested = True
        self.handler.congested(True)

    def resume_writing(self) -> None:
        self.is_congested = False
        if self._close_timer:
            self._finish()
        else:
            self.handler.congested(False)

    @property
    def _socket(self) -> socket.socket | None:
        """This is None once the socket is closed. After an error, uvloop's `is_closing` stays false."""
        return None if self._tcp.is_closing() else self._tcp.get_extra_info("socket")

    @property
    def _read_ahead(self) -> int:
        return RECORD_BYTES if self._paused else BUFFER_BYTES

    def _finish(self) -> None:
        if sock := self._socket:
            finish_on_close(sock)
            self._tcp.close()

    def _offer_room(self) -> None:
        if not self.is_congested and not self._closing:
            self.handler.congested(False)

    def _queue(self) -> None:
        if not self._queued:
            self._queued = True
            self._scheduler.add(self._deliver)

    def _discard(self) -> None:
        self._arrived.clear()
        self._arrived_bytes, self._unread = 0, b""
        self._reported_end = True

    def _deliver(self) -> None:
        self._queued = False
        try:
            if self._arrived or self._unread:
                if self._paused and not self._gone:
                    return
                self._deliver_data()
                if self._arrived or self._unread or self._at_end or self._gone:
                    self._queue()
            elif self._at_end and not self._reported_end:
                self._reported_end = True
                self.handler.ended()
                if self._gone:
                    self._queue()
            elif self._gone and not self._reported_gone:
                self._reported_gone = True
                self.handler.lost()
        except Exception:
            self.abort()
            self._queue()
            raise

    def _deliver_data(self) -> None:
        if data := self._unread:
            self._unread = b""
            self.handler.received(data)
            return
        data = self._arrived.popleft()
        if len(data) > BUFFER_BYTES:
            self._arrived.appendleft(data[BUFFER_BYTES:])
            data = data[:BUFFER_BYTES]
        self._arrived_bytes -= len(data)
        if self._reading_stopped and self._arrived_bytes <= self._read_ahead and self._socket:
            self._reading_stopped = False
            self._tcp.resume_reading()
        if self.tls:
            data = self._decrypt(self.tls, data)
        if data:
            self.handler.received(data)

    def _decrypt(self, tls: ssl.SSLObject, data: bytes) -> bytes:
        incoming = self._incoming
        incoming.write(data)
        pieces = []
        try:
            if self._handshaking:
                if not tls.server_side and len(self.unfinished_handshake) < HEAD_BYTES:
                    self.unfinished_handshake += data
                tls.do_handshake()
                self._handshaking, self.unfinished_handshake = False, b""
                self.handler.received(b"")
                if self._paused and incoming.pending:
                    self._arrived_bytes += incoming.pending
                    self._arrived.appendleft(incoming.read())
            while incoming.pending:
                piece = tls.read(RECORD_BYTES)
                if not piece:
                    raise ssl.SSLZeroReturnError
                pieces.append(piece)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._at_end = True
            incoming.read()
        except ssl.SSLError as error:
            self.error = error
            self._send(self._outgoing.read())
            self._closing = True
            self.close()
        if self._outgoing.pending:
            self._send(self._outgoing.read())
        return b"".join(pieces)

    def _send(self, data: bytes) -> None:
        if not self._closing:
            try:
                self._tcp.write(data)
            except RuntimeError:  # It has failed, and `connection_lost` is on its way.
                self._closing = True

    def _flush(self) -> None:
        data = b"".join(self._unsent)
        self._unsent.clear()
        self._unsent_bytes = 0
        if self._wanted_more:
            self._wanted_more = False
            self._scheduler.add(self._offer_room)
        if not data or self._closing:
            return
        if self.tls:
            try:
                self.tls.write(data)
            except ssl.SSLError:
                self.abort()
                return
            data = self._outgoing.read()
        self._send(data)
