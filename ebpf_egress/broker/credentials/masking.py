"""Stands between an exchange and its upstream connection, and masks the run's secrets in the response."""

from functools import lru_cache, partial
from typing import TYPE_CHECKING, Protocol

from ebpf_egress.broker.credentials.coded_body import CodedBody
from ebpf_egress.broker.credentials.decoders import DECOMPRESSORS, PLAIN_CODINGS
from ebpf_egress.broker.credentials.header import remove_headers
from ebpf_egress.broker.credentials.limits import CODED_TAIL_BYTES
from ebpf_egress.broker.credentials.streams import (
    ByteMasker,
    Mask,
    MessageMasker,
    StreamMasker,
    WebSocketMasker,
)
from ebpf_egress.broker.http.interfaces import ResponseListener, UpstreamSide
from ebpf_egress.broker.http.messages import Headers, Refused, RequestHead, ResponseHead, tokens
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.model.reasons import Reason

if TYPE_CHECKING:
    from ebpf_egress.broker.credentials.finder import SecretFinder

# These would let the origin compress inside frames or messages.
_INNER_COMPRESSION = frozenset(
    (b"sec-websocket-extensions", b"grpc-accept-encoding", b"connect-accept-encoding")
)
_AWS_EVENTS = b"application/vnd.amazon.eventstream"
_FRAMED_TYPES = (b"application/grpc", b"application/connect+", _AWS_EVENTS)


class MaskedListener(ResponseListener, Protocol):
    def refuse(self, reason: Reason) -> None:
        """The request or the response cannot go on."""


def asking_for_readable(request: RequestHead) -> RequestHead:
    """Return the request, or a copy of it that keeps the origin to the compression that we can undo."""
    fields = request.fields
    asked = fields.get(b"accept-encoding")
    readable = asked and _readable_codings(asked)
    if readable == asked and fields.keys().isdisjoint(_INNER_COMPRESSION):
        return request
    request = request.copy()
    remove_headers(request, _INNER_COMPRESSION | {b"accept-encoding"})
    if readable:
        request.headers.append((b"Accept-Encoding", readable))
    return request


@lru_cache(maxsize=64)
def _readable_codings(accepted: bytes) -> bytes:
    asked = tokens(accepted)
    known = [each for each in asked if _coding(each) in DECOMPRESSORS or _coding(each) == b"identity"]
    return accepted if known == asked else b", ".join(known) or b"identity"


