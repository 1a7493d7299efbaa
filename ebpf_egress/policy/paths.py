"""Request paths and the prefixes that rules name.

Origins disagree about paths: some resolve `..`, decode `%2F` (even twice), split at a backslash or cut
`;parameters`. The broker sends a path as the agent wrote it, so it must stay inside a prefix under all of
those readings.
"""

import re
import unicodedata
from urllib.parse import quote, unquote

Segments = tuple[str, ...]

_PLAIN = re.compile(r"[A-Za-z0-9._~!$&'()*+,;=:@/-]*")
_TO_RESPELL = re.compile(r"%[0-9A-Fa-f]{2}|[^A-Za-z0-9._~!$&'()*+,;=:@/-]")
_SUSPECT = re.compile(r"[%;]|\.\.")
_SEPARATOR = re.compile(r"[/\\]")
_CUT = re.compile(r"[;?#\x00]")
_IIS_ESCAPE = re.compile(r"%u([0-9A-Fa-f]{4})")
_OVERLONG_UTF8 = re.compile(r"%C[01]%[0-9A-F]{2}|%E0%80|%F0%80", re.IGNORECASE)
_MAX_DECODINGS = 4


def split(path: str) -> Segments:
    """Split a path into segments, normalising escapes (RFC 3986, 6.2.2) but keeping dot segments."""
    if not _PLAIN.fullmatch(path):
        path = _TO_RESPELL.sub(_respell, path)
    return tuple(path.removeprefix("/").split("/"))


def resolve(segments: Segments) -> Segments:
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    return tuple(kept)


def normal_path(path: str) -> str:
    """Normalise escapes, and remove dot and empty segments. A trailing slash stays."""
    segments = split(path)
    kept = resolve(segments)
    return "/" + "/".join(kept) + ("/" if kept and segments[-1] in ("", ".", "..") else "")


def parse_prefix(path: str) -> Segments:
    segments = split(path.removesuffix("/")) if path != "/" else ()
    for segment in segments:
        if segment == "**":
            raise ValueError('a path is a prefix already; leave out "**"')
        if "*" in segment and segment != "*":
            raise ValueError('"*" in a path must be a whole segment')
        if _depth(segment) < 1:
            raise ValueError('a path cannot have an empty, "." or ".." segment')
    return segments


def _starts_with(segments: Segments, prefix: Segments) -> bool:
    return len(segments) >= len(prefix) and all(
        want in ("*", have) for want, have in zip(prefix, segments, strict=False)
    )


def stays_within(segments: Segments, prefix: Segments) -> bool:
    """Say whether a path, or another prefix, is inside this prefix however an origin reads it."""
    if not prefix:
        return True
    if not _starts_with(segments, prefix):
        return False
    for position, want in enumerate(prefix):
        if want == "*":
            segment = segments[position]
            if _depth(segment) < 1 or (position < len(prefix) - 1 and _hides_what_follows(segment)):
                return False
    depth = 0
    for segment in segments[len(prefix) :]:
        depth += _depth(segment)
        if depth < 0:
            return False
    return True


def _respell(match: re.Match[str]) -> str:
    text = match[0]
    if len(text) == 3:
        return quote(bytes.fromhex(text[1:]), safe="")
    return quote(text, safe="", errors="surrogateescape")


def _hides_what_follows(segment: str) -> bool:
    """Once decoded, a slash would shift the later segments, and "?", "#" or NUL would cut them off."""
    if "%" not in segment:
        return False
    first, *more = _pieces(segment)
    return bool(more) or any(mark in first for mark in "?#\0")


def _depth(segment: str) -> int:
    """Return the least that a segment descends under any reading: 1, 0, or minus the levels it may climb."""
    if not _SUSPECT.search(segment):
        return int(segment not in ("", "."))
    pieces = [_CUT.split(piece)[0] for piece in _pieces(segment)]
    names = [piece for piece in pieces if piece.strip(". \t\r\n")]
    climbs = sum(piece.count(".") > 1 for piece in pieces if not piece.strip(". \t\r\n"))
    return -climbs if climbs else int(bool(names))


def _pieces(segment: str) -> list[str]:
    """Return the segments that this one becomes at an origin that decodes all it can.

    Overlong UTF-8, or too many layers of encoding, is read as the worst case: ".." for each character.
    """
    for _ in range(_MAX_DECODINGS):
        if _OVERLONG_UTF8.search(segment):
            break
        decoded = unquote(_IIS_ESCAPE.sub(lambda match: chr(int(match[1], 16)), segment))
        decoded = unicodedata.normalize("NFKC", decoded)
        if decoded == segment:
            return _SEPARATOR.split(segment)
        segment = decoded
    return [".."] * len(segment)
