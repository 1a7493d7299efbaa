"""Runs the checks that read files or visit every run in a thread, as often as their cost allows."""

import asyncio
import math
import time
from collections.abc import Sequence

from ebpf_egress.node.health.checks import NamedCheck
from ebpf_egress.node.health.findings import HealthFinding, worst_first
from ebpf_egress.node.health.reserve import DescriptorReserve

WAIT_SECONDS = 1.0  # After this long a report goes out with the results of the round before.
STUCK_SECONDS = 10.0
OLDEST_SECONDS = 30.0


class CheckPoller:
    def __init__(self, checks: Sequence[NamedCheck], reserve: DescriptorReserve) -> None:
        self._checks, self._reserve = checks, reserve
        self._found: dict[str, list[HealthFinding]] = {}
        self._round: asyncio.Task[None] | None = None
        self._began = -math.inf
        self._cpu_seconds = 0.0
        self._running: str | None = None  # This is the check that the thread is in.

    def findings(self, name: str) -> list[HealthFinding]:
        if name == self._running and time.monotonic() - self._began > STUCK_SECONDS:
            cause = f"the check of {name} has waited over {STUCK_SECONDS:.0f} s for a file"
            return [HealthFinding("fail", cause, "look for a hung disk or network mount", "stuck")]
        return self._found.get(name, [])

    async def refresh(self, share: float) -> None:
        """Run the checks again, unless that would take more than this share of one core."""
        now = time.monotonic()
        if self._round is None or self._round.done():
            if now - self._began < min(self._cpu_seconds / share, OLDEST_SECONDS):
                return
            self._began, self._round = now, asyncio.create_task(self._poll())
        await asyncio.wait([self._round], timeout=max(self._began + WAIT_SECONDS - now, 0))

    async def _poll(self) -> None:
        # With no descriptor left every file looks unreadable, which would name the wrong cause.
        if not self._reserve.exhausted():
            found = await asyncio.to_thread(self._run_checks)
            if not self._reserve.exhausted():
                self._found = found

    def _run_checks(self) -> dict[str, list[HealthFinding]]:
        found, before = {}, time.thread_time()
        for check in self._checks:
            self._running = check.name
            try:
                found[check.name] = worst_first(list(check.in_thread()))
            except Exception as error:  # One check's failure is no reason to miss the others.
                cause = f"the check of {check.name} could not be made: {error!r}"
                found[check.name] = [HealthFinding("warn", cause, "if that lasts, report it as a bug", "bug")]
        self._running, self._cpu_seconds = None, time.thread_time() - before
        return found
