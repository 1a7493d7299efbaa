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
_BLANK = ". \t\r\n"
_ENCODED_SLASH = "%2F"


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
        if any("*" in part and part != "*" for part in segment.split(_ENCODED_SLASH)):
            raise ValueError('"*" in a path must be a whole segment, or a whole part of one as in acme%2F*')
        if _depth(segment) < 1:
            raise ValueError('a path cannot have an empty, "." or ".." segment')
    return segments


def spell(segments: Segments) -> str:
    return "/" + "/".join(segments)


def folded(segments: Segments) -> Segments:
    """Put the letters of a path in lower case. Its encoded slashes keep their normal spelling."""
    return tuple(segment.lower().replace("%2f", _ENCODED_SLASH) for segment in segments)


def starts_with(segments: Segments, prefix: Segments) -> bool:
    """Say whether a path starts with a prefix as it is written, with no thought of other readings."""
    return segments[: len(prefix)] == prefix or (
        len(segments) >= len(prefix) and all(map(_matches, prefix, segments))
    )


def stays_within(segments: Segments, prefix: Segments, *, exact: bool = False) -> bool:
    """Say whether a path, or another prefix, is inside this prefix however an origin reads it.

    With `exact`, nothing but one slash may follow the prefix.
    """
    if exact and segments[len(prefix) :] not in ((), ("",)):
        return False
    if not prefix:
        return True
    if not starts_with(segments, prefix):
        return False
    for position, want in enumerate(prefix):
        if "*" in want:
            segment = segments[position]
            is_open_ended = want == "*" and position == len(prefix) - 1 and not exact
            for part in [segment] if want == "*" else segment.split(_ENCODED_SLASH):
                if _depth(part) < 1 or (not is_open_ended and _hides_what_follows(part)):
                    return False
    return _never_climbs_out(segments[len(prefix) :])


def climbs(segments: Segments) -> bool:
    """Say whether some origin would read one of the segments as "..", or as holding that."""
    return any(_depth(segment) < 0 for segment in segments)


def may_enter(segments: Segments, prefix: Segments) -> bool:
    """Say whether any origin could read a path as inside a prefix, in any letter case or encoding."""
    if not climbs(segments):
        return _may_enter(segments, prefix, is_pattern=False, has_more=False)
    # The start that no ".." can remove is certain, and anything may follow it.
    return _may_enter(segments[: _certain_length(segments)], prefix, is_pattern=False, has_more=True)


def may_share(pattern: Segments, prefix: Segments, *, exact: bool) -> bool:
    """Say whether `may_enter` could hold for some path that stays within `pattern`."""
    if not exact and pattern[-1:] == ("*",):
        pattern = pattern[:-1]
    return _may_enter(pattern, prefix, is_pattern=True, has_more=not exact)


def _certain_length(segments: Segments) -> int:
    """Return how many of the first segments no later ".." can remove."""
    kept: list[int] = []
    certain = len(segments)
    for position, segment in enumerate(segments):
        depth = _depth(segment)
        if depth > 0:
            kept.append(position)
        elif depth < 0:
            certain = min(certain, kept[depth] if len(kept) >= -depth else 0)
            del kept[depth:]
    return certain


def _may_enter(segments: Segments, prefix: Segments, *, is_pattern: bool, has_more: bool) -> bool:
    """Follow every reading at once. Each number in `matched` is how much of the prefix one has matched."""
    wanted = [name for segment in prefix for name in _names(segment)]
    matched = {0}
    for segment in segments:
        for number, name in enumerate(_names(segment)):
            if len(wanted) in matched or not matched:
                return bool(matched)
            is_any = is_pattern and name == "*"
            advanced = {n + 1 for n in matched if is_any or _is_named(name, wanted[n], n == len(wanted) - 1)}
            # An origin may drop a blank segment, and may not split a segment at an encoded slash.
            matched = advanced | matched if number or not name else advanced
    return len(wanted) in matched or (has_more and bool(matched))


def _names(segment: str) -> list[str]:
    """Return what is left of each piece of a segment once all that some origin ignores is removed."""
    return [_CUT.split(piece)[0].rstrip(_BLANK).lstrip().upper().casefold() for piece in _pieces(segment)]


def _is_named(name: str, wanted: str, is_last: bool) -> bool:
    """Many frameworks read a suffix on the last segment, as in secrets.json, as a format."""
    return wanted in ("*", name) or (is_last and name.startswith(f"{wanted}."))


def _matches(want: str, have: str) -> bool:
    if want in ("*", have):
        return True
    wanted, parts = want.split(_ENCODED_SLASH), have.split(_ENCODED_SLASH)
    return len(wanted) == len(parts) and all(w in ("*", p) for w, p in zip(wanted, parts, strict=True))


def _never_climbs_out(segments: Segments) -> bool:
    depth = 0
    for segment in segments:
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
    names = [piece for piece in pieces if piece.strip(_BLANK)]
    levels = sum(piece.count(".") > 1 for piece in pieces if not piece.strip(_BLANK))
    return -levels if levels else int(bool(names))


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
