"""Checks that each `then_drop` names something, and that the policy has no plain way round it."""

from collections.abc import Iterator

from ebpf_egress.config.sources import PolicyError, Problem, quoted
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import IndexEntry
from ebpf_egress.policy.load.merge import about
from ebpf_egress.policy.review.compare import gaps, in_force
from ebpf_egress.policy.rules import Rule

# A rule that differs only in these still lets the same requests out.
_NO_OBSTACLE = frozenset({"budget", "expiry", "credential", "cookies", "then_drop"})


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
            if entry.rule.opaque and entry.destination.rank >= to.rank and in_force(policy, entry, now):
                yield f"the tunnel {quoted(entry.rule.id)} reaches {to} unseen; remove or narrow it"
    taken: dict[str, list[IndexEntry]] = {}
    for entry in policy.index.entries:
        if after.rule(entry.rule.id) != entry.rule and in_force(policy, entry, now):
            taken.setdefault(entry.rule.id, []).append(entry)
    for name, entries in taken.items():
        if rivals := set.intersection(*(_covering(after, entry, now) for entry in entries)) - {name}:
            yield f"rule {quoted(min(rivals))} stays, and permits all that {quoted(name)} does; drop it too"


def _covering(policy: Policy, entry: IndexEntry, now: float) -> set[str]:
    return {
        other.rule.id
        for other in policy.index.covering(entry.destination)
        if in_force(policy, other, now) and {gap.aspect for gap in gaps(other, entry)} <= _NO_OBSTACLE
    }
