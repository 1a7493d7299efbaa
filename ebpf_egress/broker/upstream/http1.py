"""Speaks HTTP/1.1 to an origin, one request at a time."""

from collections.abc import Callable

from ebpf_egress.broker.http import http1
from ebpf_egress.broker.http.interfaces import PoolClient, ResponseListener
from ebpf_egress.broker.http.lenient import malformed
from ebpf_egress.broker.http.messages import Headers, Refused, RequestHead, ResponseHead
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.broker.upstream.destination import LedgerDestination
from ebpf_egress.broker.upstream.faults import fault_of


class UpstreamHttp1:
    def __init__(
        self,
        transport: Transport,
        destination: LedgerDestination,
        on_idle: Callable[["UpstreamHttp1", bool], None],
    ) -> None:
        """`on_idle` is called with True when the connection is free for reuse, and False when it fails."""
        self.destination = destination
        self.idle_since = 0
        self.idle_at = 0.0
        """This is `idle_since` on the monotonic clock, since a tick is too coarse for some uses."""
        self.client: PoolClient | None = None
        """This client was the last to use the connection."""
        self._transport = transport
        self._on_idle = on_idle
        self._reader = http1.ResponseReader()
        self._request: RequestHead
        self._listener: ResponseListener | None = None
        self._used = self._unanswered = self._sending = False
        self._in_body = self._answered = self._upgraded = False
        transport.handler = self

    def send(self, listener: ResponseListener, request: RequestHead, head: bytes) -> "UpstreamHttp1":
        """Begin a request. `head` is its serialized head."""
        self._listener = listener
        self._request = request
        self._unanswered, self._used = self._used, True
        self._sending = request.length != 0
        self._in_body = self._answered = False
        self._transport.write(head)
        return self

    def send_body(self, piece: bytes) -> None:
        self._transport.write(http1.chunk(piece) if self._request.length is None else piece)

    def send_end(self, trailers: Headers) -> None:
        if self._upgraded:
            self._transport.half_close()
            return
        if self._request.length is None:
            self._transport.write(http1.last_chunk(trailers))
        self._sending = False
        if self._answered:
            # An origin that answered early may not have read the body, and would take it for a request.
            self.close()

    def set_paused(self, paused: bool) -> None:
        self._transport.set_paused(paused)

    def cancel(self) -> None:
        if self._sending or self._transport.is_congested:
            self._listener = None
            self._transport.abort()
        else:
            self.close()

    def close(self) -> None:
        self._listener = None
        self._transport.close()

    def received(self, data: bytes) -> None:
        listener, reader = self._listener, self._reader
        if listener is None or self._answered:
            self._fail()
            return
        if self._upgraded:
            listener.response_body(data)
            return
        self._unanswered = False
        reader.buffer += data
        try:
            if not self._in_body and not self._read_heads(listener):
                return
            piece = b"" if reader.complete else reader.read_body()
        except Refused as refusal:
            self._fail(refusal)
            return
        if piece:
            listener.response_body(piece)
        if reader.complete and self._listener is listener:
            self._answered = True
            if not self._sending:
                self._release()
            listener.response_end(reader.trailers)

    def ended(self) -> None:
        listener = self._listener
        if (
            listener
            and not self._transport.error
            and (self._upgraded or (self._in_body and self._reader.until_close))
        ):
            self.close()
            listener.response_end([])
            listener.upstream_closed(fault_of(self._transport, "after its response"))
        else:
            self._fail()

    def lost(self) -> None:
        self._fail()

    def congested(self, congested: bool) -> None:
        if self._listener:
            self._listener.upstream_congested(congested)

    def _read_heads(self, listener: ResponseListener) -> bool:
        """Pass on interim heads and the final one. Say whether a body is now to be read."""
        reader = self._reader
        while response := reader.read_head(self._request.method):
            self._check_response(response)
            if response.status == 101:
                if (
                    not self._request.websocket
                    or response.fields.get(b"upgrade", b"").lower() != b"websocket"
                ):
                    raise malformed("the origin switched to a protocol that was not asked for")
                self._upgraded = True
            listener.response_head(response)
            if self._listener is not listener:
                return False
            if self._upgraded:
                early, reader.buffer = reader.buffer, b""
                if early:
                    listener.response_body(early)
                return False
            if response.status >= 200:
                self._in_body = True
                return True
        return False

    def _check_response(self, response: ResponseHead) -> None:
        """A subclass may raise `Refused`, to keep a response from the client."""

    def _release(self) -> None:
        if self._reader.keep_alive and not self._reader.buffer and not self._transport.is_congested:
            self._listener = None
            self._transport.set_paused(False)
            self._on_idle(self, True)
        else:
            self.close()

    def _fail(self, fault: Refused | None = None) -> None:
        listener, self._listener = self._listener, None
        self._on_idle(self, False)
        self._transport.abort()
        if listener:
            when = "during the response" if self._in_body else "before any response"
            listener.upstream_closed(fault or fault_of(self._transport, when), unanswered=self._unanswered)
