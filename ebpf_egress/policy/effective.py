"""A run's effective policy: an immutable value, and the ways to derive one from another."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from ipaddress import ip_network

import msgspec

from ebpf_egress.config.sources import quoted, refusal, suggestion
from ebpf_egress.model.stored_policy import (
    VERSION,
    StoredBudget,
    StoredDeny,
    StoredPolicy,
    StoredSource,
)
from ebpf_egress.policy import first_release, stored
from ebpf_egress.policy.capabilities import CAPABILITIES, EVERYTHING, TUNNEL
from ebpf_egress.policy.credentials import PLACEHOLDER
from ebpf_egress.policy.destinations import parse_ports
from ebpf_egress.policy.index import HostTable, RuleIndex
from ebpf_egress.policy.payloads import BUILT_IN, PayloadClass
from ebpf_egress.policy.rules import Budget, Deny, Inbound, Rule

# The log gives this as the id of the entry in `deny` that comes from the node's settings.
NODE_DENY = "node-deny"


@dataclass(frozen=True)
class Policy:
    agent: str
    identity: str | None = None
    budget: Budget = field(default_factory=Budget)
    rules: tuple[Rule, ...] = ()
    deny: tuple[Deny, ...] = ()
    inbound: tuple[Inbound, ...] = ()
    payload_classes: Mapping[str, PayloadClass] = field(default_factory=dict, hash=False)
    sources: tuple[tuple[str, str], ...] = ()
    """Each pair is the name and the SHA-256 of a file that the policy was read from."""
    dropped: tuple[Rule, ...] = ()
    """Narrowing took these rules away. They allow nothing, and are kept so that a denial can say why."""
    capped: tuple[str, ...] = ()
    """These keys of the budget were stated. A run may ask for more than a default, but not than these."""

    @property
    def placeholders(self) -> dict[str, str]:
        """The sandbox gets these variables. A dropped rule's count too, or the caller's value would enter."""
        credentials = (rule.credential for rule in self.rules + self.dropped if rule.credential)
        return {name: PLACEHOLDER for each in credentials for part in each.injected for name in part.env}

    def to_stored(self) -> StoredPolicy:
        return self._stored

    @classmethod
    def from_stored(cls, policy: StoredPolicy) -> "Policy":
        """Raise PolicyError if the policy has a version or a value that this release does not know."""
        stored.check_version(policy.version)
        try:
            return cls(
                agent=policy.agent,
                identity=policy.identity,
                budget=Budget(**msgspec.structs.asdict(policy.budget)),
                rules=tuple(map(stored.decode_rule, policy.rules)),
                deny=tuple(Deny(entry.hosts, entry.id, entry.class_) for entry in policy.deny),
                inbound=tuple(
                    Inbound(parse_ports(str(i.port)), tuple(map(ip_network, i.sources)))
                    for i in policy.inbound
                ),
                payload_classes={
                    name: stored.decode_payload_class(name, payload)
                    for name, payload in policy.payload_classes.items()
                },
                sources=tuple((source.name, source.sha256) for source in policy.sources),
                dropped=tuple(map(stored.decode_rule, policy.dropped)),
                capped=policy.capped,
            )
        except ValueError as error:
            raise stored.unreadable(error) from None

    @classmethod
    def from_json(cls, data: bytes) -> "Policy":
        """Raise PolicyError unless this release understands all of the stored policy."""
        return cls.from_stored(stored.parse(data))

    @cached_property
    def hash(self) -> str:
        """The SHA-256 of the stored form without `sources`, so that moving a file does not change it."""
        meaning = msgspec.to_builtins(self._stored)
        del meaning["sources"]
        # Logs hold hashes of exactly this text. msgspec writes non-ASCII text and floats differently.
        return sha256(json.dumps(meaning, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

    def rule(self, id: str) -> Rule | None:
        return self._by_id.get(id)

    def payload_class(self, name: str) -> PayloadClass | None:
        return BUILT_IN.get(name) or self.payload_classes.get(name)

    def with_budget(self, budget: Budget) -> "Policy":
        return replace(self, budget=budget)

    def denying(self, hosts: tuple[str, ...]) -> "Policy":
        """Add the hosts and CIDRs that the node denies to every run."""
        entry = Deny(hosts, NODE_DENY)
        return replace(self, deny=(entry, *self.deny)) if hosts and entry not in self.deny else self

    def widened(self, rules: Iterable[Rule]) -> "Policy":
        return replace(self, rules=(*self.rules, *rules))

    def narrowed(self, drops: Iterable[str]) -> "Policy":
        """Return the policy without each CLASS_OR_RULE[:CAPABILITY]. Dropping something twice is harmless."""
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
        """Return the policy with each rule replaced by what is left of it, if anything."""
        pairs = list(zip(self.rules, left, strict=True))
        lost = tuple(old for old, new in pairs if new is None or new.destinations != old.destinations)
        return replace(self, rules=tuple(new for _, new in pairs if new), dropped=self.dropped + lost)

    def selector(self, text: str) -> tuple[str, str | None]:
        """Split CLASS_OR_RULE[:CAPABILITY] into its two parts, and refuse a name that is unknown."""
        name, colon, capability = (part.strip().lower() for part in text.partition(":"))
        known = {word.lower(): word for rule in self.rules + self.dropped for word in (rule.class_, rule.id)}
        if name not in known:
            raise refusal(f"no rule or class is named {quoted(name)}{suggestion(name, known.values())}")
        if colon and capability not in CAPABILITIES:
            raise refusal(f"unknown capability {quoted(capability)}{suggestion(capability, CAPABILITIES)}")
        return known[name], capability or None

    @cached_property
    def rules_with_shares(self) -> tuple[Rule, ...]:
        """These include the dropped ones, whose use still counts."""
        return tuple({rule.id: rule for rule in (*self.dropped, *self.rules) if rule.has_share}.values())

    @cached_property
    def index(self) -> RuleIndex:
        return RuleIndex(self.rules)

    @cached_property
    def dropping_rules(self) -> tuple[Rule, ...]:
        """These are the rules that have `then_drop`, even if they have been dropped themselves."""
        return tuple(rule for rule in self.rules + self.dropped if rule.then_drop)

    def known_drops(self, drops: Iterable[str]) -> list[str]:
        """Keep the drops that name one of this policy's rules or classes."""
        known = {word.lower() for rule in self.rules + self.dropped for word in (rule.class_, rule.id)}
        return [drop for drop in drops if drop.partition(":")[0].strip().lower() in known]

    @cached_property
    def has_matchers(self) -> bool:
        """This is true if a rule has `git`, `graphql` or `mcp`."""
        return any(rule.operations for rule in self.rules)

    @cached_property
    def dropped_index(self) -> RuleIndex:
        return RuleIndex(self.dropped)

    def denial(self, host: str) -> Deny | None:
        """Return the `deny` entry that names this host or address, or covers this pattern."""
        found = self._denied.matching(host) if self.deny else None
        return found[0] if found else None

    @cached_property
    def _stored(self) -> StoredPolicy:
        form = StoredPolicy(
            version=first_release.VERSION,
            agent=self.agent,
            identity=self.identity,
            budget=StoredBudget(**asdict(self.budget)),
            rules=tuple(map(stored.encode_rule, self.rules)),
            deny=tuple(StoredDeny(entry.id, entry.class_, entry.hosts) for entry in self.deny),
            inbound=tuple(map(stored.encode_inbound, self.inbound)),
            payload_classes={
                name: stored.encode_payload_class(payload) for name, payload in self.payload_classes.items()
            },
            sources=tuple(StoredSource(*source) for source in self.sources),
            dropped=tuple(map(stored.encode_rule, self.dropped)),
            capped=self.capped,
        )
        return form if first_release.can_read(form) else msgspec.structs.replace(form, version=VERSION)

    @cached_property
    def _denied(self) -> HostTable[Deny]:
        return HostTable({host: entry for entry in reversed(self.deny) for host in entry.hosts})

    @cached_property
    def _by_id(self) -> dict[str, Rule]:
        return {rule.id: rule for rule in self.rules}
