"""Decompresses a body, up to a ceiling on its size, so that the matchers can read it."""

import zlib
from collections.abc import Callable

import brotli
import zstandard

from ebpf_egress.broker.http.messages import Refused, tokens
from ebpf_egress.broker.inspect.aws_chunked import unframed
from ebpf_egress.broker.limits import HELD_BODY_BYTES
from ebpf_egress.model.reasons import Reason

MAX_CODINGS = 3
MAX_MEMBERS = 64
# zstd's decoder takes no limit on its output. This much input gives 8 MiB at most.
_ZSTD_STEP = 256


def decoded(body: bytes, content_encoding: bytes, ceiling: int) -> bytes:
    """Decompress the body. All of it must decode, since bytes after the stream would be sent unchecked."""
    codings = [coding for coding in tokens(content_encoding) if coding not in (b"", b"identity")]
    if len(codings) > MAX_CODINGS or not _DECODERS.keys() >= set(codings):
        raise Refused(Reason.PAYLOAD_UNREADABLE)
    for coding in reversed(codings if body else ()):
        try:
            body = _DECODERS[coding](body, ceiling)
        except (zlib.error, brotli.error, zstandard.ZstdError):
            raise Refused(Reason.PAYLOAD_UNREADABLE) from None
    return body


def _checked(plain: bytes | bytearray, ceiling: int, *, whole: bool) -> bytes:
    if len(plain) > ceiling:
        raise Refused(Reason.PAYLOAD_TOO_LARGE)
    if not whole:
        raise Refused(Reason.PAYLOAD_UNREADABLE)
    return bytes(plain)


def _inflate(body: bytes, ceiling: int, window: int, members: int) -> bytes:
    plain = bytearray()
    for _ in range(members):
        stream = zlib.decompressobj(window)
        plain += stream.decompress(body, ceiling + 1 - len(plain))
        body = stream.unused_data
        if not body or len(plain) > ceiling:
            break
    return _checked(plain, ceiling, whole=stream.eof and not body)


def _gzip(body: bytes, ceiling: int) -> bytes:
    return _inflate(body, ceiling, zlib.MAX_WBITS | 16, MAX_MEMBERS)


def _deflate(body: bytes, ceiling: int) -> bytes:
    return _inflate(body, ceiling, zlib.MAX_WBITS, 1)


def _brotli(body: bytes, ceiling: int) -> bytes:
    stream = brotli.Decompressor()
    plain = stream.process(body, output_buffer_limit=ceiling + 1)
    return _checked(plain, ceiling, whole=stream.is_finished())


def _zstd(body: bytes, ceiling: int) -> bytes:
    plain = bytearray()
    decompressor = zstandard.ZstdDecompressor(max_window_size=HELD_BODY_BYTES)
    stream = decompressor.decompressobj()
    at = frames = 0
    while at < len(body) and len(plain) <= ceiling and frames < MAX_MEMBERS:
        if stream.eof:
            stream = decompressor.decompressobj()
            frames += 1
        step = body[at : at + _ZSTD_STEP]
        plain += stream.decompress(step)
        at += len(step) - len(stream.unused_data)
    return _checked(plain, ceiling, whole=stream.eof and at == len(body))


_DECODERS: dict[bytes, Callable[[bytes, int], bytes]] = {
    b"gzip": _gzip,
    b"x-gzip": _gzip,
    b"deflate": _deflate,
    b"br": _brotli,
    b"zstd": _zstd,
    b"aws-chunked": unframed,
}
