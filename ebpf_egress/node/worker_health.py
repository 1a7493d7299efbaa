"""Tells whether broker workers fail to start or keep dying."""

from collections import deque

DEATHS = 3
WINDOW_SECONDS = 60


class WorkerHealth:
    """Each method takes the time in seconds, on any steady clock."""

    def __init__(self) -> None:
        self._deaths: deque[float] = deque(maxlen=DEATHS)
        self._failure: tuple[float, str] | None = None

    def problem(self, now: float) -> str | None:
        if self._failure and now - self._failure[0] < WINDOW_SECONDS:
            return self._failure[1]
        if len(self._deaths) == DEATHS and now - self._deaths[0] < WINDOW_SECONDS:
            return f"broker workers keep dying: {DEATHS} in the last {WINDOW_SECONDS} s"
        return None

    def cannot_start(self, error: OSError, now: float) -> None:
        self._failure = now, f"a broker worker cannot start: {error.strerror}"

    def died(self, exit_code: int, now: float) -> None:
        """A negative code is a signal's. Any other is the worker's own failure, so one is enough."""
        self._deaths.append(now)
        if exit_code > 0:
            self._failure = now, f"a broker worker exited with {exit_code}; the daemon's own log says why"

    def served(self) -> None:
        """Note that a worker has served a connection, which shows that workers can start again."""
        self._failure = None
