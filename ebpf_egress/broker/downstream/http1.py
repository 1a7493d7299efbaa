"""Serves an HTTP/1.1 connection from the agent, one request at a time. Each is judged by itself."""

import math

from ebpf_egress.broker import limits
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.downstream.routing import listener_for
from ebpf_egress.broker.http import http1
from ebpf_egress.broker.http.interfaces import RequestListener
from ebpf_egress.broker.http.messages import Headers, Refused, RequestHead, ResponseHead, refusal
from ebpf_egress.broker.transport.tcp import Transport

CLOSE = b"Connection: close\r\n"


class DownstreamHttp1:
    def __init__(self, connection: DownstreamConnection, transport: Transport) -> None:
        self._connection = connection
        self._transport = transport
        self._reader = http1.RequestReader(connection.scheme, connection.destination.port)
        self._request: RequestHead
        self._listener: RequestListener | None = None
        self._responding = self._responded = self._chunked = self._last = False
        self._idle = self._paused = self._upgraded = self._at_end = False
        transport.handler = self

    def received(self, data: bytes) -> None:
        if self._connection.closing:
            return
        if self._upgraded and self._listener:
            self._listener.request_body(data)
            return
        reader = self._reader
        reader.buffer += data
        if self._listener is None:
            self._read_head()
        elif not reader.complete:
            self._read_body(self._listener)
        elif len(reader.buffer) > limits.HEAD_BYTES:
            self.set_paused(True)

    def ended(self) -> None:
        self._at_end = True
        if self._connection.closing:
            self._transport.close()
        elif self._listener is None:
            self._read_head()
        elif not self._reader.complete:
            self._transport.abort()
        else:
            # The client may have gone, or be waiting for its response. Only a write, or time, will tell.
            self._await_write()
            if self._upgraded:
                self._listener.request_end([])
            if self._upgraded or (self._responding and not self._reader.buffer):
                self._connection.drained()
            self._connection.ended()

    def lost(self) -> None:
        self._connection.closing = True
        listener, self._listener = self._listener, None
        if listener:
            listener.downstream_closed()
        self._connection.closed()

    def congested(self, congested: bool) -> None:
        if self._listener:
            self._listener.downstream_congested(congested)
        elif not congested:
            self._connection.run.scheduler.add(self._read_head)

    def send_response(self, response: ResponseHead) -> None:
        reader = self._reader
        if response.status == 101:
            self._upgrade(response)
            return
        if response.status < 200:
            if not reader.is_http10:
                self._transport.write(http1.response_head(response))
            return
        self._responding = True
        if self._at_end and not reader.buffer:
            self._connection.drained()
        # A client that was told to wait for "100 Continue" may or may not send its body now.
        self._last |= not reader.keep_alive or (not reader.complete and b"expect" in self._request.fields)
        self._last |= self._connection.run.context.draining
        self._chunked = False
        framing = b""
        if not response.bodyless and b"content-length" not in response.fields:
            if reader.is_http10:
                self._last = True
            else:
                self._chunked, framing = True, b"Transfer-Encoding: chunked\r\n"
        if self._last:
            framing += CLOSE
        elif reader.is_http10:
            framing += b"Connection: keep-alive\r\n"
        self._transport.write(http1.response_head(response, framing))

    def send_body(self, piece: bytes) -> None:
        self._transport.write(http1.chunk(piece) if self._chunked else piece)
        if self._at_end:
            self._connection.set_timeout(limits.HALF_CLOSED_SECONDS)

    def send_end(self, trailers: Headers) -> None:
        if self._chunked:
            self._transport.write(http1.last_chunk(trailers))
        self._responded = True
        if self._last:
            self._close()
        elif self._reader.complete:
            self._next()

    def send_local_reply(self, response: ResponseHead, body: bytes) -> None:
        if self._connection.closing:
            return
        self._last |= not self._reader.complete
        self.send_response(response)
        if self._request.method != "HEAD":
            self._transport.write(body)
        self.send_end([])

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._transport.set_paused(paused)
        if self._at_end and self._listener:
            self._await_write()

    def abort(self, code: int | None = None) -> None:
        self._listener = None
        self._connection.closing = True
        self._transport.abort()

    def _await_write(self) -> None:
        """Time out a half-closed client, but not while its request is still going over a slow link."""
        self._connection.set_timeout(
            limits.IDLE_CLIENT_SECONDS if self._paused else limits.HALF_CLOSED_SECONDS
        )

    def _read_head(self) -> None:
        connection, reader = self._connection, self._reader
        if self._listener or connection.closing:
            return
        if self._transport.is_congested:
            # The client is not reading its responses, so no further request is read from it.
            self.set_paused(True)
            return
        try:
            request = reader.read_head()
        except Refused as refused:
            connection.record_denial("http", refused.reason, cause=refused.cause)
            response, body = refusal(refused.reason, connection.run.view.id)
            self._transport.write(http1.response_head(response, CLOSE) + body)
            self._close()
            return
        if request is None:
            self.set_paused(False)
            if self._at_end:
                self._close()
            elif self._idle and reader.buffer:
                self._idle = False
                connection.set_timeout(limits.HEAD_SECONDS)
            return
        if reader.is_http10 and not request.authority:
            request.authority = connection.authority
        self._request = request
        self._responding = self._responded = False
        connection.deadline = connection.run.tick + limits.HALF_CLOSED_SECONDS if self._at_end else math.inf
        listener = self._listener = listener_for(connection, self, request)
        if reader.complete:
            listener.start()
        else:
            self.set_paused(False)
            listener.start()
            if self._listener is listener:
                self._read_body(listener)

    def _read_body(self, listener: RequestListener) -> None:
        reader = self._reader
        try:
            piece = reader.read_body()
        except Refused:
            self._last = True
            listener.request_broken()
            if not self._connection.closing:
                self._close()
            return
        if piece:
            listener.request_body(piece)
        if self._listener is not listener:
            return
        if reader.complete:
            listener.request_end(reader.trailers)
            if self._responded and self._listener is listener:
                self._next()
        elif self._at_end:
            self._transport.abort()

    def _next(self) -> None:
        self._listener = None
        self._idle = True
        self._connection.set_timeout(limits.IDLE_CLIENT_SECONDS)
        if self._reader.buffer or self._at_end or self._paused:
            self._connection.run.scheduler.add(self._read_head)

    def _upgrade(self, response: ResponseHead) -> None:
        """Switch to WebSocket, and pass on the bytes that came before the origin agreed.

        Those were kept back because the origin might have read them as another request.
        """
        self._transport.write(http1.response_head(response, b"Connection: Upgrade\r\nUpgrade: websocket\r\n"))
        self._upgraded = self._last = True
        self._chunked = False
        self.set_paused(False)
        early, self._reader.buffer = self._reader.buffer, b""
        if early:
            self.received(early)
        if self._at_end:
            self.ended()

    def _close(self) -> None:
        """Half-close and go on reading. Closing on unread bytes sends RST, which could lose the response."""
        self._connection.closing = True
        listener, self._listener = self._listener, None
        if listener and (self._upgraded or not self._reader.complete):
            listener.downstream_closed()
        self._connection.drained()
        self.set_paused(False)
        if self._at_end:
            self._transport.close()
        else:
            self._transport.half_close()
        self._connection.set_timeout(
            limits.IDLE_CLIENT_SECONDS if self._reader.complete else limits.HALF_CLOSED_SECONDS
        )
