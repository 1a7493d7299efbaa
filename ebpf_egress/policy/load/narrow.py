"""Apply a run spec or flags to a policy. They only ever take away; asking for more is a problem."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ebpf_egress import text
from ebpf_egress.config import scalars
from ebpf_egress.config.sources import Place, PolicyError, Problem, quoted
from ebpf_egress.policy.capabilities import EVERYTHING
from ebpf_egress.policy.effective import Destination, Policy, Rule
from ebpf_egress.policy.load.contract import Reach, Spec, Stated
from ebpf_egress.policy.load.merge import amount


def apply(policy: Policy, spec: Spec, ceilings: Mapping[str, Stated], problems: list[Problem]) -> Policy:
    if spec.identity and policy.identity not in (None, spec.identity):
        message = f'the run spec acts for "{policy.identity}", so this cannot be {quoted(spec.identity)}'
        problems.append(Problem(Place("--identity"), message))
    for key, (value, place) in spec.budget.items():
        if key == "credentials":
            held = ", ".join(policy.budget.credentials) or "none"
            for name in sorted(set(value) - set(policy.budget.credentials)):
                problems.append(
                    Problem(place, f"the credential {quoted(name)} is not in the budget ({held})")
                )
        elif key in ceilings and amount(value) > amount(ceilings[key].value):
            most = f"{spell_limit(key, ceilings[key].value)} at {ceilings[key].place}"
            message = f"{key}: {spell_limit(key, value)} is more than the {most}; a run can only ask for less"
            problems.append(Problem(place, message))
    budget = replace(policy.budget, **{key: stated.value for key, stated in spec.budget.items()})
    capped = tuple(sorted({*policy.capped, *spec.budget}))
    policy = replace(policy, budget=budget, capped=capped, identity=spec.identity or policy.identity)
    return policy if spec.reach is None else _keep_reach(policy, spec.reach, problems)


def keep_destinations(policy: Policy, allowed: Sequence[Destination], problems: list[Problem]) -> Policy:
    """`--allow` beside a contract: what both permit."""
    for destination in allowed:
        parts = (entry.destination for entry in policy.index.entries)
        if policy.denial(destination.host) or not any(part.cut_to(destination) for part in parts):
            message = f"{destination} is not in the contract, and a flag can only narrow one"
            problems.append(Problem(Place("--allow"), f"{message}; add a rule, or an exception file with -c"))
    return policy.keeping(_cut(rule, allowed) for rule in policy.rules)


def spell_limit(key: str, value: float | None) -> str:
    if value is None:
        return "unlimited"
    if key == "window":
        return text.duration(value) if value == int(value) else f"{value}s"
    return scalars.exact_size(int(value)) if key == "bytes_out" else str(value)


def _keep_reach(policy: Policy, asked: Sequence[Reach], problems: list[Problem]) -> Policy:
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
    left = tuple(dict.fromkeys(filter(None, parts)))
    return replace(rule, destinations=left) if left else None
