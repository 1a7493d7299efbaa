"""What is stored of a run and its sandbox. A field added later needs a default, so that old records load."""

from dataclasses import dataclass, field, fields
from typing import Any

from ebpf_egress.kernel.structs import RunState
from ebpf_egress.model.reasons import Reason

Json = dict[str, Any]

ACTIVE, COMPLETED, EXHAUSTED, EXPIRED, REVOKED = (
    "active",
    "completed",
    "budget_exhausted",
    "expired",
    "revoked",
)

# The whole state machine: the kernel's ledger goes from active to one of the others, for good.
STATES = {
    RunState.ACTIVE: ACTIVE,
    RunState.COMPLETED: COMPLETED,
    RunState.EXHAUSTED: EXHAUSTED,
    RunState.EXPIRED: EXPIRED,
    RunState.REVOKED: REVOKED,
}
SPENT = {
    Reason.BYTES_EXHAUSTED: "bytes_out",
    Reason.DESTINATIONS_EXHAUSTED: "destinations",
    Reason.NAMES_EXHAUSTED: "names",
    Reason.RULE_BYTES_EXHAUSTED: "rule_bytes_out",
    Reason.WINDOW_OVER: "window",
}


@dataclass
class Site:
    """Where a sandbox is, and how to know it again."""

    hook: str  # run, cgroup, interface or container
    number: int = 0
    cgroup: list[Any] | None = None  # path and id of the one that has our hooks
    processes: list[Any] | None = None  # the same for one that is only killed or frozen
    links: list[list[Any]] = field(default_factory=list)
    namespace: int | None = None  # the inode of its network namespace, if that is not the node's
    owner: list[int] | None = None  # pid and start time of the `run` command


@dataclass
class Record:
    id: str
    agent: str
    on_terminal: str
    rule_ids: list[str]  # only ever appended to: a rule's number in the kernel is its place here, from 1
    number: int = 0
    observe: bool = False
    task: str | None = None
    label: Json | None = None  # the container or pod
    request: str | None = None  # a digest of what was asked for, to know the same `attach` again
    reauthorize_command: str | None = None
    parent: str | None = None
    successor: str | None = None
    aliases: list[str] = field(default_factory=list)  # the ids of earlier runs in this sandbox
    site: Site | None = None  # None for a reauthorized run that nobody has claimed yet
    attached: bool = False
    announced: bool = False  # `run_started` is in the log
    reported: bool = False  # `run_ended` is in the log
    log_seq: int = 0  # the log's head when this was saved: what it says after that, this may not know
    started_at: float = 0
    started_boot: int = 0
    clock_offset: float = 0
    state: str = ACTIVE
    reason: str | None = None
    ended_at: float | None = None
    exit_status: int | None = None
    alerted: list[str] = field(default_factory=list)
    narrowings: int = 0
    events_lost: int = 0  # of the kernel's count, how many are in the log
    denied: list[Json] = field(default_factory=list)  # by the resolver and the broker
    denials: int = 0
    totals: Json | None = None  # the ledger's figures, as last saved

    @property
    def unclaimed(self) -> bool:
        return self.site is None and self.state == ACTIVE

    @property
    def open(self) -> bool:
        """Is there anything left for a daemon to do?"""
        return self.attached or (self.state != ACTIVE and not self.reported)

    def to_json(self) -> Json:
        return {**vars(self), "site": self.site and vars(self.site)}

    @classmethod
    def from_json(cls, value: Json) -> "Record":
        record = cls(**_known(cls, value))
        record.site = value["site"] and Site(**_known(Site, value["site"]))
        return record


def _known(kind: type[Site | Record], value: Json) -> Json:
    """A later release may have added fields, and been rolled back."""
    return {field.name: value[field.name] for field in fields(kind) if field.name in value}
