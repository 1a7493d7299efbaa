"""Asks the daemon for what a worker cannot do itself, and waits for the answers."""

import asyncio
import itertools
from typing import TypeVar

from ebpf_egress.ipc.channel import Channel
from ebpf_egress.model.events import Process
from ebpf_egress.model.holds import Attempt
from ebpf_egress.model.worker import (
    HoldAnswer,
    HoldQuestion,
    HoldWithdrawn,
    HostAddresses,
    LocateAnswer,
    LocateQuestion,
    MessageFromWorker,
    MessageToWorker,
    NarrowAnswer,
    NarrowQuestion,
    TokenAnswer,
    TokenQuestion,
)

DaemonChannel = Channel[MessageFromWorker, MessageToWorker]
_Question = LocateQuestion | NarrowQuestion | HoldQuestion | TokenQuestion
_AnyAnswer = LocateAnswer | NarrowAnswer | HoldAnswer | TokenAnswer
_Answer = TypeVar("_Answer", LocateAnswer, NarrowAnswer, HoldAnswer, TokenAnswer)


class DaemonQuestions:
    def __init__(self, channel: DaemonChannel, daemon_up: asyncio.Event) -> None:
        self._channel, self._daemon_up = channel, daemon_up
        self._calls = itertools.count()
        self._waiting: dict[int, tuple[_Question, asyncio.Future[_AnyAnswer]]] = {}

    async def locate(self, run: int, host: str, port: int, process: Process | None) -> HostAddresses:
        """Have the daemon resolve a host, debit its name and guard its addresses."""
        question = LocateQuestion(next(self._calls), run, host, port, process)
        return (await self._ask(question, LocateAnswer)).located

    async def narrow(self, run: int, drop: list[str], rule: str | None = None) -> str | None:
        """Have the daemon narrow a run. Return what was wrong, or None once the narrowing is in force."""
        return (await self._ask(NarrowQuestion(next(self._calls), run, drop, rule), NarrowAnswer)).problem

    async def hold(self, run: int, attempt: Attempt, process: Process | None) -> HoldAnswer:
        """Have the daemon hold a denial for as long as a person may still decide on it."""
        question = HoldQuestion(next(self._calls), run, attempt, process)
        try:
            return await self._ask(question, HoldAnswer)
        except asyncio.CancelledError:
            self._channel.send(HoldWithdrawn(question.call))
            raise

    async def renew_token(self, name: str, identity: str | None, rejected: float | None) -> None:
        """Have the daemon fetch a token if one is due. It comes as an `IssuedToken` before this returns."""
        await self._ask(TokenQuestion(next(self._calls), name, identity, rejected), TokenAnswer)

    def receive(self, answer: _AnyAnswer) -> None:
        """Wake the task that asked, unless it has been cancelled."""
        _, future = self._waiting.get(answer.call, (None, None))
        if future and not future.done():
            future.set_result(answer)

    def repeat(self) -> None:
        """Ask a new daemon all that is unanswered. A lookup or a narrowing counts once, however often."""
        for question, future in self._waiting.values():
            if not future.done():
                self._channel.send(question)

    async def _ask(self, question: _Question, expected: type[_Answer]) -> _Answer:
        future: asyncio.Future[_AnyAnswer] = asyncio.get_running_loop().create_future()
        self._waiting[question.call] = question, future
        try:
            if self._daemon_up.is_set():
                self._channel.send(question)
            answer = await future
        finally:
            del self._waiting[question.call]
        assert isinstance(answer, expected)
        return answer
