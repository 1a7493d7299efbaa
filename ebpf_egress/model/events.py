"""These are the events of the audit log, as `docs/audit.md` lists them.

A field is left out of a record while it has its default. One that is written as null when it has no value,
but that some records lack, has the default UNSET.
"""

from typing import ClassVar, Literal, get_args

from msgspec import UNSET, Struct, UnsetType, field

from ebpf_egress.model.reconciliation import (
    DeniedAttempt,
    Descendant,
    LedgerAndLog,
    ReachedDestination,
    ReconcileFinding,
    RuleUse,
)
from ebpf_egress.model.status import (
    BudgetUsage,
    CredentialTotal,
    DenialTotal,
    DestinationTotal,
    Labels,
    RefusedDebit,
    ServiceLoss,
    ShareUsage,
    State,
)
from ebpf_egress.model.stored_policy import StoredPolicy, StoredRule


class Event(Struct, kw_only=True, omit_defaults=True, tag_field="event"):
    """The log fills in `seq`, `node`, `prev` and `hash` in its own copy, and `ts` unless it is set."""

    name: ClassVar[str]  # The record's `event` field has this value.

    seq: int = 0
    ts: str = ""
    node: str = ""
    prev: str = ""
    hash: str = ""
    # An event about a run has these.
    run_id: str = ""
    agent: str = ""
    identity: str | UnsetType | None = UNSET
    sandbox: Labels | None = None
    within: str | None = None


class EventDestination(Struct, gc=False):
    host: str | None = None
    ip: str | None = None
    port: int | None = None


class Process(Struct, frozen=True, gc=False):
    pid: int
    comm: str


class Charge(Struct, frozen=True, gc=False):
    """This is what one decision cost."""

    bytes_out: int = 0
    destinations: int = 0


Remaining = dict[str, int | None]  # The key is the dimension's name, and None is unlimited.


class DecisionEvent(Event, kw_only=True, tag="decision"):
    decision: Literal["allow", "deny"]
    reason: str
    detail: str | None = None
    id: str | None = None  # A denial that `approve` takes has this.
    held: str | None = None  # This is a HoldOutcome.
    answered: bool = False  # This denied lookup got an address of ours, under --on-deny.
    would_deny: bool = False
    class_: str | UnsetType = field(default=UNSET, name="class")
    capability: str | UnsetType | None = UNSET
    payload_class: str | UnsetType | None = UNSET
    rule: str | UnsetType | None = UNSET
    nearest_rule: str | UnsetType | None = UNSET
    justification: str | UnsetType | None = UNSET
    layer: str
    protocol: str | None
    destination: EventDestination
    inbound: bool = False
    search_domain: str | None = None
    process: Process | UnsetType | None = UNSET
    debit: Charge
    remaining: Remaining | None = None
    count: int | None = None  # It is set if the event stands for that many like decisions.
    # The broker adds these for a request.
    scheme: str | None = None
    method: str | None = None
    path: str | None = None
    status: int | None = None
    operation: tuple[str, ...] | None = None
    redacted: int | None = None  # It counts the secrets that were masked.
    cookies_stripped: bool = False
    response_capability: str | None = None
    credential: str | None = None
    credential_owners: dict[str, str] | None = None  # Only a request's first event has this.
    declined_upgrade: str | None = None
    error: str | None = None
    # The events about one brokered flow that left have the same `flow`, and `part` counts them from 0.
    flow: int | None = None
    part: int = 0
    # A denial has this if it came after the request was sent. It says which side was stopped.
    stopped: Literal["request", "response"] | None = None
    # Work that the contract allows has these if it failed all the same.
    cause: str | None = None
    remedy: str | None = None

    @property
    def is_denial(self) -> bool:
        """It was denied, or let through only because its run is in observe mode."""
        return self.decision == "deny" or self.would_deny


class FlowSent(Event, kw_only=True, tag="flow_sent"):
    """A streamed request sent these bytes after its decision was logged."""

    flow: int
    part: int
    started_at: str
    destination: EventDestination
    path: str | None
    rule: str | None
    debit: Charge
    error: str | None = None


BrokerEvent = DecisionEvent | FlowSent


class FlowAtEnd(Struct, kw_only=True, omit_defaults=True):
    """This request or connection was open when its run ended."""

    destination: EventDestination
    started_at: str | None
    bytes_out: int
    rule: str | None = None
    flow: int | None = None
    method: str | None = None
    path: str | None = None


class RunStarted(Event, kw_only=True, tag="run_started"):
    policy: StoredPolicy
    policy_hash: str
    on_terminal: str
    observe: bool
    task: str | None
    parent: str | None
    hook: str | None
    on_deny: str = "refuse"


class ChildStarted(Event, kw_only=True, tag="child_started"):
    """This is an event of the parent, whose totals include the child's from now on."""

    child: str


class Narrowed(Event, kw_only=True, tag="narrowed"):
    drop: list[str]
    by: str
    rule: str | None = None  # It names the rule whose `then_drop` this was.
    uid: int | None
    sudo_uid: int | None = None
    policy: StoredPolicy
    policy_hash: str


class Authorization(Event, kw_only=True):
    """A person has given a run more. They typed `by` and `ticket`, and the kernel gave `uid`."""

    by: str
    ticket: str
    uid: int
    sudo_uid: int | None = None
    call_id: str | None = None  # Each attempt of one command has the same id, so that it is applied once.
    via: str | None = None  # This is `approver` if the node's approver relayed the decision.
    policy: StoredPolicy
    policy_hash: str


