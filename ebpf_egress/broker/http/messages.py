"""Holds and checks the heads of requests and responses, whichever version of HTTP carried them."""

import re
from collections.abc import Mapping
from functools import lru_cache

import orjson

from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.refusal_messages import failure_message, refusal_message
from ebpf_egress.model.remedies import FAILURES
from ebpf_egress.policy.capabilities import READ_METHODS
from ebpf_egress.policy.credentials import CREDENTIAL_HEADERS
from ebpf_egress.policy.names import normal_host
from ebpf_egress.policy.request import HOP_BY_HOP, METHOD_OVERRIDES, PATH_OVERRIDES

Headers = list[tuple[bytes, bytes]]

TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
METHOD = re.compile(TOKEN.pattern.removesuffix(b"+") + b"{1,32}")
FIELD_VALUE = re.compile(rb"[^\x00-\x08\x0a-\x1f\x7f]*")
TARGET = re.compile(rb"[^\x00-\x20\x7f#]+")
_AUTHORITY = re.compile(rb"(?:\[([0-9A-Fa-f.]*:[0-9A-Fa-f:.]+)\]|([0-9A-Za-z_.-]{1,254}))(?::([0-9]{0,5}))?")
_PROTOCOL = re.compile(rb"[0-9A-Za-z./_-]{1,16}")  # This is too short to carry a secret into the log.
_ABSOLUTE = re.compile(rb"(https?)://([^/?]*)(.*)", re.IGNORECASE)

HOP_BY_HOP_NAMES = frozenset(name.encode() for name in HOP_BY_HOP)
_REWRITTEN = HOP_BY_HOP_NAMES | {b"host", b"content-length"}
# Alt-Svc would send clients to QUIC or to another port, where they are denied.
_NOT_FROM_ORIGINS = HOP_BY_HOP_NAMES | {b"alt-svc", b"ebpf-egress"}
# If one of these came twice, the broker might judge one value and the origin use the other.
_SINGLE = frozenset((b"host", b"content-length", b"content-type", b"authorization"))
_JUDGED = CREDENTIAL_HEADERS | METHOD_OVERRIDES | PATH_OVERRIDES | {"cookie", "content-encoding"}
_NOT_IN_TRAILERS = _REWRITTEN | _SINGLE | {name.encode() for name in _JUDGED}


class Refused(Exception):
    """The broker will not pass this message on, for the given reason."""

    def __init__(self, reason: Reason = Reason.MALFORMED_REQUEST, cause: str | None = None) -> None:
        """`cause` is for the log and the run's status. The agent is not told it."""
        self.reason = reason
        self.cause = cause


class MalformedRequest(Refused):
    """The request breaks a rule of HTTP/2, so it gets a stream error and no reply (RFC 9113, 8.1.1)."""

    def __init__(self, cause: str) -> None:
        super().__init__(Reason.MALFORMED_REQUEST, cause)


