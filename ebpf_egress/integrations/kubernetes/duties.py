"""Repeats the agent's work, and remembers what is failing."""

import logging
import os
import random
import signal
import time
from collections.abc import Callable

from ebpf_egress.errors import EgressError
from ebpf_egress.text import printable

LONGEST_BACKOFF = 8

log = logging.getLogger(__name__)


class Duty:
    """This is work that is repeated. A failure is logged once, however long it lasts."""

    def __init__(self, name: str, work: Callable[[], None], interval: float) -> None:
        self._name, self._work, self._interval = name, work, interval
        self._failures, self._complaint = 0, ""
        self.due = 0.0

    @property
    def problem(self) -> str | None:
        """Say why the work is not known to succeed, if it is not."""
        if not self.due:
            return f"{self._name}: not yet checked"
        return f"{self._name}: {self._complaint}" if self._complaint else None

    def perform(self) -> None:
        try:
            self._work()
        except (EgressError, OSError) as error:
            if str(error) != self._complaint:
                log.warning("%s: %s", self._name, printable(error))
            self._failures, self._complaint = min(self._failures + 1, 10), str(error)
            self.due = time.monotonic() + self._pause_after_failure()
            return
        if self._complaint:
            log.info("%s: working again", self._name)
        self._failures, self._complaint = 0, ""
        self.due = time.monotonic() + self._interval

    def _pause_after_failure(self) -> float:
        return self._interval


class ApiDuty(Duty):
    """This backs off with jitter, so that a fleet does not return to a recovering API server all at once."""

    def _pause_after_failure(self) -> float:
        return min(2.0**self._failures / 2, LONGEST_BACKOFF) * random.uniform(0.5, 1)


def repeat(duties: list[Duty]) -> None:
    """A bug in one thread ends the process, for the kubelet to restart: half an agent would look healthy."""
    try:
        while True:
            duty = min(duties, key=lambda duty: duty.due)
            time.sleep(max(0, duty.due - time.monotonic()))
            duty.perform()
    except Exception:
        log.exception("stopping")
        os.kill(os.getpid(), signal.SIGUSR1)
