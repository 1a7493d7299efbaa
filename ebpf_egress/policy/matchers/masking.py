"""Masks secrets for `redact: [secrets]`. A JSON or form-encoded body stays well formed."""

import re
from collections.abc import Sequence

from ebpf_egress.policy.matchers.secrets import AWS_SECRET, SHAPES, SHORTEST_VALUE, holds_secret

MASK = b"REDACTED"

# A key runs from its first line, over long runs of base64 with little between them, to its last line.
# What lies between may be line numbers and escapes, but never a quote, which could end a JSON string.
_BETWEEN = rb'(?:(?!-----END)(?:[^"\\]|\\.)){0,120}?'
_SPACE = rb"(?:[ +]|%20)"
_KEY_LABEL = _SPACE + rb"(?:[A-Z0-9]|" + _SPACE + rb"){0,30}PRIVATE" + _SPACE + rb"KEY(?: BLOCK)?(?:-----)?"
_KEY_LINES = b"(?:" + _BETWEEN + rb"(?:[A-Za-z0-9+/=]|\\/|%2[BFbf]|%3[Dd]){20,}+){0,400}+"
_PEM_KEY = re.compile(
    b"-----BEGIN" + _KEY_LABEL + _KEY_LINES + b"(?:" + _BETWEEN + b"-----END" + _KEY_LABEL + b")?", re.DOTALL
)
_PUTTY_KEY = re.compile(b"PuTTY-User-Key-File-[23]" + _KEY_LINES, re.DOTALL)
_TOKEN = re.compile(b"(?:" + SHAPES.pattern + rb")(?:[\w-]|\.[\w-])*", re.VERBOSE)
# An escape that is no part of a word is matched by itself, so that no word starts inside it.
_ESCAPED = rb"\\u00(?:2[b-fB-F]|[3467][0-9a-fA-F]|5[0-9aAfF])|\\/"
_WORD = re.compile(rb"((?:[\w+/.%~-]|" + _ESCAPED + rb"){12,}+=*)|\\u[0-9a-fA-F]{4}|\\.", re.DOTALL)
_CHUNK_BYTES = 16 * 1024


def masked(data: bytes, values: Sequence[bytes]) -> tuple[bytes, int]:
    """Return the data with its secrets masked, and their number. One that is well disguised may remain."""
    original = data
    for value in values:
        if len(value) >= SHORTEST_VALUE:
            data = data.replace(value, MASK)
    data = _PUTTY_KEY.sub(MASK, _PEM_KEY.sub(MASK, data))

    def mask_word(match: re.Match[bytes]) -> bytes:
        if not match[1]:
            return match[0]
        word = _TOKEN.sub(MASK, match[1])
        return MASK if holds_secret(word, values) else word

    def mask_group(match: re.Match[bytes]) -> bytes:
        return match[0].removesuffix(match["secret"]) + MASK

    chunks, start = [], 0
    while start < len(data):
        end = _chunk_end(data, start)
        chunk = data[start:end]
        if holds_secret(chunk, values):
            chunk = _WORD.sub(mask_word, AWS_SECRET.sub(mask_group, chunk))
        chunks.append(chunk)
        start = end
    data = b"".join(chunks)
    return (original, 0) if data == original else (data, max(1, data.count(MASK) - original.count(MASK)))


def _chunk_end(data: bytes, start: int) -> int:
    """End a chunk at a space, which no word holds, and not between an AWS key's label and its value."""
    end = data.find(b" ", start + _CHUNK_BYTES)
    while end > 0 and any(m.start() < end < m.end() for m in AWS_SECRET.finditer(data, end - 200, end + 200)):
        end = data.find(b" ", end + 1)
    return len(data) if end < 0 else end
