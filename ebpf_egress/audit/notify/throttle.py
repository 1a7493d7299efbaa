"""Limits how often a run's denials are notified, so that an agent cannot flood its operator."""

from dataclasses import dataclass, field

from ebpf_egress.model.events import DecisionEvent

BURST = 5
SECONDS_EACH = 60.0
REMEMBERED = 1024


@dataclass
class _RunAllowance:
    paid_until: float = 0.0
    left_out: int = 0
    told: set[tuple[object, ...]] = field(default_factory=set)


class DenialThrottle:
    """A run's first few distinct denials are told at once, and then one a minute. A repeat is never told."""

    def __init__(self) -> None:
        self._runs: dict[str, _RunAllowance] = {}

    def admit(self, denial: DecisionEvent, now: float) -> int | None:
        """Give None to keep silent, or else how many denials were left out since the last that was told."""
        run, to = self._runs.setdefault(denial.run_id, _RunAllowance()), denial.destination
        key = to.host or to.ip, to.port, denial.method, denial.path, denial.reason
        if key in run.told:
            return None
        if run.paid_until - now > (BURST - 1) * SECONDS_EACH:
            run.left_out += 1
            return None
        if len(run.told) >= REMEMBERED:
            run.told.clear()
        run.told.add(key)
        run.paid_until = max(run.paid_until, now) + SECONDS_EACH
        left_out, run.left_out = run.left_out, 0
        return left_out

    def forget(self, run_id: str) -> None:
        self._runs.pop(run_id, None)
