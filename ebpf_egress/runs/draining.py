"""Waits, when a run's work is done, for what it has already written to leave."""

import asyncio
import signal
import time

from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.remedies import REMEDIES
from ebpf_egress.model.status import FailureTotal
from ebpf_egress.runs.enforcer import Enforcer
from ebpf_egress.runs.failures import add_failure
from ebpf_egress.runs.lifecycle import Phase
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.run_log import RunLog
from ebpf_egress.text import size

# With nothing left in a socket, a request may still be waiting for its connection or its response. Processes
# that are still running get no longer than this either, since they could write more for ever.
IDLE_SECONDS = 2.0
# TCP doubles its wait after each loss, so a link that works can be silent for several seconds.
STALL_SECONDS = 10.0
DRAIN_SECONDS = 300.0
POLL_SECONDS, SLOW_POLL_SECONDS = 0.005, 0.1
_TOLD_TO_STOP = [128 + number for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)]


async def drain(run: Run, enforcer: Enforcer, log: RunLog, hurry: bool) -> None:
    """Wait for as long as peers acknowledge more, and report what is left if they stop."""
    hurry = hurry or run.record.exit_status in _TOLD_TO_STOP
    began = moved = polled = time.monotonic()
    idle, progress = 0.0, None
    while run.life.phase is Phase.ACTIVE and (sandbox := enforcer.sandbox_of(run)):
        if not (outflow := await enforcer.outflow(sandbox)):
            return
        now = time.monotonic()
        if outflow.progress != progress:
            progress, moved = outflow.progress, now
        if hurry or not outflow.unsent or (sandbox.processes and sandbox.processes.populated()):
            idle += now - polled
        polled = now
        if idle > IDLE_SECONDS or now - moved > STALL_SECONDS or now - began > DRAIN_SECONDS:
            if outflow.unsent and run.active:
                _report(run, log, outflow.unsent, now - began)
            return
        await asyncio.sleep(POLL_SECONDS if now - began < 1 else SLOW_POLL_SECONDS)


def _report(run: Run, log: RunLog, unsent: int, seconds: float) -> None:
    reason, remedy = Reason.SEND_CUT_SHORT.slug, REMEDIES[Reason.SEND_CUT_SHORT]
    cause = f"at least {size(unsent)} had not been delivered {seconds:.0f} s after the work was done"
    log.alert(run, reason, f"{cause}; {remedy}")
    add_failure(
        run, FailureTotal(host=None, ip=None, port=None, reason=reason, cause=cause, remedy=remedy, count=1)
    )
