"""Finds secrets in bytes, in each encoding that the secrets classifier knows, and overwrites them.

A secret has several forms: itself, hex and base64. Any character of a form may then be escaped, by percent
or JSON encoding, and the whole may be in UTF-16. Hyperscan finds where a form may be, and only those places
are decoded. Nothing less than a whole form is masked, or an origin that echoes would confirm guesses.
"""

import base64
import html
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from urllib.parse import unquote_to_bytes

import hyperscan

from ebpf_egress.broker.credentials.limits import MASK_TAIL_BYTES

Report = Callable[[str], None]
"""This is called with the name of each credential that is masked."""

_ANCHOR_BYTES = 16
_MOST_PLACES = 256  # With more than this in one piece, all of the piece is decoded.
_LONGEST_ESCAPE = len(r"\u0041".encode("utf-16-le"))
_BLOCK_BYTES = _ANCHOR_BYTES * _LONGEST_ESCAPE  # No encoded anchor is longer.
_STARS = b"\0" + b"*" * 255  # NUL stays, so that UTF-16 stays readable.
_UNESCAPED = re.compile(rb"[0-9A-Za-z]{10,}")
_NULS = re.compile(rb"\0+")
_PERCENT_ESCAPE = re.compile(rb"%[0-9A-Fa-f]{2}")
_JSON_ESCAPE = re.compile(rb"\\(?:u00([0-7][0-9A-Fa-f])|([/\\\"]))")
# Encoders leave letters and digits alone. Where one is escaped, an anchor could be missed.
_ALPHANUMERIC_CODES = (("3", "[0-9]"), ("[46]", "[1-9A-Fa-f]"), ("[57]", "[0-9Aa]"))

_CONTROL = bytes([*range(1, 9), *range(10, 32), 127])
_PUNCTUATION = b' \t"<>[]{},' + bytes(range(128, 256))


