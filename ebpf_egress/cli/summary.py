"""Words the summary that `run` and `wait` show on a terminal when a run has ended."""

from __future__ import annotations

from ebpf_egress.audit.describe.status import failure, host_port, service_lost, state, usage
from ebpf_egress.model.dimensions import DIMENSIONS, NAMES

TYPE_CHECKING = False  # `run` starts too often to import `typing`.
if TYPE_CHECKING:
    from collections.abc import Iterator

    from ebpf_egress.model.status import RunStatus

DENIALS_SHOWN = 8
# Each other dimension is called by its label.
_WORDS = {"bytes_out": "sent", "window": "time"}


def lines(status: RunStatus) -> Iterator[str]:
    """Yield the run's state, its use of its budget, its denials, and how to go on."""
    reason = None if status["state"] == "completed" else status["reason"]
    yield f"ebpf-egress: run {status['id']} {state(status['state'], reason)}"
    figures = [
        f"{_WORDS.get(name, dimension.label)} {usage(name, status['budget'][name])}"
        for name, dimension in DIMENSIONS.items()
        if dimension is not NAMES or reason == name
    ]
    yield f"  {', '.join(figures)}"
    if losses := status.get("service_lost"):
        yield f"  lost service for {service_lost(losses)}"
    denied = status["denied"]
    for denial in denied[:DENIALS_SHOWN]:
        times = f", {denial['count']} times" if denial["count"] > 1 else ""
        where = host_port(denial["host"], denial["ip"] or denial["protocol"], denial["port"])
        yield f"  denied {where} ({denial['reason']}{times})"
        if denial.get("suggestion"):
            yield f"    to allow it: {denial['suggestion']}"
    if len(denied) > DENIALS_SHOWN:
        yield f"  and more: ebpf-egress log --run {status['id']} --decision deny"
    for row in status.get("failed", [])[:DENIALS_SHOWN]:
        yield from (f"  {line}" for line in failure(row))
    if status["state"] == "budget_exhausted":
        spent = status.get("ended_by") or status["id"]
        yield f"  to go on: ebpf-egress reauthorize {spent} --by WHO --ticket TICKET"
