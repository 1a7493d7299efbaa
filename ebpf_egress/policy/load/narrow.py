"""Applies a run spec or flags to a policy. They can only take away, and asking for more is an error."""

from collections.abc import Sequence
from dataclasses import replace

from ebpf_egress.config.sources import Place, PolicyError, Problem, quoted
from ebpf_egress.policy.capabilities import EVERYTHING
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.limits import or_infinity, spell_limit
from ebpf_egress.policy.load.budget import StatedLimits, beyond_shares, unknown_classes
from ebpf_egress.policy.load.contract import Spec, StatedReach
from ebpf_egress.policy.rules import Rule


def apply(policy: Policy, spec: Spec, ceilings: StatedLimits, problems: list[Problem]) -> Policy:
    if spec.identity and policy.identity not in (None, spec.identity):
        message = f'the run spec acts for "{policy.identity}", so this cannot be {quoted(spec.identity)}'
        problems.append(Problem(Place("--identity"), message))
    for dimension, (asked, place) in spec.budget.limits.items():
        ceiling = ceilings.get(dimension)
        if ceiling and or_infinity(asked) > or_infinity(ceiling.value):
            most = f"{spell_limit(dimension, ceiling.value)} at {ceiling.place}"
            message = f"{dimension.name}: {spell_limit(dimension, asked)} is more than the {most}"
            problems.append(Problem(place, f"{message}; a run can only ask for less"))
    if spec.budget.credentials:
        names, place = spec.budget.credentials
        held = ", ".join(policy.budget.credentials) or "none"
        for name in sorted(set(names) - set(policy.budget.credentials)):
            problems.append(Problem(place, f"the credential {quoted(name)} is not in the budget ({held})"))
    problems += beyond_shares(spec.budget, policy.budget)
    problems += unknown_classes(spec.budget, policy.rules + policy.dropped)
    budget = spec.budget.applied_to(policy.budget)
    capped = tuple(sorted({*policy.capped, *spec.budget.keys}))
    policy = replace(policy, budget=budget, capped=capped, identity=spec.identity or policy.identity)
    return policy if spec.reach is None else _keep_reach(policy, spec.reach, problems)


def keep_destinations(
    policy: Policy, allowed: Sequence[Destination], problems: list[Problem], whose: str | None = None
) -> Policy:
    """Keep only what both the contract and the `--allow` flags permit."""
    for destination in allowed:
        parts = (entry.destination for entry in policy.index.entries)
        if policy.denial(destination.host) or not any(part.cut_to(destination) for part in parts):
            message = f"{destination} is not in the contract, and a flag can only narrow one"
            message += "; add a rule, or an exception file with -c"
            if whose:
                message = f"{destination} is not in {whose}, and a child can only narrow that"
            problems.append(Problem(Place("--allow"), message))
    return policy.keeping(_cut(rule, allowed) for rule in policy.rules)


def _keep_reach(policy: Policy, asked: Sequence[StatedReach], problems: list[Problem]) -> Policy:
    kept: dict[str, frozenset[str]] = {}
    for name, capabilities, place in asked:
        rules = [rule for rule in policy.rules if rule.named(name)]
        try:
            policy.selector(name)
        except PolicyError as error:
            problems.append(Problem(place, f"reach: {error}"))
            continue
        if not rules:
            problems.append(Problem(place, f"reach: the run spec leaves out {quoted(name)}"))
        for capability in sorted(capabilities or ()) if rules else ():
            if not any(capability in r.capabilities and r.limited_to(frozenset({capability})) for r in rules):
                has = ", ".join(
                    sorted({c for r in rules for c in (["tunnel"] if r.opaque else r.capabilities)})
                )
                message = f"reach: {quoted(name)} cannot give {capability}; it has only {has}"
                problems.append(Problem(place, message))
        for rule in rules:
            kept[rule.id] = kept.get(rule.id, frozenset()) | (capabilities or EVERYTHING)
    return policy.keeping(rule.limited_to(kept.get(rule.id, frozenset())) for rule in policy.rules)


def _cut(rule: Rule, allowed: Sequence[Destination]) -> Rule | None:
    parts = (destination.cut_to(limit) for destination in rule.destinations for limit in allowed)
    kept = list(filter(None, parts))
    # A flag's path has one letter case, and a rule's destinations share `ignore_case`.
    ignore_case = all(part.ignore_case for part in kept)
    left = tuple(dict.fromkeys(replace(part, ignore_case=ignore_case) for part in kept))
    return replace(rule, destinations=left) if left else None
