"""Counts the failures of a run's allowed work, so that its status can give each one's cause and remedy."""

from ebpf_egress.model.events import DecisionEvent, Event
from ebpf_egress.model.status import FailureTotal
from ebpf_egress.runs.run import Run

QUOTA = 64


def count_failure(run: Run, event: Event) -> None:
    """Count a decision if it has a remedy."""
    if isinstance(event, DecisionEvent) and event.remedy:
        to = event.destination
        reason = event.reason if event.decision == "deny" else event.error or event.reason
        failure = FailureTotal(
            host=to.host,
            ip=to.ip,
            port=to.port,
            reason=reason,
            cause=event.cause,
            remedy=event.remedy,
            count=event.count or 1,
        )
        add_failure(run, failure)


def add_failure(run: Run, failure: FailureTotal) -> None:
    """Past the quota, the kind that was last seen longest ago is forgotten. The log still has it."""
    rows = run.record.failed
    if known := next((row for row in rows if _key(row) == _key(failure)), None):
        rows.remove(known)
        failure["count"] += known["count"]
    rows[:] = [failure, *rows[: QUOTA - 1]]
    run.unsaved = True


def _key(row: FailureTotal) -> tuple[object, ...]:
    return row["host"] or row["ip"], row["port"], row["reason"], row["cause"]
