"""Combines, compares and describes the shares of rules and classes."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from ebpf_egress.model.dimensions import BYTES_OUT
from ebpf_egress.model.stored_policy import ClassShare
from ebpf_egress.policy.limits import or_infinity, spell_limit
from ebpf_egress.policy.rules import Budget, Rule

N = TypeVar("N", int, float)


def lower(one: N | None, other: N | None) -> N | None:
    """Give the lower of two limits, where None is unlimited."""
    return other if one is None else one if other is None else min(one, other)


def tightest_shares(shares: Iterable[ClassShare]) -> tuple[ClassShare, ...]:
    """Give each class once, in order of name, with its lowest limits."""
    found: dict[str, ClassShare] = {}
    for share in shares:
        known = found.get(share.name, share)
        found[share.name] = ClassShare(
            share.name, lower(known.bytes_out, share.bytes_out), lower(known.destinations, share.destinations)
        )
    return tuple(found[name] for name in sorted(found))


def is_metered(budget: Budget, rule: Rule) -> bool:
    """Say whether a debit under this rule counts against a share, its own or its class's."""
    return rule.has_share or budget.class_share(rule.class_) is not None


def exceeds(share: ClassShare | None, limit: ClassShare | None) -> bool:
    """Say whether one share allows more than another in some dimension. None is no share."""
    one, other = share or ClassShare(""), limit or ClassShare("")
    return or_infinity(one.bytes_out) > or_infinity(other.bytes_out) or (
        or_infinity(one.destinations) > or_infinity(other.destinations)
    )


def spell_class_share(share: ClassShare | None) -> str:
    if share is None:
        return "no share"
    limits = [] if share.bytes_out is None else [spell_limit(BYTES_OUT, share.bytes_out)]
    limits += [] if share.destinations is None else [f"{share.destinations} destinations"]
    return f"a share of {' and '.join(limits) or 'any size'}"


def spell_rule_share(rule: Rule) -> str:
    limits = [] if rule.bytes_out is None else [spell_limit(BYTES_OUT, rule.bytes_out)]
    limits += [] if rule.requests is None else [f"{rule.requests} request{'s' * (rule.requests != 1)}"]
    if not limits:
        return "no share"
    return f"a {'separate limit' if rule.separate else 'share'} of {' and '.join(limits)}"


def allows_more(rule: Rule, than: Rule) -> bool:
    """Say whether a rule's own share allows more than another's. Being separate always does."""
    return (
        or_infinity(rule.bytes_out) > or_infinity(than.bytes_out)
        or or_infinity(rule.requests) > or_infinity(than.requests)
        or rule.separate > than.separate
    )


def describe_shares(budget: Budget, rule: Rule) -> Iterator[str]:
    """Say what limits a rule's traffic, beside the run's budget."""
    if rule.has_share:
        outside = ", outside the run's bytes_out" if rule.separate else ""
        yield f"the rule has {spell_rule_share(rule)}{outside}"
    if share := budget.class_share(rule.class_):
        yield f"the class {share.name} has {spell_class_share(share)}"
