"""Serves an HTTP/2 connection from the agent. Each stream is judged by itself."""

import math

from h2.errors import ErrorCodes

from ebpf_egress.broker import limits
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.downstream.routing import listener_for
from ebpf_egress.broker.http.http2 import Http2Session, Http2Stream
from ebpf_egress.broker.http.interfaces import RequestListener
from ebpf_egress.broker.http.messages import (
    FIELD_VALUE,
    METHOD,
    TARGET,
    TOKEN,
    Headers,
    MalformedRequest,
    Refused,
    RequestHead,
    ResponseHead,
    refusal,
)
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.model.reasons import Reason

_PSEUDO = (b":method", b":scheme", b":authority", b":path")
_CONNECTION_SPECIFIC = (b"connection", b"proxy-connection", b"keep-alive", b"transfer-encoding", b"upgrade")
_WRONG_LENGTH = "the request's body does not match its Content-Length"


def check_fields(fields: Headers) -> Headers:
    """Check the headers or trailers that follow any pseudo-headers (RFC 9113, 8.2)."""
    for name, value in fields:
        if not TOKEN.fullmatch(name) or name != name.lower():
            raise MalformedRequest("a header's name is not valid in HTTP/2, or the headers are out of order")
        if not FIELD_VALUE.fullmatch(value) or value != value.strip(b" \t"):
            raise MalformedRequest("a header's value has a control character, or space around it")
        if name in _CONNECTION_SPECIFIC or (name == b"te" and value.lower() != b"trailers"):
            raise MalformedRequest(f"HTTP/2 does not allow this {name.decode()} header")
    return fields


def read_request(scheme: str, port: int, fields: Headers, ends: bool) -> RequestHead:
    """Build a request's head, refusing whatever would mean something else once written as HTTP/1.1."""
    pseudo: dict[bytes, bytes] = {}
    for name, value in fields:
        if name not in _PSEUDO or name in pseudo:
            break
        pseudo[name] = value
    headers = check_fields(fields[len(pseudo) :])
    method, target = pseudo.get(b":method", b""), pseudo.get(b":path", b"")
    if method == b"CONNECT":
        raise Refused(Reason.METHOD_NOT_ALLOWED)
    if not (METHOD.fullmatch(method) and TARGET.fullmatch(target) and pseudo.get(b":scheme")):
        raise MalformedRequest("the request lacks a valid :method, :scheme or :path")
    if target[:1] != b"/" and (target, method) != (b"*", b"OPTIONS"):
        raise MalformedRequest("the request's :path does not begin with a slash")
    lengths = {value for name, value in headers if name == b"content-length"}
    if lengths and (len(lengths) > 1 or not lengths.pop().isdigit()):
        raise MalformedRequest("the request's Content-Length is not one number")
    request = RequestHead(scheme, port, method.decode(), target, headers)
    request.http2 = True
    if pseudo[b":scheme"] != scheme.encode():
        raise Refused(Reason.SCHEME_NOT_ALLOWED)
    request.authority = pseudo.get(b":authority", request.authority)
    if not request.authority:
        raise MalformedRequest("the request has neither :authority nor Host")
    if ends and request.length:
        raise MalformedRequest(_WRONG_LENGTH)
    if not ends and not request.states_length:
        request.length = None
    return request


class DownstreamHttp2Stream(Http2Stream):
    listener: RequestListener | None = None
    method = ""
    bodyless = False
    remaining: int | None = None
    """Content-Length promises this many more bytes."""

    def on_data(self, data: bytes) -> None:
        if self.remaining is not None:
            self.remaining -= len(data)
            if self.remaining < 0:
                self._reset_malformed()
        if self.listener:
            self.listener.request_body(data)

    def on_end(self, trailers: Headers) -> None:
        try:
            check_fields(trailers)
            if self.remaining:
                raise MalformedRequest(_WRONG_LENGTH)
        except MalformedRequest:
            self._reset_malformed()
        if self.listener and not self.bodyless:
            self.listener.request_end(trailers)

    def _reset_malformed(self) -> None:
        listener, self.listener = self.listener, None
        self.reset(ErrorCodes.PROTOCOL_ERROR)
        if listener:
            listener.request_broken()

    def on_reset(self, code: int) -> None:
        if self.listener:
            self.listener.downstream_closed()

    def on_blocked(self, blocked: bool) -> None:
        if self.listener:
            self.listener.downstream_congested(blocked)

    def send_response(self, response: ResponseHead) -> None:
        headers = [(b":status", b"%d" % response.status), *response.headers]
        self.send_head(headers, response.bodyless and response.status >= 200)

    def send_local_reply(self, response: ResponseHead, body: bytes) -> None:
        # The rest of the request is read and dropped. Some clients lose the reply if the stream is reset.
        self.listener = None
        self.set_paused(False)
        response.bodyless |= self.method == "HEAD"
        self.send_response(response)
        if not response.bodyless:
            self.send_body(body)
            self.send_end([])

    def abort(self, code: int | None = None) -> None:
        self.listener = None
        self.reset(ErrorCodes.INTERNAL_ERROR if code is None else code)


class DownstreamHttp2(Http2Session):
    def __init__(self, connection: DownstreamConnection, transport: Transport) -> None:
        super().__init__(transport, connection.run.upstreams.windows, client_side=False)
        self._connection = connection

    def on_request(self, number: int, headers: Headers, ends: bool) -> None:
        connection = self._connection
        connection.deadline = math.inf
        stream = DownstreamHttp2Stream(self, number)
        try:
            if self.budget.left < -limits.REQUESTS * limits.BUFFER_BYTES:
                raise Refused(Reason.RATE_LIMITED, "too many responses wait for the agent to read them")
            request = read_request(connection.scheme, connection.destination.port, headers, ends)
        except Refused as refused:
            connection.record_denial("http", refused.reason, cause=refused.cause)
            if isinstance(refused, MalformedRequest):
                stream.reset(ErrorCodes.PROTOCOL_ERROR)
            else:
                stream.send_local_reply(*refusal(refused.reason, connection.run.view.id))
            return
        stream.method, stream.bodyless = request.method, request.length == 0
        stream.remaining = request.length
        stream.listener = listener_for(connection, stream, request)
        stream.listener.start()

    def on_protocol_error(self) -> None:
        self._connection.record_denial("http", Reason.MALFORMED_REQUEST)

    def stream_closed(self) -> None:
        super().stream_closed()
        if not self.streams:
            self._connection.set_timeout(limits.IDLE_CLIENT_SECONDS)

    def lost(self) -> None:
        super().lost()
        self._connection.closing = True
        self._connection.closed()