class Widened(Authorization, kw_only=True, tag="widened"):
    expires_at: float | None
    rules: tuple[StoredRule, ...]
    budget: BudgetUsage
    approves: str | None = None  # This is the id of the denial that was approved.
    once: bool = False  # One request may use `rules`, which are therefore not in `policy`.


class Held(Event, kw_only=True, tag="held"):
    id: str
    destination: EventDestination
    scheme: str
    method: str | None
    path: str | None
    reason: str
    rule: dict[str, object]
    expires_at: str
    process: Process | None


class Rejected(Event, kw_only=True, tag="rejected"):
    id: str
    by: str
    ticket: str | None
    uid: int
    sudo_uid: int | None = None
    via: str | None = None


class Reauthorized(Authorization, kw_only=True, tag="reauthorized"):
    parent: str | None
    budget: BudgetUsage | None = None
    discard: bool = False


class RuleExpired(Event, kw_only=True, tag="rule_expired"):
    rule: str
    destinations: tuple[str, ...]
    expires_at: str
    justification: str | None
    approved_by: str | None = None


class TotalsEvent(Event, kw_only=True):
    state: State
    reason: str | None
    budget: BudgetUsage
    shares: list[ShareUsage] = []
    denials: int
    destinations: list[DestinationTotal]
    denied: list[DenialTotal]
    refused: RefusedDebit | UnsetType | None = UNSET
    service_lost: list[ServiceLoss] = []
    credentials: list[CredentialTotal] = []


class Summary(TotalsEvent, kw_only=True, tag="summary"):
    pass


class RunEnded(TotalsEvent, kw_only=True, tag="run_ended"):
    exit_status: int | None
    task_snapshot: str | None = None  # On Kubernetes, the task's next run starts from this.
    ended_by: str | None = None  # This is the ancestor whose end was its own.
    ended_with_task: bool = False  # The end of its task's budget was its own.
    open_flows: list[FlowAtEnd] = []
    open_flows_left_out: int = 0
    # A run that an operator revoked has these.
    uid: int | None = None
    sudo_uid: int | None = None
    by: str | None = None
    ticket: str | None = None
    keeps_connections: bool = False  # They, and the send in `refused`, wait for a reauthorization.


class Reconciled(Event, kw_only=True, tag="reconciled"):
    state: str
    ok: bool
    totals: dict[str, LedgerAndLog] | None
    events_lost: int
    unaccounted_bytes: int | None = None
    findings: list[ReconcileFinding]
    destinations: list[ReachedDestination]
    attempts: list[DeniedAttempt]
    rules: list[RuleUse]
    unused_rules: list[str]
    descendants: list[Descendant] = []
    left_out: dict[str, int]


class Detached(Event, kw_only=True, tag="detached"):
    uid: int
    sudo_uid: int | None = None


class Alert(Event, kw_only=True, tag="alert"):
    kind: str
    message: str
    # An alert of the kind `budget` has these.
    dimension: str | None = None
    used: int | float | None = None
    limit: int | float | None = None
    # An alert of the kind `reconcile` has this.
    findings: list[ReconcileFinding] | None = None
    # An alert of the kind `denial-rate` has these.
    denials: int | None = None
    decisions: int | None = None
    usual_rate: float | None = None
    # An alert of the kind `new-denied-destinations` has this.
    destinations: list[str] | None = None
    # An alert of the kind `credential-masked` has this, and `destinations`.
    credential: str | None = None
    # An alert of the kind `denial-cluster` or `denied-class` has this, `denials` and `destinations`.
    class_: str | None = field(default=None, name="class")
    # An alert of the kind `health` has these.
    check: str | None = None
    level: str | None = None


class EventsLost(Event, kw_only=True, tag="events_lost"):
    count: int
    cause: str | None = None


class DaemonRecovered(Event, kw_only=True, tag="daemon_recovered"):
    runs: int
    rebooted: bool


class LogRepaired(Event, kw_only=True, tag="log_repaired"):
    bytes: int
    fragment: str


class LogResumed(Event, kw_only=True, tag="log_resumed"):
    since: str
    cause: str | None
    refused: int


class LogPruned(Event, kw_only=True, tag="log_pruned"):
    from_seq: int
    through_seq: int
    cause: str = "retention"  # It is `size` if the cap removed them.


class Endorsement(Struct, frozen=True):
    """The node's earlier key `by` signed its next one."""

    key: str
    by: str
    signature: str


class Checkpoint(Event, kw_only=True, tag="checkpoint"):
    # These are the node's settings at the time, so that pruning can be checked against them.
    retention: float | None
    max_bytes: int | None = None
    # The checkpoint that starts a file has the time of the last write to the file before.
    last_file_ended: str | None = None
    key: str = ""
    endorsements: list[Endorsement] = []
    signature: str = ""


AnyEvent = (
    DecisionEvent
    | FlowSent
    | RunStarted
    | ChildStarted
    | Narrowed
    | Widened
    | Held
    | Rejected
    | Reauthorized
    | Summary
    | RunEnded
    | Reconciled
    | Detached
    | Alert
    | EventsLost
    | DaemonRecovered
    | LogRepaired
    | LogResumed
    | LogPruned
    | Checkpoint
    | RuleExpired
)

EVENT_TYPES: dict[str, type[Event]] = {kind.__struct_config__.tag: kind for kind in get_args(AnyEvent)}
for _name, _type in EVENT_TYPES.items():
    _type.name = _name
