"""Checks how full the kernel's shared maps are, from counts that the daemon keeps anyway."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

from ebpf_egress.kernel.capacity import map_capacity
from ebpf_egress.node.health.findings import WARNING_SHARE, HealthFinding
from ebpf_egress.runs.admission import MOST_RUNS
from ebpf_egress.runs.sandbox import Sandbox

RECENT_SECONDS = 300

# This gives the number of entries that one sandbox and its run have in each map, by the map's name.
_ENTRIES: dict[str, Callable[[Sandbox], int]] = {
    "grants": lambda sandbox: sandbox.reach.grants.grant_entries,
    "names": lambda sandbox: sandbox.reach.grants.name_entries,
    "networks": lambda sandbox: sandbox.reach.network_entries,
    "rules": lambda sandbox: len(sandbox.run.rules_entered),
    "tallies": lambda sandbox: sandbox.run.tally_entries,
}
_END_RUNS = "finish or detach some runs, or move work to another node"


class TableCheck:
    def __init__(self, pins: str) -> None:
        self._capacities = {name: map_capacity(pins, name) for name in _ENTRIES}
        self._denials, self._denied_at = 0, -math.inf

    def findings(self, open_runs: int, sandboxes: Sequence[Sandbox], denials: int) -> Iterator[HealthFinding]:
        """`denials` counts the `table-full` denials that this daemon has logged."""
        yield from _fullness("the table of runs", open_runs, MOST_RUNS)
        for name, entries in _ENTRIES.items():
            used = sum(map(entries, sandboxes))
            yield from _fullness(f"the kernel's map of {name}", used, self._capacities[name])
        now = time.monotonic()
        if denials > self._denials:
            self._denials, self._denied_at = denials, now
        if now - self._denied_at < RECENT_SECONDS:
            # One sandbox can cause this by filling its own quota, so it is only a warning.
            yield HealthFinding(
                "warn",
                f"a run was denied as table-full in the last {RECENT_SECONDS // 60} minutes",
                "`ebpf-egress log --decision deny` names it; if it needs more addresses, raise grant_quota",
                "denials",
            )


def _fullness(table: str, used: int, capacity: int) -> Iterator[HealthFinding]:
    if used >= WARNING_SHARE * capacity:
        cause = f"{table} holds {used} of at most {capacity}"
        yield HealthFinding("warn" if used < capacity else "fail", cause, _END_RUNS, table)
