"""Holds as much of a request's body as its verdict needs, and asks the judge as the body comes in."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from ebpf_egress.broker import limits
from ebpf_egress.broker.credentials.cookies import CookieJar
from ebpf_egress.broker.credentials.store import CredentialStore
from ebpf_egress.broker.http import http1
from ebpf_egress.broker.http.messages import Headers, RequestHead
from ebpf_egress.broker.inspect.judge import BufferMode, Judge, Verdict
from ebpf_egress.policy.capabilities import READ_METHODS
from ebpf_egress.policy.matchers.git_push import PushReader
from ebpf_egress.policy.matchers.messages import UnreadableMessage
from ebpf_egress.policy.matchers.operations import unreadable


class InspectedRun(Protocol):
    """An inspector needs this much of its run. `judge` and `credentials` are replaced with the policy."""

    judge: Judge
    credentials: CredentialStore
    cookies: CookieJar

    def now(self) -> float: ...

    def reserve(self, size: int) -> bool: ...


class BodyInspector:
    verdict: Verdict
    trailers: Headers | None = None
    """This is None until the request has ended."""
    held_bytes = 0
    hold_judge: Callable[[], Judge | None] | None = None
    """This gives the judge that has the rule of `approve --once`."""
    _ceiling: int | None = None
    _push: PushReader | None = None
    _commands: tuple[str, ...] | None = None
    _pieces_read = 0

    def __init__(self, run: InspectedRun, request: RequestHead) -> None:
        self._run = run
        self._request = request
        self.pieces: list[bytes] = []
        if request.length == 0:
            self.trailers = []

    @property
    def judge(self) -> Judge:
        return (self.hold_judge and self.hold_judge()) or self._run.judge

    def judge_head(self) -> Verdict:
        """Return the verdict on the head, which says how much of the body must be held."""
        run, request = self._run, self._request
        cookies = request.fields.get(b"cookie")
        foreign = run.cookies.foreign(request.host, cookies) if cookies else []
        self.verdict = self.judge.head(request, foreign, run.now())
        self._ceiling = None
        return self.verdict

    def hold(self, piece: bytes) -> bool:
        """Keep a piece of the body. Return False if the run holds too much already."""
        if not self._run.reserve(len(piece)):
            return False
        self.held_bytes += len(piece)
        self.pieces.append(piece)
        return True

    def release(self) -> list[bytes]:
        self._run.reserve(-self.held_bytes)
        pieces, self.pieces, self.held_bytes = self.pieces, [], 0
        return pieces

    def judge_body(self) -> Verdict | Callable[[], Verdict] | None:
        """Return the final verdict, or None if that needs more of the body.

        If the verdict is slow to reach, return a function that gives it, to be called in a thread.
        """
        run, request = self._run, self._request
        ended = self.trailers is not None
        if request.length is None and self.trailers == []:
            request.length, request.states_length = self.held_bytes, request.method not in READ_METHODS
            self.judge_head()
        if self.verdict.buffering is BufferMode.COMMANDS:
            self._commands = self._commands or self._read_commands()
            if self._commands is None:
                return None
            self.verdict = self.judge.with_operations(request, self.verdict.facts, self._commands, run.now())
        if self.verdict.buffering is BufferMode.START:
            # A stream may be waiting for an answer to its first piece.
            wanted = 1 if request.length is None and not request.is_multipart else limits.BODY_START_BYTES
            if not ended and self.held_bytes < wanted:
                return None
            start = b"".join(self.pieces)[: limits.BODY_START_BYTES]
            self.verdict = self.judge.start(request, self.verdict.facts, start, run.now())
        if self.verdict.buffering is BufferMode.NOTHING:
            return self.verdict
        if self._ceiling is None:
            self._ceiling = self.judge.ceiling(self.verdict.facts, run.now())
        if max(self.held_bytes, request.length or 0) > self._ceiling:
            return self.judge.whole(request, self.verdict, None, [], [], run.now())
        if self.trailers is None:
            return None
        body = b"".join(self.pieces)
        self.pieces = [body] if body else []
        work = partial(
            self.judge.whole, request, self.verdict, body, self.trailers, run.credentials.values(), run.now()
        )
        size = len(body) + (len(request.target) if self.verdict.matcher else 0)
        is_small = size <= limits.INLINE_BODY_BYTES and b"content-encoding" not in request.fields
        return work() if is_small else work

    def apply_redaction(self, verdict: Verdict) -> int | None:
        """Put the verdict's masked request, if any, in place of the agent's. Return the number of masks."""
        if verdict.redaction is None:
            return None
        verdict.redaction.apply_to(self._request)
        if verdict.redaction.body is not None:
            self.pieces = [verdict.redaction.body]
        return verdict.redaction.secrets

    def _read_commands(self) -> tuple[str, ...] | None:
        """Read on in a git push. Return its operations, or None if they have not all come."""
        self._push = self._push or PushReader(self._request.fields.get(b"content-encoding", b""))
        fresh, self._pieces_read = self.pieces[self._pieces_read :], len(self.pieces)
        try:
            found = self._push.feed(b"".join(fresh))
        except UnreadableMessage as error:
            return unreadable(error)
        return found or (None if self.trailers is None else unreadable("the push ends among its commands"))

    def first_cost(self, head: bytes) -> int:
        """Return the bytes to debit before the head leaves: all of a known length, or else what is held."""
        length = self._request.length
        body = sum(map(http1.chunk_size, self.pieces)) if length is None else length
        return len(head) + body + self.end_cost()

    def end_cost(self) -> int:
        """Return the size of the last chunk and the trailers, once the request has ended with them."""
        if self.trailers is None or not (self.trailers or self._request.length is None):
            return 0
        return len(http1.last_chunk(self.trailers))
