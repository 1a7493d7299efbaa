"""Puts a refusal in the form that the request's client will print.

Many clients show only the status of a 403. Those of git, MCP and gRPC print an error only if it comes inside
their own protocol, with the status 200.
"""

import asyncio
import contextlib
import html
from collections.abc import Callable, Sequence
from http import HTTPStatus
from urllib.parse import quote

import msgspec

from ebpf_egress.broker.http.messages import Headers, RequestHead, ResponseHead, json_response

LocalReply = tuple[ResponseHead, bytes]

# A JSON-RPC error must repeat its request's id, so a refusal waits this long for this much of the body.
CALL_SECONDS = 5
CALL_BYTES = 1 << 20
PUSH_SECONDS = 120
JSON_RPC_ERROR = -32003  # This is in the range that JSON-RPC 2.0 leaves to servers.
GRPC_PERMISSION_DENIED, GRPC_UNAVAILABLE = b"7", b"14"
GIT_ERROR_BAND = b"\x03"
_PAGE = """<!doctype html>
<meta charset="utf-8">
<title>Refused by ebpf-egress</title>
<h1>Refused by ebpf-egress</h1>
<p>{message}</p>
<p>Run: <code>{run_id}</code></p>
"""


class _RefusalDocument(msgspec.Struct):
    error: str
    reason: str
    message: str
    run_id: str


class _JsonRpcCall(msgspec.Struct):
    id: int | str | None = None


def in_protocol(request: RequestHead, reply: LocalReply, body: bytes = b"") -> LocalReply:
    """Give the broker's JSON refusal in the protocol of the request, whose body is `body`."""
    status, fields = reply[0].status, request.fields
    said = msgspec.json.decode(reply[1], type=_RefusalDocument)
    kind, agent = fields.get(b"content-type", b"").lower(), fields.get(b"user-agent", b"")
    denied = status == HTTPStatus.FORBIDDEN
    if kind.startswith(b"application/grpc"):
        code = GRPC_PERMISSION_DENIED if denied else GRPC_UNAVAILABLE
        trailers = [(b"grpc-status", code), (b"grpc-message", quote(said.message, " ,;:()'").encode())]
        response, _ = _reply(200, kind, b"", trailers)
        response.bodyless = True  # gRPC calls this a Trailers-Only response.
        return response, b""
    if kind == b"application/x-git-receive-pack-request":
        packet = _pkt_line(GIT_ERROR_BAND + said.message.encode() + b"\n")
        return _reply(200, b"application/x-git-receive-pack-result", packet)
    if kind == b"application/x-git-upload-pack-request":
        packet = _pkt_line(b"ERR " + said.message.encode() + b"\n")
        return _reply(200, b"application/x-git-upload-pack-result", packet)
    if b"/info/refs?service=git-" in request.target:
        return _reply(status, b"text/plain; charset=utf-8", said.message.encode() + b"\n")
    if _is_mcp(request) and (errors := _json_rpc_errors(body, said)):
        return _reply(200, b"application/json", errors)
    if b"x-amz-date" in fields or b"Botocore/" in agent:
        return _aws(request, reply, said, b"AccessDenied" if denied else b"ServiceUnavailable")
    if fields.get(b"accept", b"").startswith(b"text/html") and agent.startswith(b"Mozilla/"):
        page = _PAGE.format(message=html.escape(said.message), run_id=html.escape(said.run_id))
        return _reply(status, b"text/html; charset=utf-8", page.encode())
    if b"OpenAI/" in agent:  # These SDKs print nothing but what is under `error`.
        error = {"message": said.message, "type": said.error, "code": said.reason}
        return json_response(status, reply[0].phrase, {**msgspec.json.decode(reply[1]), "error": error})
    return reply


