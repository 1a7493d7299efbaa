"""Decompresses a response as it arrives, in steps of a bounded size, so that it can be masked."""

import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

import brotli
import zstandard

from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.limits import BUFFER_BYTES, HELD_BODY_BYTES
from ebpf_egress.model.reasons import Reason

_MOST_CODINGS = 3
_ZSTD_STEP = 256  # zstd's decoder takes no limit on its output. This much input gives 8 MiB at most.
# Object stores give back whatever an uploader put in Content-Encoding. These say that nothing is compressed.
PLAIN_CODINGS = frozenset((b"", b"identity", b"aws-chunked", b"none", b"binary", b"utf-8", b"utf8"))


class _Decompressor(Protocol):
    @property
    def complete(self) -> bool: ...

    def steps(self, data: bytes) -> Iterator[bytes]: ...


class ResponseDecoder:
    def __init__(self, codings: list[bytes]) -> None:
        """Raise `Refused` unless each coding is known."""
        if len(codings) > _MOST_CODINGS or not DECOMPRESSORS.keys() >= set(codings):
            raise Refused(Reason.RESPONSE_UNREADABLE)
        self._layers = [DECOMPRESSORS[coding]() for coding in reversed(codings)]
        self._began = False

    @property
    def complete(self) -> bool:
        return not self._began or all(layer.complete for layer in self._layers)

    def steps(self, data: bytes) -> Iterator[bytes]:
        """Yield all that can be decoded so far. A step may be empty, so that none takes long."""
        self._began = True
        try:
            yield from self._through(0, data)
        except (zlib.error, brotli.error, zstandard.ZstdError):
            raise Refused(Reason.RESPONSE_UNREADABLE) from None

    def _through(self, depth: int, data: bytes) -> Iterator[bytes]:
        if depth == len(self._layers) or not data:
            yield data
            return
        for step in self._layers[depth].steps(data):
            yield from self._through(depth + 1, step)


class _Inflater:
    """Reads gzip, and deflate with or without zlib's wrapper, as clients do."""

    def __init__(self) -> None:
        self._stream: zlib._Decompress | None = None

    @property
    def complete(self) -> bool:
        return self._stream is not None and self._stream.eof

    def steps(self, data: bytes) -> Iterator[bytes]:
        more = bool(data)
        while more:
            if self._stream is None or self._stream.eof:
                is_wrapped = data[0] == 0x1F or data[0] & 0x8F == 8
                self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32 if is_wrapped else -zlib.MAX_WBITS)
            stream = self._stream
            plain = stream.decompress(data, BUFFER_BYTES)
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            more = bool(data) or (len(plain) == BUFFER_BYTES and not stream.eof)
            yield plain


class _BrotliReader:
    def __init__(self) -> None:
        self._stream = brotli.Decompressor()

    @property
    def complete(self) -> bool:
        return bool(self._stream.is_finished())

    def steps(self, data: bytes) -> Iterator[bytes]:
        plain = self._stream.process(data, output_buffer_limit=BUFFER_BYTES)
        yield plain
        while not self.complete and (plain or not self._stream.can_accept_more_data()):
            plain = self._stream.process(b"", output_buffer_limit=BUFFER_BYTES)
            yield plain


class _ZstdReader:
    def __init__(self) -> None:
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=HELD_BODY_BYTES)
        self._stream = self._decompressor.decompressobj()

    @property
    def complete(self) -> bool:
        return self._stream.eof

    def steps(self, data: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(data):
            if self._stream.eof:
                self._stream = self._decompressor.decompressobj()
            step = data[at : at + _ZSTD_STEP]
            plain = self._stream.decompress(step)
            at += len(step) - len(self._stream.unused_data)
            for start in range(0, len(plain), BUFFER_BYTES):
                yield plain[start : start + BUFFER_BYTES]


DECOMPRESSORS: dict[bytes, Callable[[], _Decompressor]] = {
    b"gzip": _Inflater,
    b"x-gzip": _Inflater,
    b"deflate": _Inflater,
    b"br": _BrotliReader,
    b"zstd": _ZstdReader,
}
