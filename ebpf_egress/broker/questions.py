"""Asks the daemon for what a worker cannot do itself, and waits for the answers."""

import asyncio
import itertools
from typing import TypeVar

from ebpf_egress.ipc.channel import Channel
from ebpf_egress.model.events import Process
from ebpf_egress.model.worker import (
    HostAddresses,
    LocateAnswer,
    LocateQuestion,
    MessageFromWorker,
    MessageToWorker,
    NarrowAnswer,
    NarrowQuestion,
)

DaemonChannel = Channel[MessageFromWorker, MessageToWorker]
_Answer = TypeVar("_Answer", LocateAnswer, NarrowAnswer)


class DaemonQuestions:
    def __init__(self, channel: DaemonChannel) -> None:
        self._channel = channel
        self._calls = itertools.count()
        self._waiting: dict[int, asyncio.Future[LocateAnswer | NarrowAnswer]] = {}

    async def locate(self, run: int, host: str, port: int, process: Process | None) -> HostAddresses:
        """Have the daemon resolve a host, debit its name and guard its addresses."""
        question = LocateQuestion(next(self._calls), run, host, port, process)
        return (await self._ask(question, LocateAnswer)).located

    async def narrow(self, run: int, drop: list[str]) -> str | None:
        """Have the daemon narrow a run. Return what was wrong, or None once the narrowing is in force."""
        return (await self._ask(NarrowQuestion(next(self._calls), run, drop), NarrowAnswer)).problem

    def receive(self, answer: LocateAnswer | NarrowAnswer) -> None:
        """Wake the task that asked, unless it has been cancelled."""
        if (future := self._waiting.get(answer.call)) and not future.done():
            future.set_result(answer)

    async def _ask(self, question: LocateQuestion | NarrowQuestion, expected: type[_Answer]) -> _Answer:
        future = self._waiting[question.call] = asyncio.get_running_loop().create_future()
        try:
            self._channel.send(question)
            answer = await future
        finally:
            del self._waiting[question.call]
        assert isinstance(answer, expected)
        return answer
