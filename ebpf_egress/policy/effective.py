"""A run's effective policy: an immutable value, and the ways to derive one from another."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

from ebpf_egress.config.sources import quoted, refusal, suggestion
from ebpf_egress.policy import stored
from ebpf_egress.policy.capabilities import CAPABILITIES, EVERYTHING, TUNNEL
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.index import HostTable, RuleIndex
from ebpf_egress.policy.payloads import PayloadClass
from ebpf_egress.policy.rules import Budget, Deny, Inbound, Rule

__all__ = ["Budget", "Credential", "Deny", "Destination", "Inbound", "PayloadClass", "Policy", "Rule"]


@dataclass(frozen=True)
class Policy:
    agent: str
    identity: str | None = None
    budget: Budget = field(default_factory=Budget)
    rules: tuple[Rule, ...] = ()
    deny: tuple[Deny, ...] = ()
    inbound: tuple[Inbound, ...] = ()
    payload_classes: Mapping[str, PayloadClass] = field(default_factory=dict, hash=False)
    sources: tuple[tuple[str, str], ...] = ()  # each file's name and SHA-256
    dropped: tuple[Rule, ...] = ()  # these allow nothing; they let a denial say why
    capped: tuple[str, ...] = ()  # the budget's limits that were stated: a default is no ceiling

    def to_json(self) -> dict[str, Any]:
        return stored.encode(vars(self))

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Policy":
        return cls(**stored.decode(value))

    @cached_property
    def hash(self) -> str:
        """SHA-256 of the meaning: moving or re-saving a file changes `sources`, but not this."""
        meaning = {key: value for key, value in self.to_json().items() if key != "sources"}
        return sha256(json.dumps(meaning, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

    def rule(self, id: str) -> Rule | None:
        return self._by_id.get(id)

    def with_budget(self, budget: Budget) -> "Policy":
        return replace(self, budget=budget)

    def widened(self, rules: Iterable[Rule]) -> "Policy":
        return replace(self, rules=(*self.rules, *rules))

    def narrowed(self, drops: Iterable[str]) -> "Policy":
        """Without each CLASS_OR_RULE[:CAPABILITY]. Dropping something twice is harmless."""
        policy = self
        for drop in dict.fromkeys(drops):
            name, capability = self.selector(drop)
            left: list[Rule | None] = []
            for rule in policy.rules:
                if not rule.named(name) or (capability and capability not in rule.capabilities):
                    left.append(rule)
                elif capability in (None, TUNNEL):
                    left.append(None)
                else:
                    left.append(rule.limited_to(EVERYTHING - {TUNNEL, capability}))
            policy = policy.keeping(left)
        return policy

    def keeping(self, left: Iterable[Rule | None]) -> "Policy":
        """With each rule replaced by what is left of it, if anything."""
        pairs = list(zip(self.rules, left, strict=True))
        lost = tuple(old for old, new in pairs if new is None or new.destinations != old.destinations)
        return replace(self, rules=tuple(new for _, new in pairs if new), dropped=self.dropped + lost)

    def selector(self, text: str) -> tuple[str, str | None]:
        """Read CLASS_OR_RULE[:CAPABILITY]."""
        name, colon, capability = (part.strip().lower() for part in text.partition(":"))
        known = {word.lower(): word for rule in self.rules + self.dropped for word in (rule.class_, rule.id)}
        if name not in known:
            raise refusal(f"no rule or class is named {quoted(name)}{suggestion(name, known.values())}")
        if colon and capability not in CAPABILITIES:
            raise refusal(f"unknown capability {quoted(capability)}{suggestion(capability, CAPABILITIES)}")
        return known[name], capability or None

    @cached_property
    def index(self) -> RuleIndex:
        return RuleIndex(self.rules)

    @cached_property
    def dropped_index(self) -> RuleIndex:
        return RuleIndex(self.dropped)

    def denial(self, host: str) -> Deny | None:
        """The `deny` entry that names this host or address, or covers this pattern."""
        found = self._denied.matching(host) if self.deny else None
        return found[0] if found else None

    @cached_property
    def _denied(self) -> HostTable[Deny]:
        return HostTable({host: entry for entry in reversed(self.deny) for host in entry.hosts})

    @cached_property
    def _by_id(self) -> dict[str, Rule]:
        return {rule.id: rule for rule in self.rules}
