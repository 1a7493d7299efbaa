"""A run, as the daemon holds it."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from ebpf_egress.kernel.ledger import boot_ns
from ebpf_egress.model.events import Event
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs.clock import Clock, uptime
from ebpf_egress.runs.denials import Denials
from ebpf_egress.runs.grants import Grants
from ebpf_egress.runs.lifecycle import Lifecycle
from ebpf_egress.runs.records import RunRecord

E = TypeVar("E", bound=Event)

REMEMBERED_CALLS = 32


class Run:
    def __init__(self, record: RunRecord, policy: Policy, life: Lifecycle | None = None) -> None:
        """Without `life`, it is as the record has it."""
        self.record = record
        self.names: Grants | None = None  # its sandbox's, which are kept after that has gone
        self.denials = Denials(record)
        self.revision = 0  # rises with each change of its policy
        self.rules_entered: set[int] = set()  # the numbers of those that are in the kernel
        self.next_expiry: float | None = None
        self.summarised = (uptime(), 0, 0)  # the time of its last summary, and the bytes and denials in it
        self.revoked_by: tuple[int, int | None] | None = None  # the operator's uid and sudo_uid
        self._life = life or record.lifecycle()
        self._changed = asyncio.Event()
        self.set_policy(policy)
        self.unsaved = self.policy_unsaved = False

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

    def advance(self, life: Lifecycle) -> None:
        """Only the manager calls this, with what `lifecycle.step` gave."""
        self._life = life
        self._changed.set()
        self._changed.clear()

    async def until(self, holds: Callable[[Lifecycle], bool]) -> None:
        while not holds(self._life):
            await self._changed.wait()

    def set_policy(self, policy: Policy) -> None:
        ids = self.record.rule_ids
        known = set(ids)
        ids += [rule.id for rule in policy.rules if rule.id not in known]
        self.rule_numbers = {rule_id: place + 1 for place, rule_id in enumerate(ids)}
        self.policy = policy
        self.revision += 1
        self.unsaved = self.policy_unsaved = True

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
        event.run_id, event.agent, event.identity = self.record.id, self.policy.agent, self.policy.identity
        event.sandbox = self.record.labels or None
        return event
