"""Shares a worker among its runs."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter

from ebpf_egress.broker.limits import TIME_SLICE_SECONDS


class FairScheduler:
    """Queues one run's work, and does it for at most one time slice in each round of the event loop.

    What a slice wrote is sent when the slice ends, so that a head and its body share a packet. The decision
    events are sent first, so that the daemon has a request's event by the time the agent has its response.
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
        """Call `flush` when the current or next slice ends."""
        self._flushes.append(flush)
        if not self._due:
            self.wake()

    def wake(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self._run_slice)

    def _run_slice(self) -> None:
        jobs, flushes = self._jobs, self._flushes
        end = perf_counter() + TIME_SLICE_SECONDS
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
