"""Speaks HTTP/2 to an origin, for clients that speak HTTP/2 themselves."""

from weakref import WeakSet

from h2.errors import ErrorCodes

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.http2 import Http2Session, Http2Stream
from ebpf_egress.broker.http.interfaces import PoolClient, ResponseListener
from ebpf_egress.broker.http.lenient import malformed
from ebpf_egress.broker.http.messages import Headers, Refused, RequestHead, ResponseHead, check_headers
from ebpf_egress.broker.http.windows import WindowBudget
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.broker.upstream.destination import LedgerDestination
from ebpf_egress.broker.upstream.faults import fault_of
from ebpf_egress.model.reasons import Reason

_LAST_STREAM = 1 << 30


class UpstreamHttp2Stream(Http2Stream):
    def __init__(self, session: Http2Session, listener: ResponseListener) -> None:
        super().__init__(session, session.h2.get_next_available_stream_id())
        self._listener = listener
        self._unanswered = self.number > 1

    def on_head(self, headers: Headers, ends: bool) -> None:
        self._unanswered = False
        try:
            if not headers or headers[0][0] != b":status" or not headers[0][1].isdigit():
                raise Refused
            response = ResponseHead(int(headers[0][1][:4]), b"", check_headers(headers[1:]))
            if not 100 <= response.status <= 999 or response.status == 101:
                raise Refused
        except Refused:
            self.reset(ErrorCodes.PROTOCOL_ERROR)
            self._listener.upstream_closed(malformed("the response's HTTP/2 head is malformed"))
            return
        response.bodyless = ends
        self._listener.response_head(response)

    def on_data(self, data: bytes) -> None:
        self._listener.response_body(data)

    def on_end(self, trailers: Headers) -> None:
        self._listener.response_end(trailers)

    def on_reset(self, code: int) -> None:
        unanswered = self._unanswered or code == ErrorCodes.REFUSED_STREAM
        if self.session.protocol_error:
            self._listener.upstream_closed(malformed("the origin broke the rules of HTTP/2"))
        elif self.session.closed and code != ErrorCodes.REFUSED_STREAM:
            fault = fault_of(self.session.transport, "before the response's end")
            self._listener.upstream_closed(fault, unanswered=unanswered)
        else:
            name = getattr(code, "name", code)
            fault = Refused(Reason.ORIGIN_UNREACHABLE, f"the origin reset the stream with {name}")
            self._listener.upstream_closed(fault, unanswered=unanswered, code=code)

    def on_blocked(self, blocked: bool) -> None:
        self._listener.upstream_congested(blocked)

    def cancel(self) -> None:
        self.reset(ErrorCodes.CANCEL)


class UpstreamHttp2(Http2Session):
    def __init__(self, transport: Transport, destination: LedgerDestination, budget: WindowBudget) -> None:
        super().__init__(transport, budget, client_side=True)
        self.destination = destination
        self.idle_since = 0
        self.clients: WeakSet[PoolClient] = WeakSet()

    @property
    def has_room(self) -> bool:
        most = min(self.h2.remote_settings.max_concurrent_streams, limits.STREAMS)
        spent = self.h2.highest_outbound_stream_id > _LAST_STREAM
        return not (self.closed or self.going_away or spent) and len(self.streams) < most

    def send(self, listener: ResponseListener, request: RequestHead, head: bytes) -> UpstreamHttp2Stream:
        """Begin a request on a new stream. `head`, the HTTP/1.1 form, is not used."""
        stream = UpstreamHttp2Stream(self, listener)
        fields = [
            (b":method", request.method.encode()),
            (b":scheme", request.scheme.encode()),
            (b":authority", request.authority),
            (b":path", request.target),
            *request.headers,
        ]
        if request.length is not None and (request.length or request.states_length):
            fields.append((b"content-length", b"%d" % request.length))
        stream.send_head(fields, request.length == 0)
        return stream
