"""Defines what `status --json` and `ebpf_egress.client` give. At run time each is a plain dictionary.

They are released, so a field may be added but never changed. Events use the same types for a run's totals.
"""

from typing import Literal, NotRequired, TypedDict

State = Literal["active", "completed", "budget_exhausted", "expired", "revoked"]
Hook = Literal["run", "cgroup", "interface", "container", "open"]
OnTerminal = Literal["kill", "freeze", "isolate"]
OnDeny = Literal["refuse", "explain", "hold"]
# The caller of `attach` says in these what the sandbox is, such as a container's id or a pod's name.
Labels = dict[str, object]
INVOCATION_LABEL = "systemd_invocation_id"  # The run of a unit that has our drop-in carries this label.


class Usage(TypedDict):
    """This is the use of one dimension. A limit of None is unlimited."""

    used: int | float
    limit: int | float | None


BudgetUsage = dict[str, Usage]  # The key is the dimension's name.


class ShareUsage(TypedDict):
    """This is the use of a class's or a rule's share."""

    kind: Literal["class", "rule"]
    name: str
    separate: bool  # Its bytes are not counted in the run's `bytes_out`.
    bytes_out: Usage
    destinations: NotRequired[Usage]  # A class has this.
    requests: NotRequired[Usage]  # A rule that limits them has this.


class TaskStatus(TypedDict):
    """This is the one budget that all the runs of a task draw on."""

    state: State
    reason: str | None
    budget: BudgetUsage
    shares: list[ShareUsage]


class Endpoint(TypedDict):
    """This is a destination, as far as it is known."""

    host: str | None
    ip: str | None
    port: int | None


class DestinationTotal(Endpoint):
    """This is the kernel's total for one destination. Port 0 is the lookup of a name."""

    inbound: NotRequired[bool]
    bytes_out: int
    counted: bool


class DenialTotal(Endpoint):
    """This is one distinct denial, with how often it happened."""

    protocol: str | None
    layer: str
    reason: str
    scheme: NotRequired[str]
    method: NotRequired[str]
    path: NotRequired[str]
    search_domain: NotRequired[str]
    capability: NotRequired[str]  # The nearest rule lacks this.
    answered: NotRequired[bool]  # This lookup got an address of ours, under --on-deny explain or hold.
    count: int
    id: NotRequired[str]  # Only a status has this, which `approve` takes.
    suggestion: NotRequired[str | None]  # Only a status has this: the rule that would allow it.


class FailureTotal(Endpoint):
    """This is one distinct failure of work that the contract allows, with how often it happened."""

    reason: str
    cause: str | None
    remedy: str
    count: int


class CredentialTotal(TypedDict):
    """This many requests presented one credential to one destination, under one rule."""

    name: str
    owner: str  # It is an identity, "shared", or "agent" for the agent's own.
    host: str | None
    port: int | None
    rule: str | None
    count: int


class RefusedDebit(Endpoint):
    """This debit did not fit, and so ended the run."""

    inbound: NotRequired[bool]
    bytes_out: int
    destinations: int
    rule: str | None


OutageCause = Literal["daemon-down", "daemon-stalled", "log-unwritable"]


class ServiceLoss(TypedDict):
    """For this long in all, a run's lookups and inspected requests failed or waited too long."""

    cause: str  # It is an OutageCause, or one that a later release has added.
    times: int
    seconds: float


class Totals(TypedDict):
    """These are a run's figures. The destinations' bytes add up to the budget's and the separate shares'."""

    budget: BudgetUsage
    shares: NotRequired[list[ShareUsage]]
    denials: int
    destinations: list[DestinationTotal]
    denied: list[DenialTotal]
    refused: NotRequired[RefusedDebit | None]


class PendingDenial(TypedDict):
    """This denial is held. `rule` is the narrowest rule that would allow it, as a contract would state it."""

    id: str
    run_id: str
    agent: str
    destination: Endpoint
    scheme: str
    method: str | None
    path: str | None
    reason: str
    rule: dict[str, object]
    held_at: str
    expires_at: str
    waiting: int  # This many like requests wait. With none, their client has given up.


class RunStatus(TypedDict):
    id: str
    agent: str
    identity: str | None
    state: State
    reason: str | None
    budget: BudgetUsage
    shares: NotRequired[list[ShareUsage]]  # A daemon of the first release leaves this out.
    denials: int
    hook: Hook | None
    attached: bool
    unclaimed: bool  # The run is a pending reauthorization, which no sandbox has taken up yet.
    observe: bool
    on_terminal: OnTerminal
    task: str | None
    within: NotRequired[
        str | None
    ]  # This is its parent. A daemon of the first release leaves these three out.
    ended_by: NotRequired[str | None]  # This is the ancestor whose end was its own.
    task_snapshot: NotRequired[str]  # Only the Kubernetes node agent reads this.
    task_budget: NotRequired[TaskStatus | None]
    parent: str | None
    successor: str | None
    sandbox: Labels | None
    policy_hash: str
    started_at: str
    ended_at: str | None
    exit_status: int | None
    service_lost: NotRequired[list[ServiceLoss]]  # A daemon of the first release leaves this out.
    on_deny: NotRequired[OnDeny]
    failed_on_deny: NotRequired[bool]  # It has --fail-on-deny, and something was denied.
    # A list of runs leaves these out.
    descendants: NotRequired[list["RunStatus"]]  # Only `status RUN` has these, each after its parent.
    destinations: NotRequired[list[DestinationTotal]]
    denied: NotRequired[list[DenialTotal]]
    credentials: NotRequired[list[CredentialTotal]]
    failed: NotRequired[list[FailureTotal]]  # The latest comes first.
    refused: NotRequired[RefusedDebit | None]


class CommandResult(RunStatus):
    returncode: int  # `ebpf-egress run` exits with this.
    stdout: bytes | None  # Each is None unless it was captured.
    stderr: bytes | None


class WidenedStatus(RunStatus):
    added: list[str]  # These are the ids of the new rules.
    warnings: list[str]
    grants: NotRequired[list[str]]  # This puts each new rule into words.
    still_denied: NotRequired[list[str]]  # The run has tried these on the new rules' hosts.


class LogHealth(TypedDict):
    seq: int
    hash: str
    writable: bool
    export_lag: NotRequired[int]  # A daemon of the first release leaves this out.


class HealthCheck(TypedDict):
    """This is the result of one of the daemon's checks. Only `fail` makes the node unhealthy."""

    name: str
    level: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str | None


class NodeHealth(TypedDict):
    """The fields that only a daemon knows are None while it is down."""

    name: str
    daemon: Literal["up", "down"]
    pid: int | None
    version: str | None
    healthy: bool
    problems: list[str]
    log: LogHealth | None
    outbox_pending: int | None
    events_lost: int | None
    runs: dict[State, int]
    broker_pids: list[int]
    checks: NotRequired[list[HealthCheck]]  # A daemon that is down, or of the first release, gives none.


class NodeStatus(TypedDict):
    node: NodeHealth
    runs: list[RunStatus]
    pending: NotRequired[list[PendingDenial]]
