"""Paces the decoding of one compressed response, which may be thousands of times its size."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from ebpf_egress.broker.credentials.decoders import ResponseDecoder
from ebpf_egress.broker.credentials.limits import CODED_TAIL_BYTES
from ebpf_egress.broker.http.messages import Refused, ResponseHead
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.model.reasons import Reason

# Headers that start like this describe the compressed bytes, so they are wrong once the body is decoded.
_OF_CODED_BYTES = (
    *(b"content-encoding", b"content-length", b"content-md5", b"content-digest", b"repr-digest", b"digest"),
    *(b"x-goog-hash", b"x-amz-checksum-", b"x-amz-crc32"),
)


class CodedBodyOwner(Protocol):
    def holds_secret(self, piece: bytes) -> bool:
        """Search the next piece of the decoded body, which is not being sent."""

    def begin(self, response: ResponseHead, *, decoded: bool) -> None: ...

    def send(self, piece: bytes) -> None: ...

    def refuse(self, reason: Reason) -> None: ...

    def pause_upstream(self, paused: bool) -> None: ...


class CodedBody:
    """The body is sent decoded, or with `unchanged` as it came, some way behind the search of what it holds.

    If an unchanged body holds a secret, it is sent decoded after all, or is cut off if it has begun.
    """

    def __init__(
        self,
        owner: CodedBodyOwner,
        scheduler: FairScheduler,
        response: ResponseHead,
        codings: list[bytes],
        *,
        unchanged: bool,
    ) -> None:
        self._owner, self._scheduler, self._response, self._codings = owner, scheduler, response, codings
        self._decoder = ResponseDecoder(codings)
        self._unchanged = unchanged
        self._held = bytearray()
        self._work: deque[Iterator[None]] = deque()
        self._began = self._paused = self._scheduled = self._stopped = False

    def start(self, paused: bool) -> None:
        self._paused = paused
        if not self._unchanged:
            self._begin()

    def add(self, piece: bytes) -> None:
        self._queue(self._take(piece))

    def then(self, action: Callable[[], None], *, is_end: bool) -> None:
        """Call `action` once all that came before has been dealt with."""
        self._queue(self._finish(action, is_end))

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._plan()

    def stop(self) -> None:
        self._stopped = True
        self._work.clear()

    def _queue(self, work: Iterator[None]) -> None:
        self._work.append(work)
        self._plan()

    def _plan(self) -> None:
        if self._stopped:
            return
        self._owner.pause_upstream(self._paused or bool(self._work))
        if self._work and not self._paused and not self._scheduled:
            self._scheduled = True
            self._scheduler.add(self._step)

    def _step(self) -> None:
        self._scheduled = False
        try:
            if self._work:
                next(self._work[0])
        except StopIteration:
            if self._work:
                self._work.popleft()
        except Refused as refused:
            self.stop()
            self._owner.refuse(refused.reason)
        self._plan()

    def _take(self, piece: bytes) -> Iterator[None]:
        if self._unchanged:
            self._held += piece
            for plain in self._decoder.steps(piece):
                if self._owner.holds_secret(plain):
                    break
                yield
            else:
                self._release(len(self._held) - CODED_TAIL_BYTES)
                return
            if self._began or self._response.status == 206:
                raise Refused(Reason.RESPONSE_UNREADABLE)
            piece, self._held = bytes(self._held), bytearray()
            self._unchanged, self._decoder = False, ResponseDecoder(self._codings)
            self._begin()
            yield
        for plain in self._decoder.steps(piece):
            self._owner.send(plain)
            yield

    def _finish(self, action: Callable[[], None], is_end: bool) -> Iterator[None]:
        if is_end:
            if not self._decoder.complete and self._response.status != 206:
                raise Refused(Reason.RESPONSE_UNREADABLE)
            if not self._began:
                self._begin()
            self._release(len(self._held))
        yield
        action()

    def _release(self, size: int) -> None:
        if size > 0:
            if not self._began:
                self._begin()
            self._owner.send(bytes(self._held[:size]))
            del self._held[:size]

    def _begin(self) -> None:
        response, self._began = self._response, True
        if not self._unchanged:
            response.headers = [h for h in response.headers if not h[0].lower().startswith(_OF_CODED_BYTES)]
            response.fields = {n: v for n, v in response.fields.items() if not n.startswith(_OF_CODED_BYTES)}
        self._owner.begin(response, decoded=not self._unchanged)
