"""A run, as the daemon holds it."""

import asyncio
from typing import TYPE_CHECKING

from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.denials import Denials
from ebpf_egress.runs.grants import Grants
from ebpf_egress.runs.records import ACTIVE, Json, Record

if TYPE_CHECKING:
    from ebpf_egress.runs.sandbox import Sandbox


class Run:
    def __init__(self, record: Record, policy: Policy) -> None:
        self.record = record
        self.sandbox: Sandbox | None = None
        self.names: Grants | None = None  # its sandbox's, kept after that has gone
        self.denials = Denials(record)
        self.revision = 0
        self.rules_entered: set[int] = set()
        self.next_expiry: float | None = None
        self.summarised = (uptime(), 0, 0)  # when, and the bytes and denials that it told of
        self.concluded = asyncio.Event()  # its end has been acted on and logged
        self.unsaved = False
        self.ended_by: Json | None = None  # the operator who revoked it
        self.adopt_policy(policy)

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def number(self) -> int:
        return self.record.number

    @property
    def active(self) -> bool:
        return self.record.state == ACTIVE

    def adopt_policy(self, policy: Policy) -> None:
        ids = self.record.rule_ids
        known = set(ids)
        ids += [rule.id for rule in policy.rules if rule.id not in known]
        self.rule_numbers = {rule_id: place + 1 for place, rule_id in enumerate(ids)}
        self.policy = policy
        self.revision += 1

    def now(self) -> float:
        """Unix time as it would be had nobody set the clock since the run began."""
        return self.record.clock_offset + uptime()

    def boot_time(self, moment: float) -> int:
        """The same moment for the kernel, where 0 would mean a dropped rule."""
        return max(int((moment - self.record.clock_offset) * 1e9), 1)

    def event(self, kind: str, /, **fields: object) -> Json:
        event = {
            "event": kind,
            "run_id": self.id,
            "agent": self.policy.agent,
            "identity": self.policy.identity,
        }
        return {**event, "sandbox": self.record.label, **fields} if self.record.label else {**event, **fields}

    def policy_fields(self) -> Json:
        return {"policy": self.policy.to_json(), "policy_hash": self.policy.hash}
