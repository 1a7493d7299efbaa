"""`reconcile --json` and `ebpf_egress.client.reconcile` give these types. Their fields are released."""

from typing import NotRequired, TypedDict


class ReconcileFinding(TypedDict):
    kind: str
    destination: str | None
    message: str
    # A finding of the kind `unaccounted` has its size, and what the log shows may have caused it.
    bytes_out: NotRequired[int]
    cause: NotRequired[str]
    run_id: NotRequired[str]  # A finding about a descendant names it.


class LedgerAndLog(TypedDict):
    """Gives one dimension as the ledger has it, and as the log's destinations add up."""

    ledger: int | float
    log: int


ReachedDestination = TypedDict(
    "ReachedDestination",
    {
        "destination": str,
        "class": str,
        "declared": bool,
        "rules": list[str],
        "capabilities": list[str],
        "decisions": int,
        "bytes_out": int | None,
    },
)


class DeniedAttempt(TypedDict):
    destination: str
    reason: str
    count: int


class RuleUse(TypedDict):
    id: str
    declared: list[str]
    observed: list[str]


class Descendant(TypedDict):
    run_id: str
    within: str
    state: str
    ok: bool
    bytes_out: int | None  # This includes its own descendants'. It is None until the log has its totals.


class Reconciliation(TypedDict):
    run_id: str
    agent: str
    state: str
    ok: bool
    totals: dict[str, LedgerAndLog] | None
    events_lost: int
    unaccounted_bytes: int | None  # It is None until the run has ended.
    findings: list[ReconcileFinding]
    destinations: list[ReachedDestination]
    attempts: list[DeniedAttempt]
    rules: list[RuleUse]
    unused_rules: list[str]
    descendants: NotRequired[list[Descendant]]  # All the other fields cover these runs too.
    left_out: dict[str, int]  # This says how many rows were cut from each list that was too long.
