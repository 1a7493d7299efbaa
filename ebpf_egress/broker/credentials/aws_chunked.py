"""Signs each chunk of an `aws-chunked` body again. A signature has one length, so the body's is unchanged."""

import re
from collections.abc import Callable
from hashlib import sha256

from ebpf_egress.broker.credentials.limits import SIGNED_CHUNK_BYTES
from ebpf_egress.broker.http.interfaces import UpstreamSide
from ebpf_egress.broker.http.messages import Headers, Refused
from ebpf_egress.model.reasons import Reason

_CHUNK_HEAD = re.compile(rb"(([0-9A-Fa-f]{1,16});chunk-signature=)[0-9a-f]{64}\r\n")
_LONGEST_HEAD = 100
_ENDING = re.compile(rb"\r\n|((?:[^\r\n]*\r?\n)+?x-amz-trailer-signature:)[0-9a-f]{64}(\s*)")
_ENDING_BYTES = 4096
_CHUNK = f"AWS4-HMAC-SHA256-PAYLOAD\n{{}}\n{sha256().hexdigest()}\n"
_TRAILER = "AWS4-HMAC-SHA256-TRAILER\n{}\n"


class ChunkSigner:
    def __init__(self, next_signature: Callable[[str], bytes]) -> None:
        """`next_signature` signs a text, once it has put the time, scope and last signature for its {}."""
        self._next_signature = next_signature
        self._buffer = bytearray()
        self._had_last = False

    def feed(self, piece: bytes) -> bytes:
        """Return the chunks that are now whole, or raise `Refused`. A signature comes before its data."""
        buffer, at, out = self._buffer, 0, []
        buffer += piece
        while not self._had_last:
            head = _CHUNK_HEAD.match(buffer, at)
            if head is None:
                if len(buffer) - at > _LONGEST_HEAD:
                    raise Refused
                break
            size = int(head[2], 16)
            if size > SIGNED_CHUNK_BYTES:
                raise Refused(Reason.PAYLOAD_TOO_LARGE)
            end = head.end() + (size and size + 2)
            if end > len(buffer):
                break
            signature = self._next_signature(
                _CHUNK + sha256(buffer[head.end() : head.end() + size]).hexdigest()
            )
            out += [head[1], signature, buffer[head.end() - 2 : end]]
            at, self._had_last = end, not size
        del buffer[:at]
        if self._had_last and len(buffer) > _ENDING_BYTES:
            raise Refused
        return b"".join(out)

    def end(self) -> bytes:
        """Return what follows the last chunk, or raise `Refused`."""
        rest = bytes(self._buffer)
        ending = _ENDING.fullmatch(rest)
        if not self._had_last or not ending:
            raise Refused
        if not ending[1]:
            return rest
        trailers = b"".join(line + b"\n" for line in ending[1].splitlines()[:-1] if line)
        return ending[1] + self._next_signature(_TRAILER + sha256(trailers).hexdigest()) + ending[2]


class SignedBody:
    """This is the upstream side of a request whose chunks are signed on their way."""

    def __init__(self, side: UpstreamSide, signer: ChunkSigner, refuse: Callable[[Reason], None]) -> None:
        self._side, self._signer, self._refuse = side, signer, refuse
        self._cancelled = False

    def send_body(self, piece: bytes) -> None:
        self._send(lambda: self._signer.feed(piece))

    def send_end(self, trailers: Headers) -> None:
        self._send(self._signer.end)
        if not self._cancelled:
            self._side.send_end(trailers)

    def set_paused(self, paused: bool) -> None:
        self._side.set_paused(paused)

    def cancel(self) -> None:
        self._cancelled = True
        self._side.cancel()

    def _send(self, sign: Callable[[], bytes]) -> None:
        try:
            if not self._cancelled and (signed := sign()):
                self._side.send_body(signed)
        except Refused as refused:
            self._refuse(refused.reason)
