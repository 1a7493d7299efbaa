"""Parses and writes HTTP/1.1, without I/O. llhttp checks the syntax; every message is written afresh."""

import re

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from ebpf_egress.broker.http.lenient import LenientChunks, malformed, well_formed
from ebpf_egress.broker.http.messages import (
    METHOD,
    TARGET,
    Headers,
    Refused,
    RequestHead,
    ResponseHead,
    tokens,
)
from ebpf_egress.broker.limits import HEAD_BYTES, REPEATED_HEAD_BYTES

BLANK_LINE = b"\r\n\r\n"
_REQUEST_LINE = re.compile(rb"(%b) (%b) (HTTP/1\.[01])\r\n" % (METHOD.pattern, TARGET.pattern))
_START = re.compile(rb"\r?$|" + METHOD.pattern + rb"(?: |$)")
_RESPONSE_HEAD_END = re.compile(rb"\n\r?\n")
_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


class _MessageReader:
    """Gives a message's head, then its body, and never reads into the next message.

    llhttp cannot be paused from Python, so it is fed one head, or one stretch of chunks, at a time.
    """

    def __init__(self) -> None:
        self.buffer = b""
        self.keep_alive = True
        self.complete = True
        """The body has been read to its end."""
        self.trailers: Headers = []
        self._headers: Headers = []
        self._searched = 0
        self._remaining = 0
        self._chunks: _ChunkedDecoder | LenientChunks | None = None

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def read_body(self) -> bytes:
        """Return as much of the body as has arrived."""
        if self._chunks:
            piece, self.buffer = self._chunks.read(self.buffer)
            self.complete, self.trailers = self._chunks.complete, self._chunks.trailers
            return piece
        piece, self.buffer = self.buffer[: self._remaining], self.buffer[self._remaining :]
        self._remaining -= len(piece)
        self.complete = not self._remaining
        return piece

    def _take_head(self, end: int) -> bytes:
        head, self.buffer = self.buffer[:end], self.buffer[end:]
        self._searched = 0
        return head

    def _new_chunks(self) -> "_ChunkedDecoder | LenientChunks":
        return _ChunkedDecoder()

    def _expect_body(self, length: int | None) -> None:
        self._chunks = self._new_chunks() if length is None else None
        self._remaining = length or 0
        self.complete = length == 0
        self.trailers = []


