"""Masks a stream of bytes that arrives in pieces. These classes do no I/O.

What is held back is decided by the bytes alone, and never by whether they begin a secret. It is the last
unbroken word, up to MASK_TAIL_BYTES, so a line, an event or a message is sent as soon as it is whole.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ebpf_egress.broker.credentials.limits import MASK_TAIL_BYTES
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.model.reasons import Reason

if TYPE_CHECKING:
    from ebpf_egress.broker.credentials.finder import SecretFinder

Mask = Callable[[bytes], bytes]
"""This returns the same object if there is no secret in it, and otherwise bytes of the same length."""

_FIN, _RESERVED, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80


class StreamMasker(Protocol):
    def feed(self, piece: bytes, flush: bool) -> bytes:
        """Return what may be sent now, or raise `Refused`. With `flush`, nothing is held back."""


class ByteMasker:
    _recent = _held = b""

    def __init__(self, finder: "SecretFinder", mask: Mask) -> None:
        self._finder, self._mask = finder, mask

    def feed(self, piece: bytes, flush: bool) -> bytes:
        recent, held = self._recent, self._held
        data = recent + piece
        keep = 0 if flush else self._last_word(piece)
        masked = self._mask(data)
        if masked is not data:
            overlap = min(len(recent), len(held))
            held, piece = held[: len(held) - overlap], masked[len(recent) - overlap :]
        self._recent = masked[-self._finder.span :]
        ready = held + piece
        if not keep:
            self._held = b""
            return ready
        self._held = ready[-keep:]
        return ready[:-keep]

    def _last_word(self, piece: bytes) -> int:
        for size in (128, MASK_TAIL_BYTES):
            tail = piece[-size:]
            if (at := tail.translate(self._finder.breaks).rfind(1)) >= 0:
                return len(tail) - at - 1
        return min(len(self._held) + len(piece), MASK_TAIL_BYTES)


class MessageMasker:
    """Flushes at the end of each message of gRPC, Connect or an AWS event stream, which has no newline."""

    def __init__(self, masker: ByteMasker, *, has_flags: bool) -> None:
        """With `has_flags`, a message starts with flags and its body's length, and otherwise its own."""
        self._masker, self._has_flags = masker, has_flags
        self._prefix = b""
        self._left = 0

    def feed(self, piece: bytes, flush: bool) -> bytes:
        at, size = 0, 4 + self._has_flags
        while at < len(piece):
            if self._left:
                step = min(self._left, len(piece) - at)
                self._left -= step
            else:
                step = size - len(self._prefix)
                self._prefix += piece[at : at + step]
                if len(self._prefix) == size:
                    self._begin()
            at += step
        return self._masker.feed(piece, flush or not (self._left or self._prefix))

    def _begin(self) -> None:
        prefix, self._prefix = self._prefix, b""
        if self._has_flags and prefix[0] & 1:  # It is compressed, although the request ruled that out.
            raise Refused(Reason.RESPONSE_UNREADABLE)
        length = int.from_bytes(prefix[-4:])
        self._left = length if self._has_flags else max(0, length - 4)


class WebSocketMasker:
    """Masks each message that a server sends (RFC 6455). A fragmented one may be cut at other places."""

    def __init__(self, finder: "SecretFinder", mask: Mask) -> None:
        self._messages, self._mask = ByteMasker(finder, mask), mask
        self._buffer = b""
        self._left: int | None = None  # This is None between frames.
        self._is_final = self._is_fragment = False
        self._opcode = 0  # The next fragment that is sent has this one.

    def feed(self, piece: bytes, flush: bool) -> bytes:
        data, at = self._buffer + piece, 0
        out: list[bytes] = []
        while True:
            if self._left is None:
                if not (size := self._begin(data, at, out)):
                    break
                at += size
                continue
            payload = data[at : at + self._left]
            at += len(payload)
            left = self._left - len(payload)
            ends = self._is_final and not left
            ready = self._messages.feed(payload, ends)
            if self._is_fragment and (ready or ends):
                out.append(_frame_head(self._opcode | (_FIN if ends else 0), len(ready)))
                self._opcode = 0
            out.append(ready)
            self._left = left or None
            if left:
                break
        self._buffer = data[at:]
        return b"".join(out)

    def _begin(self, data: bytes, at: int, out: list[bytes]) -> int:
        """Read a frame's head, or the whole of a control frame. Return its size, or 0 if more must come."""
        if len(data) - at < 2:
            return 0
        first, length = data[at], data[at + 1]
        if first & _RESERVED or length & _MASKED or (first & _CONTROL and length > 125):
            raise Refused(Reason.RESPONSE_UNREADABLE)
        size = 2 + (length if first & _CONTROL else {126: 2, 127: 8}.get(length, 0))
        head = data[at : at + size]
        if len(head) < size:
            return 0
        if first & _CONTROL:
            out.append(head[:2] + self._mask(head[2:]))
            return size
        self._left = int.from_bytes(head[2:]) if size > 2 else length
        opcode, self._is_final = first & ~_FIN, bool(first & _FIN)
        self._is_fragment = not (opcode and self._is_final)
        if not self._is_fragment:
            out.append(head)
        elif opcode:
            self._opcode = opcode
        return size


def _frame_head(first: int, length: int) -> bytes:
    if length < 126:
        return bytes((first, length))
    marker, size = (126, 2) if length < 1 << 16 else (127, 8)
    return bytes((first, marker)) + length.to_bytes(size)
