"""Reads the commands at the start of a git push, as gitprotocol-pack(5) lays them out."""

import re
import zlib

from ebpf_egress.policy.matchers.messages import UnreadableMessage

MAX_COMMAND_BYTES = 256 << 10
# git sends a push with no commands before a large one, to learn whether it must authenticate.
PROBE = "push"

_LENGTH = re.compile(rb"[0-9a-fA-F]{4}")
_OID = rb"(?:[0-9a-f]{40}|[0-9a-f]{64})"
_SHALLOW = re.compile(rb"shallow " + _OID)
_COMMAND = re.compile(_OID + rb" (" + _OID + rb") (refs/[^\0]{1,1024})(?:\0([ -~]*))?")
_BAD_REF = re.compile(r"[\x00-\x20\x7f~^:?*[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[/.]$")


class PushReader:
    """Takes a push piece by piece, and stops before its packfile."""

    def __init__(self, content_encoding: bytes = b"") -> None:
        self._coding = content_encoding.strip().lower()
        self._gzip = zlib.decompressobj(zlib.MAX_WBITS | 16) if self._coding in (b"gzip", b"x-gzip") else None
        self._unread = bytearray()
        self._received = self._decoded = 0
        self._operations: list[str] = []
        self._has_options = self._in_options = False

    def feed(self, piece: bytes) -> tuple[str, ...] | None:
        """Return the push's operations once they are all known, and None while more is needed."""
        self._unread += self._decode(piece)
        while (line := self._line()) is not None:
            if line:
                self._read(line[4:].removesuffix(b"\n"))
            elif self._has_options and not self._in_options:
                self._in_options = True
            else:
                return tuple(self._operations) or (PROBE,)
        if max(self._received, self._decoded) >= MAX_COMMAND_BYTES:
            raise UnreadableMessage("the push has too many commands")
        return None

    def _decode(self, piece: bytes) -> bytes:
        piece = piece[: MAX_COMMAND_BYTES - self._received]
        self._received += len(piece)
        if self._gzip:
            try:
                piece = self._gzip.decompress(piece, MAX_COMMAND_BYTES - self._decoded)
            except zlib.error:
                raise UnreadableMessage("it is not gzip") from None
        elif self._coding not in (b"", b"identity"):
            raise UnreadableMessage("a push is plain or gzip")
        self._decoded += len(piece)
        return piece

    def _line(self) -> bytes | None:
        """Take one pkt-line with its length. A flush-pkt gives no bytes, and an incomplete line None."""
        if len(self._unread) < 4:
            return None
        if not _LENGTH.fullmatch(self._unread[:4]) or 0 < (length := int(self._unread[:4], 16)) <= 4:
            raise UnreadableMessage("it is not a pkt-line")
        if len(self._unread) < length:
            return None
        line = bytes(self._unread[:length])
        del self._unread[: length or 4]
        return line

    def _read(self, line: bytes) -> None:
        if self._in_options:
            self._operations.append(f"push-option {_text(line)}")
        elif command := _COMMAND.fullmatch(line):
            new, ref, capabilities = command[1], _text(command[2]), command[3] or b""
            if _BAD_REF.search(ref):
                raise UnreadableMessage("a ref's name is invalid")
            # git takes capabilities from any command, and some servers search them as plain text.
            self._has_options |= b"push-options" in capabilities
            self._operations.append(f"push {ref}" if new.strip(b"0") else f"delete {ref}")
        elif line.startswith(b"push-cert"):
            raise UnreadableMessage("a signed push is not read")
        elif not _SHALLOW.fullmatch(line):
            raise UnreadableMessage("it is not a command")


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise UnreadableMessage("it is not UTF-8") from None
