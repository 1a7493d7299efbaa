"""Reads the server name (SNI) from a TLS ClientHello, without I/O."""

from enum import Enum
from typing import NamedTuple

from ebpf_egress.broker.limits import HELLO_BYTES
from ebpf_egress.model.reasons import Reason

HANDSHAKE = 22
CLIENT_HELLO = 1
SERVER_NAME = 0
RECORD_BYTES = 16384
NAME_BYTES = 255


class HelloState(Enum):
    PARSED = "parsed"
    INCOMPLETE = "incomplete"
    INVALID = "invalid"


class ClientHello(NamedTuple):
    state: HelloState
    name: str | None = None
    """This is the SNI, if any, in lower case, without one trailing dot, and decoded as Latin-1."""
    reason: Reason = Reason.ALLOWED
    """This says why an invalid ClientHello was refused."""
    wanted: int = 0
    """Parsing an incomplete ClientHello again is pointless until the stream is this long."""


NOT_TLS = ClientHello(HelloState.INVALID, reason=Reason.NOT_TLS)
TOO_LONG = ClientHello(HelloState.INVALID, reason=Reason.HELLO_TOO_LONG)


def read_hello(stream: bytes) -> ClientHello:
    """Parse a connection's first bytes. What follows the ClientHello is ignored.

    It may span any number of records. Counting its own 4-byte header but not the records' headers, it may
    take HELLO_BYTES.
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
                    return ClientHello(HelloState.PARSED, _server_name(bytes(message[4:size])))
                except ValueError:
                    return NOT_TLS
    return ClientHello(
        HelloState.INCOMPLETE, wanted=len(stream) + (size - len(message) if len(message) >= 4 else 1)
    )


def _server_name(body: bytes) -> str | None:
    # Skip the version and the random, then the session id, the cipher suites and the compression methods.
    _, at = _vector(body, 2 + 32, 1)
    _, at = _vector(body, at, 2)
    _, at = _vector(body, at, 1)
    if at == len(body):
        return None
    extensions = _only_vector(body, at)
    name = None
    at = 0
    while at < len(extensions):
        kind = int.from_bytes(extensions[at : at + 2])
        content, at = _vector(extensions, at + 2, 2)
        if kind == SERVER_NAME:
            # With two names, the origin might use the one that we did not check.
            entries = _only_vector(content, 0)
            if name is not None or entries[:1] != b"\0":
                raise ValueError("a second server_name extension, or an entry that is no host name")
            name = _only_vector(entries, 1)
            if not 0 < len(name) <= NAME_BYTES:
                raise ValueError("no host name is that long")
    return None if name is None else name.lower().removesuffix(b".").decode("latin-1")


def _vector(data: bytes, at: int, width: int) -> tuple[bytes, int]:
    """Return the length-prefixed bytes at `at`, and where they end."""
    end = at + width + int.from_bytes(data[at : at + width])
    if end > len(data):
        raise ValueError("a length runs past its container")
    return data[at + width : end], end


def _only_vector(data: bytes, at: int) -> bytes:
    content, end = _vector(data, at, 2)
    if end != len(data):
        raise ValueError("bytes after the last field")
    return content