class SecretFinder:
    """Use `finder_for`, since compiling takes some milliseconds for each secret."""

    def __init__(self, secrets: tuple[tuple[str, bytes], ...]) -> None:
        self._names = {form: name for name, secret in secrets for form in _forms(secret)}
        self.span = min(_LONGEST_ESCAPE * max(map(len, self._names)), MASK_TAIL_BYTES)
        """No encoded secret is longer than this."""
        is_token = all(secret.translate(None, _PUNCTUATION) == secret for _, secret in secrets)
        breaks = _CONTROL + _PUNCTUATION if is_token else _CONTROL
        self.breaks = bytes(byte in breaks for byte in range(256))
        """This table gives 1 for each byte that no encoded secret can hold."""
        anchors = self._anchors = {_anchor(form) for form in self._names}
        patterns = [p.encode() for gap in ("", r"\x00") for p in _patterns(anchors, gap)]
        self._database = hyperscan.Database()
        self._database.compile(expressions=patterns, ids=list(range(len(patterns))), flags=0)
        self._ends: list[int] = []
        self._on_match = _collector(self._ends)

    def masked(self, report: Report, data: bytes) -> bytes:
        """Return the same object if there is no secret in it, and otherwise bytes of the same length."""
        try:
            self._database.scan(data, self._on_match)
        except hyperscan.ScanTerminated:
            places = [[0, len(data)]]
        else:
            if not self._ends:
                return data
            places = self._places(data)
        self._ends.clear()
        found = [(at + a, at + b, name) for at, to in places for a, b, name in self._find(data[at:to])]
        if not found:
            return data
        result = bytearray(data)
        for start, end, _ in found:
            result[start:end] = data[start:end].translate(_STARS)
        for name in {name for _, _, name in found}:
            report(name)
        return bytes(result)

    def _places(self, data: bytes) -> list[list[int]]:
        """Return the stretches to decode. Most escapes are by chance, and a short look rules those out."""
        places: list[list[int]] = []
        for block in sorted({end // _BLOCK_BYTES for end in self._ends}):
            start, end = block * _BLOCK_BYTES, (block + 1) * _BLOCK_BYTES
            views = _views(data[max(0, start - _BLOCK_BYTES) : end + _BLOCK_BYTES])
            if not any(anchor in view.data for view in views for anchor in self._anchors):
                continue
            if places and start - self.span <= places[-1][1]:
                places[-1][1] = end + self.span
            else:
                places.append([max(0, start - self.span), end + self.span])
        return places

    def _find(self, data: bytes) -> Iterator[tuple[int, int, str]]:
        for view in _views(data):
            for form, name in self._names.items():
                at = view.data.find(form)
                while at >= 0:
                    yield view.origin(at), view.origin(at + len(form) - 1, last=True) + 1, name
                    at = view.data.find(form, at + len(form))


@lru_cache(maxsize=256)
def finder_for(secrets: tuple[tuple[str, bytes], ...]) -> SecretFinder:
    """Each pair is a credential's name and one of its values."""
    return SecretFinder(secrets)


class _DecodedView:
    """These are some bytes with one more layer of escapes undone, which can say where each one came from."""

    def __init__(
        self, data: bytes, source: "tuple[_DecodedView, re.Pattern[bytes], int] | None" = None
    ) -> None:
        self.data = data
        self._source = source
        self._after: list[int] = []  # For each escape, this is the offset here of the byte that follows it,
        self._skipped: list[int] = []  # and this is how much further on that byte is in the source.

    def without(self, escape: re.Pattern[bytes], decoded: bytes, size: int) -> "_DecodedView":
        """Return the view in which each match of `escape` has become `size` bytes."""
        return self if len(decoded) == len(self.data) else _DecodedView(decoded, (self, escape, size))

    def origin(self, offset: int, *, last: bool = False) -> int:
        """Return the offset in the raw bytes of this byte's first byte, or of its last."""
        if self._source is None:
            return offset
        source, escape, size = self._source
        if not self._after:
            self._after, self._skipped = [0], [0]
            for match in escape.finditer(source.data):
                self._skipped.append(self._skipped[-1] + len(match[0]) - size)
                self._after.append(match.end() - self._skipped[-1])
        escapes = bisect_right(self._after, offset + size if last else offset) - 1
        return source.origin(offset + self._skipped[escapes], last=last)


def _views(data: bytes) -> set[_DecodedView]:
    """A secret may itself hold what looks like one kind of escape, so each kind is undone alone too."""
    narrow = _DecodedView(data).without(_NULS, data.translate(None, b"\0"), 0)
    views = {narrow, narrow.without(_PERCENT_ESCAPE, unquote_to_bytes(narrow.data), 1)}
    return views | {view.without(_JSON_ESCAPE, _JSON_ESCAPE.sub(_unescape, view.data), 1) for view in views}


def _collector(ends: list[int]) -> Callable[[int, int, int, int, object], bool]:
    def on_match(_id: int, _start: int, end: int, _flags: int, _context: object) -> bool:
        ends.append(end)
        return len(ends) > _MOST_PLACES

    return on_match


def _forms(secret: bytes) -> Iterator[bytes]:
    text = secret.decode("latin-1")
    yield from (secret, secret.hex().encode(), secret.hex().upper().encode(), secret.replace(b" ", b"+"))
    yield html.escape(text).encode("latin-1")
    yield from (json.dumps(each)[1:-1].encode() for each in (text, secret.decode(errors="replace")))
    # What precedes a secret shifts base64's groups. Each form has the characters that it alone decides.
    for shift, first in enumerate((0, 2, 3)):
        whole = (shift + len(secret)) * 4 // 3
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(shift) + secret)[first:whole]


def _anchor(form: bytes) -> bytes:
    """Choose a stretch that no encoder would escape if there is one, and far from a public prefix.

    A search takes longer where it finds an anchor, so that must be too long to guess.
    """
    longest = max(
        reversed(_UNESCAPED.findall(form)), key=lambda run: min(len(run), _ANCHOR_BYTES), default=form
    )
    return bytes(longest[-_ANCHOR_BYTES:])


def _patterns(anchors: set[bytes], gap: str) -> Iterator[str]:
    """Yield each anchor, and each escape that could hide one. `gap` is what stands between two characters.

    Writing the escapes into the anchors would make them much slower to compile.
    """
    has_punctuation = not all(anchor.isalnum() for anchor in anchors)
    for high, low in [("[0-9A-Fa-f]",) * 2] if has_punctuation else _ALPHANUMERIC_CODES:
        yield gap.join(("%", high, low))
        yield gap.join(("u", "0", "0", high, low))
    if has_punctuation:
        yield gap.join((r"\\", r'[/\\"]'))
    for anchor in anchors:
        yield gap.join(rf"\x{byte:02x}" for byte in anchor)


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else match[2]