class MaskedResponse:
    """To the upstream connection this is the listener, and to the exchange it is the upstream side."""

    side: UpstreamSide
    """This must be set as soon as the request has begun."""
    _masker: StreamMasker | None = None
    _coded: CodedBody | None = None
    _checked = b""
    _left = -1  # This counts down the bytes of a body whose length is known.
    _answered = _over = _paused = False

    def __init__(
        self,
        listener: MaskedListener,
        request: RequestHead,
        finder: "SecretFinder",
        mask: Mask,
        scheduler: FairScheduler,
    ) -> None:
        self._listener, self._request, self._scheduler = listener, request, scheduler
        self._finder, self._mask = finder, mask
        self._sent = request.length == 0

    # The exchange calls these.

    def send_body(self, piece: bytes) -> None:
        self.side.send_body(piece)

    def send_end(self, trailers: Headers) -> None:
        self._sent = True
        self.side.send_end(trailers)

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        if self._coded:
            self._coded.set_paused(paused)
        else:
            self.pause_upstream(paused)

    def cancel(self) -> None:
        self._over = True
        if self._coded:
            self._coded.stop()
            self._coded = None
        if not (self._answered and self._sent):  # Otherwise the connection may be serving another request.
            self.side.cancel()

    # The upstream connection calls these.

    def response_head(self, response: ResponseHead) -> None:
        head = b"\n".join([response.phrase, *map(b"\n".join, response.headers)])
        if self._mask(head) is not head:
            response.phrase, response.headers = self._mask(response.phrase), self._masked(response.headers)
        fields = response.fields
        if response.status == 101:
            self._masker = WebSocketMasker(self._finder, self._mask)
        elif response.status >= 200 and not response.bodyless:
            if b"content-encoding" in fields and self._begin_coded(response):
                return
            if fields.get(b"content-type", b"").startswith(_FRAMED_TYPES):
                self._masker = self._masker_for(response)
            elif (length := fields.get(b"content-length", b"")).isdigit() and len(length) < 19:
                self._left = int(length)
        elif fields.get(b"content-encoding", b"").lower() in self._asked_codings() - PLAIN_CODINGS:
            # The length of a compressed echo would show how much of a guess matches the secret.
            response.headers = [
                header for header in response.headers if header[0].lower() != b"content-length"
            ]
        self._listener.response_head(response)

    def response_body(self, piece: bytes) -> None:
        if not piece:
            return
        if self._coded:
            self._coded.add(piece)
        elif self._masker is None and len(piece) == self._left:  # It is the whole body, as most are.
            self._left = 0
            self._listener.response_body(self._mask(piece))
        elif self._left == 0:  # Only HTTP/2 can bring more than was declared.
            self._listener.refuse(Reason.RESPONSE_UNREADABLE)
        else:
            self._left -= len(piece)
            self._send(piece, flush=False)

    def response_end(self, trailers: Headers) -> None:
        self._answered = True
        if self._coded:
            self._coded.then(partial(self._end, trailers), is_end=True)
        else:
            self._end(trailers)

    def upstream_congested(self, congested: bool) -> None:
        self._listener.upstream_congested(congested)

    def upstream_closed(self, fault: Refused, *, unanswered: bool = False, code: int | None = None) -> None:
        """What is held back of a response that broke off is dropped, as it may be the start of a secret."""
        self._answered = self._sent = True
        if fault.cause:  # It is logged, and may quote the response.
            fault = Refused(
                fault.reason, self._mask(fault.cause.encode(errors="replace")).decode(errors="replace")
            )
        tell = partial(self._listener.upstream_closed, fault, unanswered=unanswered, code=code)
        if self._coded:
            self._coded.then(tell, is_end=False)
        else:
            tell()

    # A compressed body calls these.

    def holds_secret(self, piece: bytes) -> bool:
        data = self._checked + piece
        self._checked = data[-self._finder.span :]
        return self._mask(data) is not data

    def begin(self, response: ResponseHead, *, decoded: bool) -> None:
        if decoded:
            self._masker = self._masker_for(response)
        self._listener.response_head(response)

    def send(self, piece: bytes) -> None:
        self._send(piece, flush=False)

    def refuse(self, reason: Reason) -> None:
        self._listener.refuse(reason)

    def pause_upstream(self, paused: bool) -> None:
        if not (self._answered and self._sent):
            self.side.set_paused(paused)

    def _begin_coded(self, response: ResponseHead) -> bool:
        """Take over a compressed response, and say whether it was one."""
        stated = [value for name, value in response.headers if name.lower() == b"content-encoding"]
        listed = tokens(b",".join(stated) or response.fields[b"content-encoding"])
        codings = [coding for coding in listed if coding not in PLAIN_CODINGS]
        is_part = response.status == 206
        if not codings or (
            is_part and not response.fields.get(b"content-range", b"").startswith(b"bytes 0-")
        ):
            return False  # The middle of a compressed stream cannot be decoded.
        length = response.fields.get(b"content-length", b"")
        is_short = len(length) < 19 and length.isdigit() and int(length) <= CODED_TAIL_BYTES
        unchanged = is_part or is_short or (bool(length) and not set(codings) <= self._asked_codings())
        try:
            self._coded = CodedBody(self, self._scheduler, response, codings, unchanged=unchanged)
        except Refused as refused:
            self.refuse(refused.reason)
            return True
        self._coded.start(self._paused)
        return True

    def _asked_codings(self) -> set[bytes]:
        return set(map(_coding, tokens(self._request.fields.get(b"accept-encoding", b""))))

    def _masker_for(self, response: ResponseHead) -> StreamMasker:
        masker, kind = ByteMasker(self._finder, self._mask), response.fields.get(b"content-type", b"")
        if not kind.startswith(_FRAMED_TYPES) or kind.startswith(b"application/grpc-web-text"):
            return masker
        return MessageMasker(masker, has_flags=not kind.startswith(_AWS_EVENTS))

    def _send(self, piece: bytes, *, flush: bool) -> None:
        if self._masker is None:
            self._masker = ByteMasker(self._finder, self._mask)
        try:
            ready = self._masker.feed(piece, flush)
        except Refused as refused:
            self._listener.refuse(refused.reason)
            return
        if ready and not self._over:
            self._listener.response_body(ready)

    def _end(self, trailers: Headers) -> None:
        if self._masker:
            self._send(b"", flush=True)
        if not self._over:
            self._listener.response_end(trailers and self._masked(trailers))

    def _masked(self, headers: Headers) -> Headers:
        mask = self._mask
        return [(n, v) if n.lower() == b"content-length" else (mask(n), mask(v)) for n, v in headers]


def _coding(accepted: bytes) -> bytes:
    return accepted.partition(b";")[0].strip()
