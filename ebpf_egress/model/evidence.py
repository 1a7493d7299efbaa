"""`reach --json` and the other commands that present evidence give these types."""

from typing import Literal, TypedDict


class ChainCheck(TypedDict):
    """This says how much of one log's chain a command checked, and what it found."""

    folder: str
    node: str
    ok: bool
    checked: Literal["all", "read"]
    signatures: Literal["verified", "unchecked", "unsigned"]
    first: str | None  # These are the times of its first and last records.
    last: str | None
    message: str


class RuleInReach(TypedDict):
    """This rule put the destination in a run's reach, from `since` until `until`."""

    id: str
    destination: list[str]
    justification: str | None
    approved_by: str | None
    requested_by: str | None
    ticket: str | None  # A rule that a widening added has the ticket that its author typed.
    since: str
    until: str | None
    ended_by: Literal["expiry", "narrowing", "run-end"] | None
    expires_at: str | None
    expired: bool


class RunReach(TypedDict):
    """None stands for "unknown" in `could` and `did`."""

    id: str
    agent: str
    identity: str | None
    node: str
    within: str | None
    state: str
    observe: bool
    could: bool | None
    did: bool | None
    bytes_out: int
    exact: bool  # If not, `bytes_out` may include bytes from outside the period or to another path.
    denied: int
    lookups: int  # The run looked up this many matching names.
    rules: list[RuleInReach]
    destinations: dict[str, int]  # The key is `host:port`, and the value its share of `bytes_out`.


class ReachAnswer(TypedDict):
    destination: str
    since: str | None
    until: str | None
    complete: bool
    causes: list[str]  # These say why it is not complete.
    notes: list[str]
    bytes_out: int
    runs: list[RunReach]
    logs: list[ChainCheck]