class _ChunkedDecoder:
    def __init__(self) -> None:
        self.complete = False
        self.trailers: Headers = []
        self._pieces: list[bytes] = []
        self._tail = b""
        self._framing = 0
        self._parser: HttpRequestParser | None = HttpRequestParser(self)
        self._parser.feed_data(_CHUNKED_HEAD)
        self.trailers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.trailers.append((name, value))

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._framing = 0

    def on_message_complete(self) -> None:
        self.complete = True
        self._parser = None

    def read(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the body's bytes in `data`, and what follows the body, which ends at a blank line."""
        at = 0
        while self._parser and at < len(data):
            straddling = (self._tail + data[at : at + 3]).find(BLANK_LINE)
            if straddling >= 0:
                end = at + straddling + 4 - len(self._tail)
            else:
                found = data.find(BLANK_LINE, at)
                end = len(data) if found < 0 else found + 4
            self._framing += end - at
            try:
                self._parser.feed_data(memoryview(data)[at:end])
            except (HttpParserError, HttpParserUpgrade):
                raise Refused from None
            if self._framing > HEAD_BYTES:
                raise Refused
            self._tail = (self._tail + data[max(at, end - 3) : end])[-3:]
            at = end
        piece = b"".join(self._pieces)
        self._pieces.clear()
        return piece, data[at:]


class RequestReader(_MessageReader):
    def __init__(self, scheme: str, port: int) -> None:
        super().__init__()
        self.is_http10 = False
        """The request is HTTP/1.0."""
        self._scheme = scheme
        self._port = port
        self._parser = HttpRequestParser(self)
        # A client repeats its version and headers from one URL to the next. These bytes gave `_headers`.
        self._last_parsed = b""

    def on_headers_complete(self) -> None:
        self.keep_alive = self._parser.should_keep_alive()

    def read_head(self) -> RequestHead | None:
        if self.buffer.startswith(b"\r\n"):
            self.buffer = self.buffer.lstrip(b"\r\n")
            self._searched = 0
        end = self.buffer.find(BLANK_LINE, self._searched, HEAD_BYTES)
        if end < 0:
            if len(self.buffer) >= HEAD_BYTES:
                raise Refused(cause=f"the request's head is over {HEAD_BYTES // 1024} KiB")
            if self.buffer.find(b"\n\n", self._searched) >= 0 or not _START.match(self.buffer):
                raise Refused(cause="it is not an HTTP/1.1 request with CRLF line ends")
            self._searched = max(0, len(self.buffer) - 3)
            return None
        head = self._take_head(end + 4)
        line = _REQUEST_LINE.match(head)
        if not line:
            raise Refused(cause="the request line is not METHOD TARGET HTTP/1.1")
        method, target, version = line.groups()
        after_target = head[line.start(3) :]
        if after_target != self._last_parsed:
            self._parse(after_target)
        self.is_http10 = version == b"HTTP/1.0"
        request = RequestHead(self._scheme, self._port, method.decode(), target, self._headers)
        fields = request.fields
        if b"transfer-encoding" in fields:
            if (
                self.is_http10
                or request.states_length
                or tokens(fields[b"transfer-encoding"]) != [b"chunked"]
            ):
                raise Refused(cause="the request's Transfer-Encoding leaves its length in doubt")
            request.length = None
        if b"upgrade" in fields and method == b"GET" and request.length == 0 and not self.is_http10:
            # Any other upgrade is declined, as a server may: it would carry requests that nobody judges.
            asked = b"upgrade" in tokens(fields.get(b"connection", b""))
            request.websocket = asked and b"websocket" in tokens(fields[b"upgrade"])
        if request.length != 0:
            self._parser = HttpRequestParser(self)
        elif self.keep_alive and b"upgrade" not in fields and len(after_target) <= REPEATED_HEAD_BYTES:
            self._last_parsed = after_target
        self._expect_body(request.length)
        return request

    def _parse(self, after_target: bytes) -> None:
        self._headers, self._last_parsed = [], b""
        try:
            # llhttp knows only a list of methods, and refuses the UTF-8 that curl leaves in a query.
            self._parser.feed_data(b"GET / " + after_target)
        except HttpParserUpgrade:
            pass
        except HttpParserError as error:
            raise Refused(cause=f"the request's head: {error}") from None


class ResponseReader(_MessageReader):
    """It accepts what curl does, unless the body's length is ambiguous."""

    def __init__(self) -> None:
        super().__init__()
        self.until_close = False
        self._phrase = b""

    def on_status(self, phrase: bytes) -> None:
        self._phrase += phrase

    def read_head(self, method: str) -> ResponseHead | None:
        end = _RESPONSE_HEAD_END.search(self.buffer, self._searched, HEAD_BYTES)
        if end is None:
            if len(self.buffer) >= HEAD_BYTES:
                raise malformed(f"the response's head is over {HEAD_BYTES // 1024} KiB")
            if not b"HTTP/".startswith(self.buffer[:5]):
                raise malformed("the response is not HTTP")
            self._searched = max(0, len(self.buffer) - 2)
            return None
        head = self._take_head(end.end())
        response = self._parsed(head) or self._parsed(well_formed(head))
        if response is None:
            raise malformed("the response's head cannot be parsed")
        status, fields = response.status, response.fields
        options = fields.get(b"connection", b"").lower()
        self.keep_alive = b"close" not in options if head[7] == ord("1") else b"keep-alive" in options
        if status < 200 or status in (204, 304) or method == "HEAD":
            self._expect_body(0)
        elif b"transfer-encoding" in fields:
            self._expect_body(None)
        elif b"content-length" in fields:
            self._expect_body(int(fields[b"content-length"]))
        else:
            self.until_close, self.keep_alive = True, False
            self._expect_body(1 << 62)
        response.bodyless = self.complete
        return response

    def _new_chunks(self) -> LenientChunks:
        return LenientChunks()

    def _parsed(self, head: bytes) -> ResponseHead | None:
        """Return None unless the head is well formed, with one plain way to tell the body's length."""
        self._phrase, self._headers = b"", []
        parser = HttpResponseParser(self)
        try:
            parser.feed_data(head)
        except HttpParserUpgrade:
            pass
        except HttpParserError:
            return None
        status, phrase = parser.get_status_code(), self._phrase
        if status < 100 or not head.startswith(b"HTTP/1.") or b"\n" in phrase or b"\r" in phrase:
            return None
        response = ResponseHead(status, phrase, self._headers)
        if b"transfer-encoding" in response.fields:
            codings = [value for name, value in self._headers if name.lower() == b"transfer-encoding"]
            if codings != [b"chunked"] or b"content-length" in response.fields:
                return None
        return response if head.endswith(BLANK_LINE) else None


def request_head(request: RequestHead) -> bytes:
    lines = [b"%b %b HTTP/1.1\r\nHost: %b" % (request.method.encode(), request.target, request.authority)]
    lines += map(b": ".join, request.headers)
    if request.length is None:
        lines.append(b"Transfer-Encoding: chunked")
    elif request.length or request.states_length:
        lines.append(b"Content-Length: %d" % request.length)
    if request.websocket:
        lines.append(b"Connection: Upgrade\r\nUpgrade: websocket")
    elif b"te" in request.fields:
        lines.append(b"Connection: TE")
    lines.append(b"\r\n")
    return b"\r\n".join(lines)


def response_head(response: ResponseHead, framing: bytes = b"") -> bytes:
    """Serialize a response's head. `framing` holds further header lines, each with its CRLF."""
    status = b"HTTP/1.1 %d %b" % (response.status, response.phrase)
    return b"\r\n".join([status, *map(b": ".join, response.headers), framing + b"\r\n"])


def chunk(piece: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(piece), piece)


def chunk_size(piece: bytes) -> int:
    return len(piece) + len(b"%x\r\n\r\n" % len(piece))


def last_chunk(trailers: Headers) -> bytes:
    return b"\r\n".join([b"0", *map(b": ".join, trailers), b"\r\n"])
