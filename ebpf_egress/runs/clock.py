"""The time that rules expire by. Setting the wall clock back does not set this back."""

import contextlib
import time

from ebpf_egress.runs.store import Store, StoreFailure

TOLERANCE = 1.0


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def wall_time(boot_ns: int) -> float:
    return time.time() - uptime() + boot_ns / 1e9


class Clock:
    """It is the boot clock plus the greatest offset that the wall clock has had from it since boot."""

    def __init__(self, store: Store) -> None:
        with open("/proc/sys/kernel/random/boot_id") as file:
            self._boot = file.read().strip()
        self._store = store
        self.rebooted = store.fact("boot_id") != self._boot
        self._offset: float = 0 if self.rebooted else float(store.fact("clock_offset") or 0)

    def settle(self) -> None:
        """Call this once the runs of an earlier boot are closed."""
        self.offset()
        self._store.set_fact("boot_id", self._boot)

    def offset(self) -> float:
        current = time.time() - uptime()
        if current > self._offset + TOLERANCE:
            with contextlib.suppress(StoreFailure):  # No run can start then either.
                self._store.set_fact("clock_offset", current)
        self._offset = max(self._offset, current)
        return self._offset

    def now(self) -> float:
        return self.offset() + uptime()

    @property
    def problem(self) -> str | None:
        behind = self.now() - time.time()
        return (
            f"the wall clock was set back; rules expire {behind:.0f} s ahead of it" if behind > 60 else None
        )
