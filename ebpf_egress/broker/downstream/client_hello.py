"""Reads the server name from a TLS ClientHello. Pure: bytes in, verdict out."""

from enum import Enum
from typing import NamedTuple

from ebpf_egress.broker.limits import HELLO_BYTES
from ebpf_egress.model.reasons import Reason

HANDSHAKE = 22
CLIENT_HELLO = 1
SERVER_NAME = 0
RECORD_BYTES = 16384
NAME_BYTES = 255


class State(Enum):
    PARSED = "parsed"
    INCOMPLETE = "incomplete"
    INVALID = "invalid"


class Hello(NamedTuple):
    state: State
    name: str | None = None
    """Of a parsed hello that has one: in lower case, less one trailing dot, a character for each byte."""
    reason: Reason = Reason.ALLOWED
    """Why it is invalid."""
    wanted: int = 0
    """Of an incomplete one: reading again is pointless until the stream is this long."""


NOT_TLS = Hello(State.INVALID, reason=Reason.NOT_TLS)
TOO_LONG = Hello(State.INVALID, reason=Reason.HELLO_TOO_LONG)


def read_hello(stream: bytes) -> Hello:
    """Judge a connection's first bytes. What follows the hello is ignored.

    The hello may span any number of records. With its own 4-byte header, but not theirs, it may take
    HELLO_BYTES.
    """
    message = bytearray()
    size = 4
    at = 0
    while True:
        header = stream[at : at + 5]
        if header[:1] not in (b"", bytes([HANDSHAKE])) or header[1:2] not in (b"", b"\x03"):
            return NOT_TLS
        if len(header) < 5:
            break
        length = int.from_bytes(header[3:])
        if not 0 < length <= RECORD_BYTES:
            return NOT_TLS
        message += stream[at + 5 : at + 5 + length]
        at += 5 + length
        if message and message[0] != CLIENT_HELLO:
            return NOT_TLS
        if len(message) >= 4:
            size = 4 + int.from_bytes(message[1:4])
            if size > HELLO_BYTES:
                return TOO_LONG
            if len(message) >= size:
                try:
                    return Hello(State.PARSED, _server_name(bytes(message[4:size])))
                except ValueError:
                    return NOT_TLS
    return Hello(State.INCOMPLETE, wanted=len(stream) + (size - len(message) if len(message) >= 4 else 1))


def _server_name(body: bytes) -> str | None:
    _, at = _vector(body, 2 + 32, 1)  # After the version and the random: the session id,
    _, at = _vector(body, at, 2)  # the cipher suites
    _, at = _vector(body, at, 1)  # and the compression methods.
    if at == len(body):
        return None
    extensions = _only_vector(body, at)
    name = None
    at = 0
    while at < len(extensions):
        kind = int.from_bytes(extensions[at : at + 2])
        content, at = _vector(extensions, at + 2, 2)
        if kind == SERVER_NAME:
            # With two names, the origin might heed the one that we did not check.
            entries = _only_vector(content, 0)
            if name is not None or entries[:1] != b"\0":
                raise ValueError("a second server_name extension, or an entry that is no host name")
            name = _only_vector(entries, 1)
            if not 0 < len(name) <= NAME_BYTES:
                raise ValueError("no host name is that long")
    return None if name is None else name.lower().removesuffix(b".").decode("latin-1")


def _vector(data: bytes, at: int, width: int) -> tuple[bytes, int]:
    """The length-prefixed bytes at `at`, and where they end."""
    end = at + width + int.from_bytes(data[at : at + width])
    if end > len(data):
        raise ValueError("a length runs past its container")
    return data[at + width : end], end


def _only_vector(data: bytes, at: int) -> bytes:
    content, end = _vector(data, at, 2)
    if end != len(data):
        raise ValueError("bytes after the last field")
    return content
