"""Reads responses that clients accept although they are not well formed.

Requests get no such help. A response can, because the agent sees only what the broker writes afresh.
"""

import re

from ebpf_egress.broker.http.messages import TOKEN, Headers, Refused, tokens
from ebpf_egress.broker.limits import HEAD_BYTES
from ebpf_egress.model.reasons import Reason

_STATUS_LINE = re.compile(rb"HTTP/(1\.[01]) +([1-9][0-9]{2})(?:[ \t]+(.*))?")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;.*)?")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0b-\x1f\x7f]")


def malformed(cause: str) -> Refused:
    return Refused(Reason.MALFORMED_RESPONSE, cause)


def well_formed(head: bytes) -> bytes:
    """Mend line ends, folds, stray white space and repeated framing. Refuse a length that is ambiguous."""
    first, *lines = (_CONTROL.sub(b" ", line).strip() for line in _FOLD.sub(b" ", head).split(b"\n"))
    status = _STATUS_LINE.fullmatch(first)
    if not status:
        raise malformed("the response does not begin with an HTTP/1.1 status line")
    kept = [b"HTTP/%b %b %b" % status.groups(b"")]
    framing: dict[bytes, set[bytes]] = {}
    for line in lines:
        name, colon, value = (part.strip() for part in line.partition(b":"))
        if name.lower() == b"content-length":
            numbers = (number.lstrip(b"0") or number[:1] for number in tokens(value))
            framing.setdefault(b"Content-Length", set()).update(numbers)
        elif name.lower() == b"transfer-encoding":
            if codings := set(tokens(value)) - {b"identity", b""}:
                framing.setdefault(b"Transfer-Encoding", set()).update(codings)
        elif colon and TOKEN.fullmatch(name):
            kept.append(b"%b: %b" % (name, value))
    if len(framing) > 1:
        raise malformed("the response has both Content-Length and Transfer-Encoding")
    for name, values in framing.items():
        value = values.pop()
        if name == b"Transfer-Encoding" and (values or value != b"chunked"):
            raise malformed("the response has a transfer coding other than chunked")
        if name == b"Content-Length" and (values or not value.isdigit() or len(value) > 18):
            raise malformed("the response's Content-Length is not one number")
        kept.append(b"%b: %b" % (name, value))
    return b"\r\n".join([*kept, b"\r\n"])


class LenientChunks:
    """Decodes a response's chunks. Unlike llhttp, it takes a bare LF and spaces after a size."""

    def __init__(self) -> None:
        self.complete = False
        self.trailers: Headers = []
        self._remaining = 0
        self._after_data = self._in_trailers = False
        self._trailer_bytes = 0

    def read(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the body's bytes in `data`, and the rest: an unfinished line, or what follows the body."""
        pieces, at = [], 0
        while at < len(data) and not self.complete:
            if self._remaining:
                pieces.append(data[at : at + self._remaining])
                at += len(pieces[-1])
                self._remaining -= len(pieces[-1])
                continue
            end = data.find(b"\n", at)
            if self._trailer_bytes + (len(data) if end < 0 else end) - at > HEAD_BYTES:
                raise malformed("a chunk's size or the trailers of the response have no end")
            if end < 0:
                break
            self._read_line(data[at:end].removesuffix(b"\r"))
            at = end + 1
        return b"".join(pieces), data[at:]

    def _read_line(self, line: bytes) -> None:
        if self._in_trailers:
            self._trailer_bytes += len(line)
            self.complete = not line
            name, colon, value = line.partition(b":")
            if colon:
                self.trailers.append((name.strip(), value.strip()))
        elif self._after_data:
            if line:
                raise malformed("a chunk of the response is longer than its size")
            self._after_data = False
        elif size := _CHUNK_SIZE.fullmatch(line):
            self._remaining = int(size[1], 16)
            self._after_data, self._in_trailers = True, not self._remaining
        else:
            raise malformed("a chunk of the response has no size")
