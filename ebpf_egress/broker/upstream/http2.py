"""An HTTP/2 connection to an origin, for clients that speak HTTP/2 themselves."""

from h2.errors import ErrorCodes

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.http2 import Link, Stream
from ebpf_egress.broker.http.interfaces import ResponseListener
from ebpf_egress.broker.http.messages import Headers, Refused, Request, Response, check_headers
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.broker.upstream.dial import Place

_LAST_STREAM = 1 << 30


class OriginStream(Stream):
    def __init__(self, link: Link, listener: ResponseListener) -> None:
        super().__init__(link, link.h2.get_next_available_stream_id())
        self._listener = listener
        self._unheard = self.number > 1

    def on_head(self, headers: Headers, ends: bool) -> None:
        self._unheard = False
        try:
            if not headers or headers[0][0] != b":status" or not headers[0][1].isdigit():
                raise Refused
            response = Response(int(headers[0][1][:4]), b"", check_headers(headers[1:]))
            if not 100 <= response.status <= 999 or response.status == 101:
                raise Refused
        except Refused:
            self.fail()
            return
        response.bodyless = ends
        self._listener.response_head(response)

    def on_data(self, data: bytes) -> None:
        self._listener.response_body(data)

    def on_end(self, trailers: Headers) -> None:
        self._listener.response_end(trailers)

    def on_reset(self, code: int) -> None:
        self._listener.origin_gone(unheard=self._unheard or code == ErrorCodes.REFUSED_STREAM, code=code)

    def on_blocked(self, blocked: bool) -> None:
        self._listener.origin_congested(blocked)

    def cancel(self) -> None:
        self.reset(ErrorCodes.CANCEL)


class OriginHttp2(Link):
    def __init__(self, wire: Transport, place: Place) -> None:
        super().__init__(wire, client_side=True)
        self.place = place
        self.idle_since = 0

    @property
    def has_room(self) -> bool:
        most = min(self.h2.remote_settings.max_concurrent_streams, limits.STREAMS)
        spent = self.h2.highest_outbound_stream_id > _LAST_STREAM
        return not (self.closed or self.going_away or spent) and len(self.streams) < most

    def send(
        self, listener: ResponseListener, request: Request, headers: Headers, head: bytes
    ) -> OriginStream:
        stream = OriginStream(self, listener)
        fields = [
            (b":method", request.method.encode()),
            (b":scheme", request.scheme.encode()),
            (b":authority", request.authority),
            (b":path", request.target),
            *headers,
        ]
        if request.length is not None and (request.length or request.states_length):
            fields.append((b"content-length", b"%d" % request.length))
        stream.send_head(fields, request.length == 0)
        return stream
