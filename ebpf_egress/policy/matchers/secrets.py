"""The matcher for `forbid: [secrets]`. It finds private keys, well-known tokens and injected credentials."""

import binascii
import re
from collections.abc import Iterator, Sequence
from typing import ClassVar
from urllib.parse import unquote_to_bytes

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.matchers.files import is_compressed
from ebpf_egress.policy.matchers.protocol import RequestContent

SHORTEST_VALUE = 6
SHAPES = re.compile(
    rb"""
      -----BEGIN[ +][A-Z0-9 +]{0,30}PRIVATE[ +]KEY
    | PuTTY-User-Key-File-[23]
    | AGE-SECRET-KEY-1[A-Z0-9]{58}
    | AIza[\w-]{35}(?![\w-])
    | ya29\.[\w-]{30}
    | gh[pousr]_[A-Za-z0-9]{36} | github_pat_\w{40}
    | glpat-[\w-]{20}
    | xox[abeprs]-[0-9]+-[A-Za-z0-9-]{10}
    | sk_live_[A-Za-z0-9]{20} | rk_live_[A-Za-z0-9]{20}
    | sk-(?<![A-Za-z0-9]sk-)(?:(?:ant|proj|svcacct|admin)-[\w-]{20}|[A-Za-z0-9]{32})
    | npm_[A-Za-z0-9]{36}
    | pypi-AgE[\w-]{40}
    | hf_[A-Za-z]{34}
    | hvs\.[\w-]{24}
    | SG\.[\w-]{22}\.[\w-]{43}
    | eyJ[\w-]{8,512}\.eyJ(?!zdWIiOiIxMjM0NTY3ODkwIi)[\w-]{8}  # The example on jwt.io has this subject.
    """,
    re.VERBOSE,
)
# An AWS key id only identifies a key. The secret has no shape of its own, so it is known by its label or by
# the id before it. Those in AWS's documentation have EXAMPLE in them.
AWS_SECRET = re.compile(
    rb"""
    (?: (?:_ACCESS_KEY|_access_key|AccessKey)[\\"'\s:=>]{1,16} | A[KS]IA[A-Z0-9]{16}[\s\S]{1,80}? )
    (?: (?<![A-Za-z0-9+/\\]) | (?<=\\[nrt]) )
    (?P<secret> (?![\w+/]{0,33}EXAMPLE) (?=[a-z0-9+/]*[A-Z]) [A-Za-z0-9+/]{40} ) (?![A-Za-z0-9+/])
    """,
    re.VERBOSE,
)
_AWS_MARKS = (b"_ACCESS_KEY", b"_access_key", b"AccessKey", b"AKIA", b"ASIA")
_TO_THE_END = re.compile(b"(?:" + SHAPES.pattern + b")[^/]*", re.VERBOSE)
_JSON_ESCAPE = re.compile(rb"\\u00([0-7][0-9A-Fa-f])")
# NUL stands in for an escaped backslash, so that it starts no other escape.
_SHORT_ESCAPES = {b"\\\\": b"\0", b"\\n": b" ", b"\\r": b" ", b"\\t": b" ", b'\\"': b'"', b"\\/": b"/"}
# In these paths the secret has no shape of its own: a Telegram bot's, and the webhooks of chat services.
_SECRET_IN_PATH = re.compile(
    rb"""/(?:
      (bot)[0-9]+(?::|%3[Aa])[^/]+
    | ((?:services|workflows|triggers)/)[TE][A-Z0-9]+/[A-Z0-9]+/.+
    | (webhooks/[0-9]{15,}/)[^/]+
    | (IncomingWebhook/).+
    | (hooks?/)(?:[a-z0-9]{26}|[A-Za-z0-9]{17,24}/[A-Za-z0-9]{48}|[0-9a-f-]{36})$
    | (hooks/catch/[0-9]+/)[^/]+
    )""",
    re.VERBOSE,
)
_BASE64 = re.compile(rb"[A-Za-z0-9+/_-]{12,}")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# A search holds the interpreter's lock, so a big body is searched in overlapping windows.
_WINDOW = 16 * 1024
_LONGEST_SHAPE = 600
_LONGEST_ESCAPE = 6


class SecretsMatcher:
    """Refuses a secret anywhere in a request, and compressed data, in which a secret would go unseen."""

    reads_head: ClassVar[bool] = True
    reads_body: ClassVar[bool] = True

    def refusal(self, content: RequestContent) -> Reason | None:
        if any(holds_secret(data, content.credentials) for data in (content.body, content.other_bytes)):
            return Reason.SECRET_IN_PAYLOAD
        return Reason.PAYLOAD_UNREADABLE if is_compressed(content.body) else None


def holds_secret(data: bytes, values: Sequence[bytes]) -> bool:
    """Search through one layer of percent, JSON and UTF-16 encoding, and then one of base64."""
    needles = [form for value in values if len(value) >= SHORTEST_VALUE for form in _forms(value)]
    overlap = _LONGEST_ESCAPE * max([_LONGEST_SHAPE, *map(len, values)])
    for start in range(0, len(data), _WINDOW):
        for view in _views(data[start : start + _WINDOW + overlap]):
            if SHAPES.search(view) or any(needle in view for needle in needles):
                return True
            if any(mark in view for mark in _AWS_MARKS) and AWS_SECRET.search(view):
                return True
    return False


def redacted(path: bytes, values: Sequence[bytes]) -> bytes:
    """Return the path with each secret masked, so that it can be logged."""
    if match := _SECRET_IN_PATH.search(path):
        path = path[: match.end(match.lastindex or 0)] + b"[secret]" + path[match.end() :]
    if b"%" in path:
        if not holds_secret(path, values):
            return path
        path = unquote_to_bytes(path)
    for value in values:
        if len(value) >= SHORTEST_VALUE:
            path = path.replace(value, b"[secret]")
    return _TO_THE_END.sub(b"[secret]", path)


def _forms(value: bytes) -> Iterator[bytes]:
    yield from (value, value.hex().encode(), value.hex().upper().encode())


def _views(data: bytes) -> Iterator[bytes]:
    yield data
    plain = _unescaped(unquote_to_bytes(data.replace(b"\0", b"")))
    if plain != data:
        yield plain
    runs = [run.translate(_URL_SAFE) for run in _BASE64.findall(plain)]
    # Letters before an encoded value, as in a path, shift base64's groups of four, so each offset is tried.
    for skip in range(4 if runs else 0):
        yield b"".join(binascii.a2b_base64(run[skip:] + _padding(len(run) - skip)) for run in runs)


def _padding(length: int) -> bytes:
    return (b"", b"A==", b"==", b"=")[length % 4]


def _unescaped(data: bytes) -> bytes:
    if b"\\" not in data:
        return data
    for escape, meaning in _SHORT_ESCAPES.items():
        data = data.replace(escape, meaning)
    return _JSON_ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), data).replace(b"\0", b"\\")
