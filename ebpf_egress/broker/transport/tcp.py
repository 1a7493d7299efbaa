"""One TCP connection, plain or TLS, with back-pressure both ways.

TLS runs here over memory buffers rather than in the event loop's transport: the ClientHello has been
read already, a half-closed connection must still get its answer, and the work counts towards a run's turn.
"""

import asyncio
import contextlib
import socket
import ssl
import struct
from collections import deque
from typing import Protocol, cast

from ebpf_egress.broker.limits import BUFFER_BYTES, HALF_CLOSED_SECONDS
from ebpf_egress.broker.transport.scheduler import FairScheduler

RECORD_BYTES = 16384


class Peer(Protocol):
    """What speaks on a wire."""

    def received(self, data: bytes) -> None: ...

    def ended(self) -> None:
        """The other side will send no more, but may still read."""

    def lost(self) -> None:
        """The connection is gone. This is the last call, and always comes."""

    def congested(self, congested: bool) -> None:
        """Stop writing, or go on."""


class Transport(asyncio.Protocol):
    def __init__(self, turns: FairScheduler, peer: Peer, first: bytes = b"") -> None:
        """`first` is what has been read from the socket already."""
        self.peer = peer
        self.bite = BUFFER_BYTES
        """The most that is delivered at once."""
        self.error: ssl.SSLError | None = None
        self.tls: ssl.SSLObject | None = None
        self.is_congested = False
        self._turns = turns
        self._transport: asyncio.Transport
        self._arrived: deque[bytes] = deque([first] if first else [])
        self._arrived_bytes = len(first)
        self._unsent: list[bytes] = []
        self._last_chance: asyncio.TimerHandle | None = None
        self._handshaking = self._queued = self._held = self._paused = False
        self._at_end = self._told_end = self._gone = self._told_gone = self._closing = False

    def secure(self, context: ssl.SSLContext, origin: str | None) -> None:
        """Speak TLS: to `origin`, or else as the server. The peer receives b"" once the handshake is done."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, origin is None, origin)
        self._handshaking = True

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._turns.at_end(self._flush)
        self._unsent.append(data)

    def hold(self, held: bool) -> None:
        """Stop or resume delivering. The socket is read a little further, so that its end is noticed."""
        self._held = held
        if not held and self._arrived:
            self._queue()

    @property
    def backlog(self) -> int:
        return self._transport.get_write_buffer_size() if self.is_congested else 0

    def finish(self) -> None:
        """Say that we have no more to send, after what is written."""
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
            self._transport.write_eof()

    def close(self) -> None:
        self.finish()
        self._discard()
        if not self._socket or self._last_chance:
            return
        if self._transport.get_write_buffer_size():
            # A closing transport cannot be aborted, and would wait for ever on a side that does not read.
            self._last_chance = asyncio.get_running_loop().call_later(HALF_CLOSED_SECONDS, self.abort)
            self._transport.set_write_buffer_limits(0)
        else:
            self._transport.close()

    def abort(self) -> None:
        self._unsent.clear()
        self._discard()
        self._closing = True
        if sock := self._socket:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.tls and not self.tls.server_side:
            self._decrypt(self.tls, b"")
        elif self._arrived:
            self._queue()

    def data_received(self, data: bytes) -> None:
        if self._last_chance:
            return
        self._arrived.append(data)
        self._arrived_bytes += len(data)
        if self._arrived_bytes > BUFFER_BYTES and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        if not self._queued and not self._held:
            self._queued = True
            self._turns.add(self._deliver)

    def eof_received(self) -> bool:
        self._at_end = True
        self._queue()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        # What came before a reset is still delivered: an origin may answer and then refuse the rest.
        if self._last_chance:
            self._last_chance.cancel()
        self._gone = True
        self._held = False
        self._queue()

    def pause_writing(self) -> None:
        self.is_congested = True
        self.peer.congested(True)

    def resume_writing(self) -> None:
        self.is_congested = False
        if self._last_chance:
            self._transport.close()
        else:
            self.peer.congested(False)

    @property
    def _socket(self) -> socket.socket | None:
        """None once it is closed. After an error, uvloop's `is_closing` stays false."""
        return None if self._transport.is_closing() else self._transport.get_extra_info("socket")

    def _queue(self) -> None:
        if not self._queued:
            self._queued = True
            self._turns.add(self._deliver)

    def _discard(self) -> None:
        self._arrived.clear()
        self._arrived_bytes = 0
        self._told_end = True

    def _deliver(self) -> None:
        self._queued = False
        try:
            if self._arrived:
                if self._held and not self._gone:
                    return
                self._deliver_data()
                if self._arrived or self._at_end or self._gone:
                    self._queue()
            elif self._at_end and not self._told_end:
                self._told_end = True
                self.peer.ended()
                if self._gone:
                    self._queue()
            elif self._gone and not self._told_gone:
                self._told_gone = True
                self.peer.lost()
        except Exception:
            self.abort()
            self._queue()
            raise

    def _deliver_data(self) -> None:
        data = self._arrived.popleft()
        if len(data) > self.bite:
            self._arrived.appendleft(data[self.bite :])
            data = data[: self.bite]
        self._arrived_bytes -= len(data)
        if self._paused and self._arrived_bytes <= BUFFER_BYTES and self._socket:
            self._paused = False
            self._transport.resume_reading()
        if self.tls:
            data = self._decrypt(self.tls, data)
        if data:
            self.peer.received(data)

    def _decrypt(self, tls: ssl.SSLObject, data: bytes) -> bytes:
        incoming = self._incoming
        incoming.write(data)
        pieces = []
        try:
            if self._handshaking:
                tls.do_handshake()
                self._handshaking = False
                self.peer.received(b"")
                if self._held and incoming.pending:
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
                self._transport.write(data)
            except RuntimeError:  # It has failed, and `connection_lost` is on its way.
                self._closing = True

    def _flush(self) -> None:
        data = b"".join(self._unsent)
        self._unsent.clear()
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
