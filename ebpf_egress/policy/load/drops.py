"""Checks that each `then_drop` names something, and that the policy has no plain way round it."""

from collections.abc import Iterator

from ebpf_egress.config.sources import PolicyError, Problem, quoted
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import IndexEntry
from ebpf_egress.policy.load.merge import about
from ebpf_egress.policy.rules import Rule


def ineffective_drops(policy: Policy, now: float) -> Iterator[Problem]:
    for rule in policy.rules:
        if rule.then_drop:
            yield from (
                about(rule, f"then_drop: {cause}") for cause in dict.fromkeys(_causes(policy, rule, now))
            )


def _causes(policy: Policy, rule: Rule, now: float) -> Iterator[str]:
    try:
        after = policy.narrowed(rule.then_drop)
    except PolicyError as error:
        yield str(error)
        return
    if after.rule(rule.id) is None:
        yield "it takes this rule away before its first request; name other rules, or one capability"
    for to in rule.destinations:
        for entry in policy.index.overlapping(to):
            is_unseen = entry.rule.opaque and not set(rule.then_drop) <= set(entry.rule.then_drop)
            if is_unseen and entry.destination.rank >= to.rank and entry.rule.live(now):
                yield f"the tunnel {quoted(entry.rule.id)} reaches {to} unseen; remove or narrow it"
    taken: dict[str, list[IndexEntry]] = {}
    for entry in policy.index.entries:
        if after.rule(entry.rule.id) != entry.rule and entry.rule.live(now):
            taken.setdefault(entry.rule.id, []).append(entry)
    for name, entries in taken.items():
        if rivals := set.intersection(*(_covering(after, entry, now) for entry in entries)) - {name}:
            yield f"rule {quoted(min(rivals))} stays, and permits all that {quoted(name)} does; drop it too"


def _covering(policy: Policy, entry: IndexEntry, now: float) -> set[str]:
    return {
        other.rule.id
        for other in policy.index.covering(entry.destination)
        if other.rule.live(now) and _permits_all(other.rule, entry.rule)
    }


def _permits_all(outer: Rule, inner: Rule) -> bool:
    """Compare the requests alone. Another credential or share still lets the same data out."""
    if outer.opaque or inner.opaque:
        return outer.opaque
    if outer.payload.name not in ("any", inner.payload.name):
        return False
    if outer.operations:
        return outer.operations.covers(inner.operations) and inner.capabilities <= outer.capabilities
    has_methods = outer.methods is None or (inner.methods is not None and inner.methods <= outer.methods)
    return has_methods and inner.http_capabilities <= outer.capabilities