class RequestHead:
    """This is a request's head. `headers` holds the end-to-end ones, without Host or any framing."""

    __slots__ = (
        "authority",
        "client_certificate",
        "fields",
        "headers",
        "host",
        "http2",
        "length",
        "method",
        "payload_class",
        "port",
        "scheme",
        "states_length",
        "target",
        "websocket",
    )

    def __init__(self, scheme: str, port: int, method: str, target: bytes, headers: Headers) -> None:
        self.scheme = scheme
        self.port = port
        self.method = method
        self.target = target
        self.host = ""
        self.client_certificate: bytes | None = None
        """The upstream connection must present this PEM key and chain."""
        self.http2 = self.websocket = False
        self.payload_class: str | None = None
        """A caller of /v1/fetch may state the payload class of what it sends."""
        self.headers: Headers = []
        self.fields: dict[bytes, bytes] = {}
        """This holds every header by its lower-case name, with repeated ones joined."""
        fields = self.fields
        for header in headers:
            name = header[0].lower()
            if name not in fields:
                fields[name] = header[1]
            elif name in _SINGLE:
                raise Refused(cause=f"the request has two {name.decode()} headers")
            else:
                fields[name] += (b"; " if name == b"cookie" else b", ") + header[1]
            if name not in _REWRITTEN:
                self.headers.append(header)
        self.authority = fields.get(b"host", b"").rstrip(b" \t")
        self.states_length = b"content-length" in fields
        self.length: int | None = _length(fields[b"content-length"]) if self.states_length else 0
        """This is the body's length, or None for a stream of unknown length."""
        if b"connection" in fields:
            self._drop_named(tokens(fields[b"connection"]))
        if b"te" in fields and b"trailers" in tokens(fields[b"te"]):
            self.headers.append((b"te", b"trailers"))

    def copy(self) -> "RequestHead":
        """Return a shallow copy. Replace its `headers` rather than changing the list, which is shared."""
        # copy.copy() is several times slower, and this runs for each request that gets a credential.
        new = RequestHead(self.scheme, self.port, self.method, self.target, [])
        new.host, new.authority, new.headers, new.fields = (
            self.host,
            self.authority,
            self.headers,
            self.fields,
        )
        new.length, new.states_length, new.payload_class = self.length, self.states_length, self.payload_class
        new.http2, new.websocket = self.http2, self.websocket
        new.client_certificate = self.client_certificate
        return new

    def _drop_named(self, names: list[bytes]) -> None:
        for name in names:
            if name not in _REWRITTEN and self.fields.pop(name, None) is not None:
                self.headers = [header for header in self.headers if header[0].lower() != name]

    @property
    def is_multipart(self) -> bool:
        return self.fields.get(b"content-type", b"").lstrip().lower().startswith(b"multipart/")

    @property
    def can_repeat(self) -> bool:
        """Say whether the request may be sent again, when it is not known whether the origin has had it."""
        return self.length == 0 and self.method in READ_METHODS

    @property
    def declined_upgrade(self) -> str | None:
        """Name the protocol that the client asked to switch to, if the origin is not told of that."""
        if self.websocket or b"upgrade" not in self.fields:
            return None
        named = _PROTOCOL.match(self.fields[b"upgrade"])
        return named[0].decode() if named else "?"

    def take_expectation(self) -> bool:
        """Remove `Expect: 100-continue`, so that the origin does not answer it too. Say if it was there."""
        if self.fields.get(b"expect", b"").strip().lower() != b"100-continue":
            return False
        self._drop_named([b"expect"])
        return True

    def settle_host(self, server_name: str | None) -> None:
        """Set `host`, refusing unless the server name, the port, Host and the target all agree."""
        if not self.target.startswith(b"/") and (self.target, self.method) != (b"*", "OPTIONS"):
            if self.method == "CONNECT":
                raise Refused(Reason.METHOD_NOT_ALLOWED)
            scheme, authority, self.target = split_url(self.target)
            if scheme != self.scheme or split_authority(authority)[0] != split_authority(self.authority)[0]:
                raise Refused(Reason.HOST_MISMATCH)
            if split_authority(authority)[1] not in (None, self.port):
                raise Refused(Reason.HOST_MISMATCH)
        self.host, port = split_authority(self.authority)
        if self.http2 and split_authority(self.fields.get(b"host", self.authority)) != (self.host, port):
            raise Refused(Reason.HOST_MISMATCH)
        if (port is not None and port != self.port) or (server_name is not None and server_name != self.host):
            raise Refused(Reason.HOST_MISMATCH)


