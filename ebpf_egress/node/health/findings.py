"""Defines what a check finds, and sums up one check's findings for `status` and `doctor`."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from ebpf_egress.model.status import HealthCheck

MOST_FINDINGS = 10
WARNING_SHARE = 0.8  # A check warns once this much of a limit is in use.


class HealthFinding(NamedTuple):
    """One thing is wrong. `fail` makes the node unhealthy, and `warn` does not.

    `subject` tells it from the check's other findings, and stays the same while figures in `cause` change.
    """

    level: Literal["warn", "fail"]
    cause: str
    remedy: str
    subject: str = ""

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


def worst_first(findings: Sequence[HealthFinding]) -> list[HealthFinding]:
    """Give at most MOST_FINDINGS, in a stable order. The last one says how many were left out."""
    ordered = sorted(findings, key=lambda finding: (finding.level != "fail", finding.subject))
    shown = ordered[:MOST_FINDINGS]
    if more := len(ordered) - len(shown):
        shown[-1] = shown[-1]._replace(cause=f"{shown[-1].cause} (and {more} more)")
    return shown


def summary(name: str, findings: Sequence[HealthFinding], when_ok: str | Callable[[], str]) -> HealthCheck:
    if not findings:
        detail = when_ok if isinstance(when_ok, str) else when_ok()
        return HealthCheck(name=name, level="ok", detail=detail, remedy=None)
    return HealthCheck(
        name=name,
        level="fail" if any(finding.level == "fail" for finding in findings) else "warn",
        detail="; ".join(finding.cause for finding in findings),
        remedy="; ".join(dict.fromkeys(finding.remedy for finding in findings)),
    )
