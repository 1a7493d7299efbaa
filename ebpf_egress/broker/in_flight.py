"""Frees a worker's in-flight records once the daemon confirms that their events are in the audit log."""

import asyncio
import itertools
import secrets
from collections import deque

from ebpf_egress.audit.in_flight import InFlightFile
from ebpf_egress.broker.questions import DaemonChannel
from ebpf_egress.model.worker import LoggedAnswer, LoggedQuestion

CONFIRM_SECONDS = 0.05


class InFlightRecords(InFlightFile):
    def __init__(self, folder: str, channel: DaemonChannel) -> None:
        super().__init__(folder)
        self.flow_numbers = itertools.count(secrets.randbits(52) + 1)
        """Each worker starts at random, so a number is one flow's. Any JSON reader holds it exactly."""
        self._channel = channel
        self._calls = itertools.count()
        self._sent: list[int] = []
        self._asked: deque[tuple[int, list[int]]] = deque()

    def sent(self, slots: list[int]) -> None:
        """The events of these slots have been sent to the daemon."""
        if not self._sent:
            asyncio.get_running_loop().call_later(CONFIRM_SECONDS, self._ask)
        self._sent += slots

    def confirmed(self, answer: LoggedAnswer) -> None:
        """An answer also stands for all earlier questions, which a daemon that stopped may have dropped."""
        slots: list[int] = []
        while self._asked and self._asked[0][0] <= answer.call:
            slots += self._asked.popleft()[1]
        self.release(slots, answer.seq)

    def _ask(self) -> None:
        call, slots, self._sent = next(self._calls), self._sent, []
        self._asked.append((call, slots))
        self._channel.send(LoggedQuestion(call))