class ResponseHead:
    """This is a response's head. `headers` holds the end-to-end ones, Content-Length included."""

    __slots__ = ("bodyless", "fields", "headers", "phrase", "status")

    def __init__(self, status: int, phrase: bytes, headers: Headers) -> None:
        self.status = status
        self.phrase = phrase
        self.bodyless = False
        self.fields: dict[bytes, bytes] = {}
        self.headers: Headers = []
        for header in headers:
            name = header[0].lower()
            if name == b"content-length" and name in self.fields:
                continue  # Both parsers have refused values that differ.
            self.fields[name] = header[1]
            if name not in _NOT_FROM_ORIGINS:
                self.headers.append(header)
        if b"connection" in self.fields and self.fields[b"connection"] != b"keep-alive":
            named = set(tokens(self.fields[b"connection"])) - {b"content-length"}
            self.headers = [header for header in self.headers if header[0].lower() not in named]


CONTINUE = ResponseHead(100, b"Continue", [])


def json_response(status: int, phrase: bytes, document: Mapping[str, object]) -> tuple[ResponseHead, bytes]:
    """Build a local reply. Its Ebpf-Egress header tells it apart from an origin's response."""
    body = orjson.dumps(document, option=orjson.OPT_APPEND_NEWLINE)
    headers = [
        (b"Content-Type", b"application/json"),
        (b"Content-Length", b"%d" % len(body)),
        (b"Cache-Control", b"no-store"),
    ]
    if status >= 500 and document.get("retryable") is False:
        headers.append((b"X-Should-Retry", b"false"))  # The model APIs' SDKs would retry any 5xx.
    response = ResponseHead(status, phrase, headers)
    response.headers.append((b"Ebpf-Egress", b"broker"))
    return response, body


def refusal(reason: Reason, run_id: str, detail: str | None = None) -> tuple[ResponseHead, bytes]:
    """Build the reply to a refused request. It says nothing of the budget's size or remainder."""
    if reason in FAILURES:
        retry = FAILURES[reason]
        failure = {"error": "origin_unreachable", "reason": reason.slug, "retryable": retry, "run_id": run_id}
        return json_response(502, b"Bad Gateway", failure | {"message": failure_message(reason)})
    denial = {"error": "egress_denied", "reason": reason.slug, "retryable": False, "run_id": run_id}
    return json_response(403, b"Forbidden", denial | {"message": refusal_message(reason, detail)})


def check_headers(headers: Headers) -> Headers:
    """Refuse headers that could not be written as HTTP/1.1. Call it for those that llhttp has not seen."""
    for name, value in headers:
        if not TOKEN.fullmatch(name) or not FIELD_VALUE.fullmatch(value):
            raise Refused
    return headers


def check_trailers(trailers: Headers) -> bool:
    """Say whether a request's trailers are well formed and name no header that a verdict depends on.

    Some origins merge trailers into the head, which has been judged by then.
    """
    for name, value in trailers:
        if not TOKEN.fullmatch(name) or not FIELD_VALUE.fullmatch(value):
            return False
        if name.lower().replace(b"_", b"-") in _NOT_IN_TRAILERS:
            return False
    return True


def response_trailers(trailers: Headers) -> Headers:
    """Return the trailers that every version of HTTP can carry."""
    return [
        (name, value)
        for name, value in trailers
        if TOKEN.fullmatch(name) and FIELD_VALUE.fullmatch(value) and name.lower() not in _REWRITTEN
    ]


def tokens(value: bytes) -> list[bytes]:
    return [token.strip() for token in value.lower().split(b",")]


def split_url(url: bytes) -> tuple[str, bytes, bytes]:
    """Return the URL's scheme, authority and origin-form target."""
    match = _ABSOLUTE.fullmatch(url)
    if not match:
        raise Refused
    return match[1].lower().decode(), match[2], match[3] if match[3].startswith(b"/") else b"/" + match[3]


@lru_cache(maxsize=4096)
def split_authority(authority: bytes) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(authority)
    if not match:
        raise Refused
    try:
        return normal_host((match[1] or match[2]).decode()), int(match[3]) if match[3] else None
    except ValueError:
        raise Refused from None


def _length(value: bytes) -> int:
    digits = value.strip(b" \t")
    if not digits.isdigit() or len(digits) > 18:
        raise Refused(cause="the request's Content-Length is not one number")
    return int(digits)
