"""Serves an HTTP/2 connection from the agent. Each stream is judged by itself."""

import math

from h2.errors import ErrorCodes

from ebpf_egress.broker import limits
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.downstream.routing import listener_for
from ebpf_egress.broker.http.http2 import Http2Session, Http2Stream
from ebpf_egress.broker.http.interfaces import RequestListener
from ebpf_egress.broker.http.messages import (
    HOP_BY_HOP_NAMES,
    METHOD,
    TARGET,
    Headers,
    Refused,
    RequestHead,
    ResponseHead,
    check_headers,
    refusal,
)
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.model.reasons import Reason

_PSEUDO = (b":method", b":scheme", b":authority", b":path")


def read_request(scheme: str, port: int, fields: Headers, ends: bool) -> RequestHead:
    """Build a request's head, refusing whatever would mean something else once written as HTTP/1.1."""
    pseudo: dict[bytes, bytes] = {}
    for name, value in fields:
        if name not in _PSEUDO or name in pseudo:
            break
        pseudo[name] = value
    headers = check_headers(fields[len(pseudo) :])
    if any(name != name.lower() or (name in HOP_BY_HOP_NAMES and name != b"te") for name, _ in headers):
        raise Refused
    method, target = pseudo.get(b":method", b""), pseudo.get(b":path", b"")
    if method == b"CONNECT":
        raise Refused(Reason.METHOD_NOT_ALLOWED)
    if not METHOD.fullmatch(method) or not TARGET.fullmatch(target) or target[:1] not in b"/*":
        raise Refused
    request = RequestHead(scheme, port, method.decode(), target, headers)
    request.http2 = True
    if pseudo.get(b":scheme") != scheme.encode():
        raise Refused(Reason.SCHEME_NOT_ALLOWED)
    request.authority = pseudo.get(b":authority", request.authority)
    if ends and request.length:
        raise Refused
    if not ends and not request.states_length:
        request.length = None
    return request


class DownstreamHttp2Stream(Http2Stream):
    listener: RequestListener | None = None
    method = ""
    bodyless = False

    def on_data(self, data: bytes) -> None:
        if self.listener:
            self.listener.request_body(data)

    def on_end(self, trailers: Headers) -> None:
        if self.listener and not self.bodyless:
            self.listener.request_end(trailers)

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
        super().__init__(transport, client_side=False)
        self._connection = connection

    def on_request(self, number: int, headers: Headers, ends: bool) -> None:
        connection = self._connection
        connection.deadline = math.inf
        stream = DownstreamHttp2Stream(self, number)
        try:
            request = read_request(connection.scheme, connection.destination.port, headers, ends)
        except Refused as refused:
            connection.record_denial("http", refused.reason)
            stream.send_local_reply(*refusal(refused.reason, connection.run.view.id))
            return
        stream.method, stream.bodyless = request.method, request.length == 0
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
