"""A run, as the daemon holds it."""

import asyncio
import time
from collections.abc import Callable
from functools import cached_property
from typing import Literal, TypeVar

from ebpf_egress.kernel.control import boot_ns
from ebpf_egress.model.events import Event, FlowAtEnd
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs.accounts import Account
from ebpf_egress.runs.clock import Clock, uptime
from ebpf_egress.runs.credential_use import CredentialUse
from ebpf_egress.runs.denials import Denials
from ebpf_egress.runs.grants import Grants
from ebpf_egress.runs.lifecycle import SUPERSEDED, Lifecycle
from ebpf_egress.runs.records import RunRecord

E = TypeVar("E", bound=Event)

REMEMBERED_CALLS = 32


class Run:
    def __init__(
        self, record: RunRecord, policy: "Policy | Callable[[Run], Policy]", life: Lifecycle | None = None
    ) -> None:
        """`policy` may be a way to read it, for when it is needed. Without `life`, the record's holds."""
        self.record = record
        self.names: Grants | None = None  # its sandbox's, which are kept after that has gone
        self.above: Account | None = None  # its parent or its task, for as long as it has a ledger
        self.behind_proxy = False
        # By address, this has the names in a hosts file that the address guard refuses.
        self.guarded_hosts: dict[str, str] = {}
        self.denials = Denials(record)
        self.credential_use = CredentialUse(record)
        self.revision = 0  # rises with each change of its policy
        self.rules_entered: set[int] = set()  # the numbers of those that are in the kernel
        self.tally_entries = 0  # as its ledger last gave them
        self.expiries_due = (-1, 0.0)  # under this revision, no rule's expiry is to be logged before this
        self.next_expiry: float | None = None
        self.summarised = (uptime(), 0, 0)  # the time of its last summary, and the bytes and denials in it
        # These are the time and rule of its first contact through the kernel, by host and port.
        self.first_contacts: dict[tuple[str | None, int | None], tuple[str, str | None]] = {}
        self.open_flows: list[FlowAtEnd] = []  # those that its end cut
        self.revoked_by: tuple[int, int | None] | None = None  # the operator's uid and sudo_uid
        self.revocation: tuple[str | None, str | None] = None, None  # the --by and --ticket of `revoke`
        self.superseding = False  # `reauthorize --now` is about to end it, or a run above it
        self.discarded = False  # `reauthorize --discard` has reset its connections
        self.rules_carried: set[int] = set()  # the numbers of those that its predecessor's flows may be under
        self._life = life or record.lifecycle()
        self._changed = asyncio.Event()
        self.changing = asyncio.Lock()  # held while its next policy is worked out
        # What was found damaged in the store, until that is acted on. A policy was restored from the log.
        self.damage: Literal["record", "policy"] | None = None
        if isinstance(policy, Policy):
            self.set_policy(policy)
        else:
            self._read_policy = policy
        self.unsaved = self.policy_unsaved = False

    @cached_property
    def policy(self) -> Policy:
        self._take_policy(self._read_policy(self))
        return self.policy

    @property
    def dialling_policy(self) -> Policy:
        """The broker is given addresses under this, which has the rules of `approve --once` too."""
        return self.denials.once.beside(self.policy)

    @property
    def identity(self) -> str | None:
        return self.record.identity if self.record.policy_hash else self.policy.identity

    @property
    def policy_hash(self) -> str:
        return self.record.policy_hash or self.policy.hash

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def number(self) -> int:
        return self.record.number

    @property
    def life(self) -> Lifecycle:
        return self._life

    @property
    def active(self) -> bool:
        return self._life.end is None

    @property
    def superseded(self) -> bool:
        return bool(self._life.end and self._life.end.reason == SUPERSEDED)

    @property
    def keeps_connections(self) -> bool:
        """Whether it has ended, and its connections wait for a reauthorization."""
        frozen = self.record.on_terminal == "freeze" and self._life.state in ("budget_exhausted", "expired")
        return (frozen or self.superseded) and self._life.keeps_sandbox and not self.discarded

    @property
    def stalls(self) -> bool:
        """Whether a send that meets its end is held back, and not refused."""
        if self.active:
            return self.record.on_terminal == "freeze" or self.superseding
        return self.keeps_connections

    def advance(self, life: Lifecycle) -> None:
        """Only the manager calls this, with what `lifecycle.step` gave."""
        self._life = life
        self._changed.set()
        self._changed.clear()

    async def until(self, holds: Callable[[Lifecycle], bool]) -> None:
        while not holds(self._life):
            await self._changed.wait()

    def read_policy(self) -> Policy:
        """Read the policy now if that has not been done, so that `damage` says whether it was whole."""
        return self.policy

    def set_policy(self, policy: Policy) -> None:
        self._take_policy(policy)
        self.revision += 1
        self.unsaved = self.policy_unsaved = True

    def _take_policy(self, policy: Policy) -> None:
        record, known = self.record, set(self.record.rule_ids)
        record.rule_ids += [rule.id for rule in policy.rules if rule.id not in known]
        self.rule_numbers = {rule_id: place + 1 for place, rule_id in enumerate(record.rule_ids)}
        self.policy, record.identity, record.policy_hash = policy, policy.identity, policy.hash

    def rule_id(self, number: int) -> str | None:
        """Give the id of the rule that the kernel knows by this number."""
        return self.record.rule_ids[number - 1] if 0 < number <= len(self.record.rule_ids) else None

    def origin_of(self, rule_id: str) -> str | None:
        """Give the id that a rule has in its parent or task, unless it was added by widening this run."""
        inherited = self.rule_numbers[rule_id] <= self.record.inherited_rules
        return self.record.origins.get(rule_id, rule_id) if inherited else None

    def remember_call(self, call_id: str | None, added_rules: list[str]) -> None:
        """A command repeats its call if the daemon dies before answering, but it must count once."""
        calls = self.record.calls
        if call_id:
            calls[call_id] = added_rules
        if len(calls) > REMEMBERED_CALLS:
            del calls[next(iter(calls))]

    def start_clock(self, clock: Clock) -> None:
        """Its window starts now."""
        record = self.record
        record.started_at, record.started_boot, record.clock_offset = time.time(), boot_ns(), clock.offset()

    def now(self) -> float:
        """Give Unix time as it would be had nobody set the clock since the run began."""
        return self.record.clock_offset + uptime()

    def boot_time(self, moment: float) -> int:
        """Give the same moment on the kernel's clock, where 0 would mean a dropped rule."""
        return max(int((moment - self.record.clock_offset) * 1e9), 1)

    def own(self, event: E) -> E:
        """Mark an event as this run's."""
        event.run_id, event.agent, event.identity = self.record.id, self.record.agent, self.identity
        event.sandbox, event.within = self.record.labels or None, self.record.within
        return event
