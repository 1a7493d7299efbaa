"""The agent's side of an HTTP/1.1 connection: one request at a time, each judged by itself."""

import math

from ebpf_egress.broker import limits
from ebpf_egress.broker.downstream.connection import Caller
from ebpf_egress.broker.downstream.routing import listener_for
from ebpf_egress.broker.http import http1
from ebpf_egress.broker.http.interfaces import RequestListener
from ebpf_egress.broker.http.messages import Headers, Refused, Request, Response, refusal
from ebpf_egress.broker.transport.tcp import Transport

CLOSE = b"Connection: close\r\n"


class AgentHttp1:
    def __init__(self, caller: Caller, wire: Transport) -> None:
        self._caller = caller
        self._wire = wire
        self._reader = http1.RequestReader(caller.scheme, caller.flow.port)
        self._request: Request
        self._listener: RequestListener | None = None
        self._responding = self._responded = self._chunked = self._last = False
        self._idle = self._held = self._upgraded = self._at_end = False
        wire.peer = self

    def received(self, data: bytes) -> None:
        if self._caller.closing:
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
            self.hold(True)

    def ended(self) -> None:
        self._at_end = True
        if self._caller.closing:
            self._wire.close()
        elif self._listener is None:
            self._read_head()
        elif not self._reader.complete:
            self._wire.abort()
        else:
            # It may have gone, or be waiting for its answer. Only a write, or time, will tell.
            self._caller.allow(limits.HALF_CLOSED_SECONDS)
            if self._upgraded:
                self._listener.request_end([])
            if self._upgraded or (self._responding and not self._reader.buffer):
                self._caller.drained()

    def lost(self) -> None:
        self._caller.closing = True
        listener, self._listener = self._listener, None
        if listener:
            listener.agent_gone()
        self._caller.closed()

    def congested(self, congested: bool) -> None:
        if self._listener:
            self._listener.agent_congested(congested)
        elif not congested:
            self._caller.run.turns.add(self._read_head)

    def send_response(self, response: Response) -> None:
        reader = self._reader
        if response.status == 101:
            self._upgrade(response)
            return
        if response.status < 200:
            if not reader.old:
                self._wire.write(http1.response_head(response))
            return
        self._responding = True
        if self._at_end and not reader.buffer:
            self._caller.drained()
        # A client that was told to wait for "100 Continue" may or may not send its body now.
        self._last |= not reader.keep_alive or (not reader.complete and b"expect" in self._request.fields)
        self._chunked = False
        framing = b""
        if not response.bodyless and b"content-length" not in response.fields:
            if reader.old:
                self._last = True
            else:
                self._chunked, framing = True, b"Transfer-Encoding: chunked\r\n"
        if self._last:
            framing += CLOSE
        elif reader.old:
            framing += b"Connection: keep-alive\r\n"
        self._wire.write(http1.response_head(response, framing))

    def send_body(self, piece: bytes) -> None:
        self._wire.write(http1.chunk(piece) if self._chunked else piece)
        if self._at_end:
            self._caller.allow(limits.HALF_CLOSED_SECONDS)

    def send_end(self, trailers: Headers) -> None:
        if self._chunked:
            self._wire.write(http1.last_chunk(trailers))
        self._responded = True
        if self._last:
            self._close()
        elif self._reader.complete:
            self._next()

    def answer(self, response: Response, body: bytes) -> None:
        if self._caller.closing:
            return
        self._last |= not self._reader.complete
        self.send_response(response)
        if self._request.method != "HEAD":
            self._wire.write(body)
        self.send_end([])

    def hold(self, held: bool) -> None:
        self._held = held
        self._wire.hold(held)

    def cut(self, code: int | None = None) -> None:
        self._listener = None
        self._caller.closing = True
        self._wire.abort()

    def _read_head(self) -> None:
        caller, reader = self._caller, self._reader
        if self._listener or caller.closing:
            return
        if self._wire.is_congested:
            # It does not read its answers, so it gets no more.
            self.hold(True)
            return
        try:
            request = reader.read_head()
        except Refused as refused:
            caller.record_denial("http", refused.reason)
            response, body = refusal(refused.reason, caller.run.view.id)
            self._wire.write(http1.response_head(response, CLOSE) + body)
            self._close()
            return
        if request is None:
            self.hold(False)
            if self._at_end:
                self._close()
            elif self._idle and reader.buffer:
                self._idle = False
                caller.allow(limits.HEAD_SECONDS)
            return
        if reader.old and not request.authority:
            request.authority = caller.authority
        self._request = request
        self._responding = self._responded = False
        caller.deadline = caller.run.tick + limits.HALF_CLOSED_SECONDS if self._at_end else math.inf
        listener = self._listener = listener_for(caller, self, request)
        if reader.complete:
            listener.start()
        else:
            self.hold(False)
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
            if not self._caller.closing:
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
            self._wire.abort()

    def _next(self) -> None:
        self._listener = None
        self._idle = True
        self._caller.allow(limits.IDLE_CLIENT_SECONDS)
        if self._reader.buffer or self._at_end or self._held:
            self._caller.run.turns.add(self._read_head)

    def _upgrade(self, response: Response) -> None:
        """Bytes that came before the origin agreed were kept back: it might have read them as a request."""
        self._wire.write(http1.response_head(response, b"Connection: Upgrade\r\nUpgrade: websocket\r\n"))
        self._upgraded = self._last = True
        self._chunked = False
        self.hold(False)
        early, self._reader.buffer = self._reader.buffer, b""
        if early:
            self.received(early)
        if self._at_end:
            self.ended()

    def _close(self) -> None:
        """Go on reading for a while: closing on unread bytes is a reset, which could lose the answer."""
        self._caller.closing = True
        listener, self._listener = self._listener, None
        if listener and (self._upgraded or not self._reader.complete):
            listener.agent_gone()
        self._caller.drained()
        self.hold(False)
        if self._at_end:
            self._wire.close()
        else:
            self._wire.finish()
        self._caller.allow(
            limits.IDLE_CLIENT_SECONDS if self._reader.complete else limits.HALF_CLOSED_SECONDS
        )
