"""The agent's side of an HTTP/2 connection: each stream is judged by itself."""

import math

from h2.errors import ErrorCodes

from ebpf_egress.broker import limits
from ebpf_egress.broker.downstream.connection import Caller
from ebpf_egress.broker.downstream.routing import listener_for
from ebpf_egress.broker.http.http2 import Link, Stream
from ebpf_egress.broker.http.interfaces import RequestListener
from ebpf_egress.broker.http.messages import (
    HOP_BY_HOP,
    METHOD,
    TARGET,
    Headers,
    Refused,
    Request,
    Response,
    check_headers,
    refusal,
)
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.model.reasons import Reason

_PSEUDO = (b":method", b":scheme", b":authority", b":path")


def read_request(scheme: str, port: int, fields: Headers, ends: bool) -> Request:
    """Refuse whatever would mean something else once it is written as HTTP/1.1."""
    pseudo: dict[bytes, bytes] = {}
    for name, value in fields:
        if name not in _PSEUDO or name in pseudo:
            break
        pseudo[name] = value
    headers = check_headers(fields[len(pseudo) :])
    if any(name != name.lower() or (name in HOP_BY_HOP and name != b"te") for name, _ in headers):
        raise Refused
    method, target = pseudo.get(b":method", b""), pseudo.get(b":path", b"")
    if method == b"CONNECT":
        raise Refused(Reason.METHOD_NOT_ALLOWED)
    if not METHOD.fullmatch(method) or not TARGET.fullmatch(target) or target[:1] not in b"/*":
        raise Refused
    request = Request(scheme, port, method.decode(), target, headers)
    request.http2 = True
    if pseudo.get(b":scheme") != scheme.encode():
        raise Refused(Reason.SCHEME_NOT_ALLOWED)
    request.authority = pseudo.get(b":authority", request.authority)
    if ends and request.length:
        raise Refused
    if not ends and not request.states_length:
        request.length = None
    return request


class AgentStream(Stream):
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
            self.listener.agent_gone()

    def on_blocked(self, blocked: bool) -> None:
        if self.listener:
            self.listener.agent_congested(blocked)

    def send_response(self, response: Response) -> None:
        headers = [(b":status", b"%d" % response.status), *response.headers]
        self.send_head(headers, response.bodyless and response.status >= 200)

    def answer(self, response: Response, body: bytes) -> None:
        # The rest of the request is read and dropped. Some clients lose the answer if the stream is reset.
        self.listener = None
        self.hold(False)
        response.bodyless = self.method == "HEAD"
        self.send_response(response)
        if not response.bodyless:
            self.send_body(body)
            self.send_end([])

    def cut(self, code: int | None = None) -> None:
        self.listener = None
        self.reset(ErrorCodes.INTERNAL_ERROR if code is None else code)


class AgentHttp2(Link):
    def __init__(self, caller: Caller, wire: Transport) -> None:
        super().__init__(wire, client_side=False)
        self._caller = caller

    def on_request(self, number: int, headers: Headers, ends: bool) -> None:
        caller = self._caller
        caller.deadline = math.inf
        stream = AgentStream(self, number)
        try:
            request = read_request(caller.scheme, caller.flow.port, headers, ends)
        except Refused as refused:
            caller.record_denial("http", refused.reason)
            stream.answer(*refusal(refused.reason, caller.run.view.id))
            return
        stream.method, stream.bodyless = request.method, request.length == 0
        stream.listener = listener_for(caller, stream, request)
        stream.listener.start()

    def on_garbage(self) -> None:
        self._caller.record_denial("http", Reason.MALFORMED_REQUEST)

    def stream_closed(self) -> None:
        super().stream_closed()
        if not self.streams:
            self._caller.allow(limits.IDLE_CLIENT_SECONDS)

    def lost(self) -> None:
        super().lost()
        self._caller.closed()
