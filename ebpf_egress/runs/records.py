"""What is stored of a run.

A field that is added needs a default, so that older records load. One that we do not know is passed over, so
that a later release can be rolled back. Limits are not here, but in the policy, which refuses such a field.
"""

from msgspec import Struct, field, structs

from ebpf_egress.model.holds import RecoveryOptions
from ebpf_egress.model.status import (
    CredentialTotal,
    DenialTotal,
    FailureTotal,
    Hook,
    Labels,
    OnTerminal,
    ServiceLoss,
    State,
    Totals,
)
from ebpf_egress.runs.attach_points import AttachPoint
from ebpf_egress.runs.lifecycle import End, Lifecycle, Phase


class StoredApproval(Struct, frozen=True):
    by: str
    ticket: str
    uid: int
    sudo_uid: int | None
    restarts_task: bool


class RunRecord(Struct):
    id: str
    agent: str
    on_terminal: OnTerminal
    rule_ids: list[str]  # only ever appended to: a rule's number in the kernel is its place here, from 1
    number: int = 0
    # These two repeat the policy's, so that listing a run need not read it. The first release has neither.
    identity: str | None = None
    policy_hash: str | None = None
    observe: bool = False
    task: str | None = None
    labels: Labels | None = field(default=None, name="label")
    request_digest: str | None = field(default=None, name="request")  # to know the same `attach` again
    reauthorize_command: str | None = None
    approve_command: str | None = None
    recovery: RecoveryOptions = RecoveryOptions()
    was_refused: bool = False  # by a denial, in this run or in one whose sandbox it took over
    unapproved: int = 0  # its holds that were rejected or have expired
    relayed_reauthorizations: int = 0  # by the approver, in the chain of runs that led to this one
    approver_rejected: bool = False
    took_connections_of: int = 0  # the number of the run whose open connections carry on under this one
    parent: str | None = None
    within: str | None = None  # the run that it is a child of
    own_limits: list[str] = []  # the dimensions in which it has less than its parent or task
    task_ledger: int = 0  # the number of its task's ledger, if the task has a budget
    task_snapshot: str | None = None  # what it left of a task that a cluster keeps
    ended_by: str | None = None  # the ancestor whose end was its own
    ended_with_task: bool = False
    children: list[str] = []  # its latest, for `status`; the log has them all
    cut_short: list[str] = []  # its children that have no sandbox, and ended with it
    # who reauthorized it, until the runs that waited for that have been carried on
    authorized_by: StoredApproval | None = None
    inherited_rules: int = 0  # this many of the first `rule_ids` draw on the shares of its parent or task
    origins: dict[str, str] = {}  # for those of them that its parent knows by another id, that id
    aliases: list[str] = []  # the ids of earlier runs in this sandbox
    attach_point: AttachPoint | None = field(default=None, name="site")  # None until a sandbox claims it
    log_seq: int = 0  # the log's head when this was saved: what it says after that, this may not know
    started_at: float = 0
    started_boot: int = 0
    clock_offset: float = 0
    exit_status: int | None = None
    alerted: list[str] = []
    narrowings: int = 0
    # The latest control calls that made or widened it, each with the ids of the rules that it added.
    calls: dict[str, list[str]] = {}
    events_lost: int = 0  # of the kernel's count, how many are in the log
    denied: list[DenialTotal] = []  # by the resolver and the broker
    denials: int = 0
    credentials: list[CredentialTotal] = []
    failed: list[FailureTotal] = []
    totals: Totals | None = None  # the ledger's figures, as last saved
    service_lost: list[ServiceLoss] = []
    hosts: dict[str, list[str]] = {}  # the entries of its sandbox's hosts file that `attach` stated

    # The lifecycle. Only `at` writes these, and only `lifecycle` and the store read them.
    attached: bool = False
    start_logged: bool = field(default=False, name="announced")
    end_logged: bool = field(default=False, name="reported")
    state: State = "active"
    reason: str | None = None
    ended_at: float | None = None
    successor: str | None = None

    def at(self, life: Lifecycle) -> "RunRecord":
        """Give a copy that is ready to be stored."""
        end = life.stated_end
        return structs.replace(
            self,
            attached=life.has_sandbox,
            start_logged=life.start_logged,
            end_logged=life.end_logged,
            state=life.state,
            reason=end.reason if end else None,
            ended_at=end.at if end else None,
            successor=life.successor,
        )

    def without_counts(self) -> "RunRecord":
        """Give a copy that seldom changes. What it lacks is in the kernel or the log, or can be spared."""
        return structs.replace(
            self,
            log_seq=0,
            narrowings=0,
            events_lost=0,
            denials=0,
            denied=[],
            credentials=[],
            failed=[],
            totals=None,
            service_lost=[],
        )

    def lifecycle(self) -> Lifecycle:
        """Give the lifecycle as it was stored. What was under way then is left to recovery."""
        end = None if self.state == "active" else End(self.state, self.reason, self.ended_at or 0)
        if end and not self.end_logged:
            phase = Phase.ENDING
        elif end:
            phase = Phase.ENDED if self.attached else Phase.CLOSED
        elif self.attached:
            phase = Phase.ACTIVE if self.start_logged else Phase.STARTING
        else:
            phase = Phase.PENDING
        return Lifecycle(
            phase,
            reauthorized=phase is Phase.PENDING,
            has_sandbox=self.attached,
            start_logged=self.start_logged,
            end=end,
            end_logged=self.end_logged,
            successor=self.successor,
        )

    @property
    def hook(self) -> Hook | None:
        return self.attach_point.hook if self.attach_point else None

    @property
    def open(self) -> bool:
        """Whether a daemon that takes over has anything to do for it."""
        return self.attached or (self.state != "active" and not self.end_logged)
