"""Measures the times for which runs had no lookups and no inspected requests."""

import contextlib
import os
import time
from collections.abc import Iterable

from ebpf_egress.model.status import OutageCause, ServiceLoss
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.run import Run

# A lookup that waits for less than this still succeeds: it is libc's time-out.
TOLERATED_SECONDS = 5.0


class Outages:
    """The time of a file is the daemon's heartbeat. Setting that takes no room on a disk that is full."""

    def __init__(self, heartbeat: str, clock: Clock) -> None:
        self._heartbeat, self._clock = heartbeat, clock
        self._last_beat = os.stat(heartbeat).st_mtime if os.path.exists(heartbeat) else None
        self._ticked_at = time.monotonic()
        self._log_was_writable = True

    def daemon_is_back(self, run: Run, nothing_broke: bool) -> None:
        """With `nothing_broke`, the run's listeners and connections were kept while no daemon was up."""
        if self._last_beat is not None:
            seconds = max(self._clock.now() - self._last_beat, 0)
            if seconds > TOLERATED_SECONDS or not nothing_broke:
                _note(run, "daemon-down", seconds, 1)

    def tick(self, runs: Iterable[Run], log_writable: bool) -> None:
        self.beat()
        now = time.monotonic()
        seconds, self._ticked_at = now - self._ticked_at, now
        began, self._log_was_writable = self._log_was_writable, log_writable
        if seconds > TOLERATED_SECONDS or not log_writable:
            for run in runs:
                if log_writable:
                    _note(run, "daemon-stalled", seconds, 1)
                else:
                    _note(run, "log-unwritable", seconds, began)

    def beat(self) -> None:
        now = self._clock.now()
        with contextlib.suppress(OSError):  # An outage is then stated as longer than it was.
            if not os.path.exists(self._heartbeat):
                os.mknod(self._heartbeat, 0o600)
            os.utime(self._heartbeat, (now, now))


def _note(run: Run, cause: OutageCause, seconds: float, times: int) -> None:
    if not (run.active and run.life.start_logged):
        return
    losses = run.record.service_lost
    loss = next((loss for loss in losses if loss["cause"] == cause), None)
    if loss is None:
        losses.append(loss := ServiceLoss(cause=cause, times=1, seconds=0))
    else:
        loss["times"] += times
    loss["seconds"] = round(loss["seconds"] + seconds, 1)
    run.unsaved = True