class PendingRefusal:
    """Sends one refusal, after gathering the request's body if the reply depends on it."""

    def __init__(
        self,
        request: RequestHead,
        pieces: Sequence[bytes],
        ended: bool,
        stream: Callable[[bytes], None] | None = None,
    ) -> None:
        """`pieces` are the start of the body, and `ended` says that they are all of it.

        A client of MCP's older transport reads answers only from the event stream that `stream` writes to.
        """
        self._request, self._stream = request, stream
        # git reads no answer until it has sent its packfile, and hangs after an early one.
        self._drains = request.fields.get(b"content-type") == b"application/x-git-receive-pack-request"
        self._body = bytearray()
        self._cut_short = False
        self._send: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.wants_body = (_is_mcp(request) or bool(stream) or self._drains) and (
            ended or b"expect" not in request.fields
        )
        for piece in pieces:
            self.add(piece)
        self.wants_body &= not ended

    def add(self, piece: bytes) -> None:
        if self._drains:
            return
        if self.wants_body and len(self._body) + len(piece) <= CALL_BYTES:
            self._body += piece
        else:
            self.end()

    def end(self) -> None:
        """No more of the body will come."""
        self.wants_body = False
        if self._timer:
            self._timer.cancel()
        send, self._send = self._send, None
        if send:
            send()

    def send(self, reply: LocalReply, write: Callable[[ResponseHead, bytes], None]) -> None:
        self._send = lambda: write(*self._worded(reply))
        if self.wants_body:
            self._timer = asyncio.get_running_loop().call_later(
                PUSH_SECONDS if self._drains else CALL_SECONDS, self._give_up
            )
        else:
            self.end()

    def _give_up(self) -> None:
        self._cut_short = True
        self.end()

    def _worded(self, reply: LocalReply) -> LocalReply:
        if self._drains and self._cut_short:
            return reply  # Only a status stops git now.
        said = msgspec.json.decode(reply[1], type=_RefusalDocument)
        if self._stream and (errors := _json_rpc_errors(bytes(self._body), said)):
            self._stream(b"event: message\ndata: %s\n\n" % errors)
            return _reply(202, b"application/json", reply[1])
        return in_protocol(self._request, reply, bytes(self._body))


def _is_mcp(request: RequestHead) -> bool:
    """Recognise the streamable HTTP transport, whose every POST must accept both of these types."""
    accepted = request.fields.get(b"accept", b"")
    return request.method == "POST" and b"text/event-stream" in accepted and b"application/json" in accepted


def _json_rpc_errors(body: bytes, said: _RefusalDocument) -> bytes | None:
    """Answer each call in the body. A notification has no id, so only a status can refuse it."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        sent = msgspec.json.decode(body, type=_JsonRpcCall | list[_JsonRpcCall])
        error = {"code": JSON_RPC_ERROR, "message": said.message, "data": said}
        calls = sent[:100] if isinstance(sent, list) else [sent]
        answers = [{"jsonrpc": "2.0", "id": call.id, "error": error} for call in calls if call.id is not None]
        if answers and b'"jsonrpc"' in body:
            return msgspec.json.encode(answers if isinstance(sent, list) else answers[0])
    return None


def _aws(request: RequestHead, reply: LocalReply, said: _RefusalDocument, code: bytes) -> LocalReply:
    """S3 and the query APIs each have an error in XML. The others read `message`, and a header."""
    status, fields = reply[0].status, request.fields
    message = html.escape(said.message, quote=False).encode()
    error = b"<Error><Code>%s</Code><Message>%s</Message></Error>" % (code, message)
    if b"x-amz-content-sha256" in fields or b"x-amz-date" not in fields:
        return _reply(status, b"application/xml", error)
    if fields.get(b"content-type", b"").startswith(b"application/x-www-form-urlencoded"):
        return _reply(status, b"text/xml", b"<ErrorResponse>%s</ErrorResponse>" % error)
    return _reply(status, b"application/json", reply[1], [(b"x-amzn-ErrorType", code)])


def _pkt_line(data: bytes) -> bytes:
    return b"%04x%s" % (len(data) + 4, data)


def _reply(status: int, kind: bytes, body: bytes, more: Headers | None = None) -> LocalReply:
    headers = [
        (b"Content-Type", kind),
        (b"Content-Length", b"%d" % len(body)),
        (b"Cache-Control", b"no-store"),
    ]
    response = ResponseHead(status, HTTPStatus(status).phrase.encode(), headers + (more or []))
    response.headers.append((b"Ebpf-Egress", b"broker"))
    return response, body
