"""Shares a worker among its runs."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter

from ebpf_egress.broker.limits import TURN_SECONDS


class FairScheduler:
    """One run's queue of work. It gets a short turn in each round of the loop, however much is waiting.

    What a turn wrote is sent when it ends, and the events first: so a head and its body share a packet,
    and the daemon has a request's event by the time that the agent has its answer.
    """

    def __init__(self, send_events: Callable[[], None]) -> None:
        self._send_events = send_events
        self._loop = asyncio.get_running_loop()
        self._jobs: deque[Callable[[], None]] = deque()
        self._flushes: list[Callable[[], None]] = []
        self._due = False

    def add(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        if not self._due:
            self.wake()

    def at_end(self, flush: Callable[[], None]) -> None:
        self._flushes.append(flush)
        if not self._due:
            self.wake()

    def wake(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        jobs, flushes = self._jobs, self._flushes
        end = perf_counter() + TURN_SECONDS
        try:
            while jobs and perf_counter() < end:
                jobs.popleft()()
            self._send_events()
            while flushes:
                flushes.pop()()
        finally:
            self._due = False
            if jobs or flushes:
                self.wake()
