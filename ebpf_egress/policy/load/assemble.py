"""Builds the policy of one run from files and flags."""

import os.path
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ebpf_egress.config import scalars
from ebpf_egress.config.sources import Place, PolicyError, Problem, Source, quoted, refusal
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.policy.credentials import credential_name
from ebpf_egress.policy.destinations import Destination, parse_destination
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.limits import CONTRACT_ORDER, limit_parser, or_infinity
from ebpf_egress.policy.load import merge, narrow
from ebpf_egress.policy.load.budget import Stated, StatedBudget, StatedLimits, tightest
from ebpf_egress.policy.load.contract import Contract, Include, Spec, StatedReach, load
from ebpf_egress.policy.load.drops import ineffective_drops
from ebpf_egress.policy.load.include import Read, expand, load_all
from ebpf_egress.policy.load.preset import FLAG, PresetUse, split_flag, use_with
from ebpf_egress.policy.load.rule import capability, plain_rule
from ebpf_egress.policy.rules import Budget, Rule

T = TypeVar("T")

AD_HOC_AGENT = "ad-hoc"


def assemble(flags: PolicyFlags, read: Read, now: float, require: Collection[str] = ()) -> Policy:
    """Build a policy, or raise PolicyError with every problem. `read` gives a file or a folder's files."""
    problems: list[Problem] = []
    asked = _flag_spec(flags, problems)
    spec = _load_spec(str(flags["spec"]), read, problems) if flags.get("spec") else Spec()
    paths = [*spec_contracts(spec), *_listed(flags, "contracts")]
    if paths and _listed(flags, "presets"):
        raise refusal('a flag can only narrow a contract; add the preset under its "include"', FLAG)
    if paths:
        contracts = expand(_load_contracts(paths, read, problems), read, problems)
        policy = merge.merge(contracts, now, problems) if contracts else Policy("")
        problems += [] if problems else ineffective_drops(policy, now)
    elif flags.get("spec"):
        missing = Problem(spec.place, 'the run spec names no "contract"; add one, or give it with -c')
        raise PolicyError(problems or [missing])
    elif _listed(flags, "presets"):
        contracts = expand(
            [_flag_contract(flags, _allow_rules(flags, "allow", problems), problems)], read, problems
        )
        policy = replace(merge.merge(contracts, now, problems), agent=AD_HOC_AGENT)
    elif _listed(flags, "allow") or flags.get("observe"):
        contracts, policy = [], Policy(AD_HOC_AGENT, rules=_allow_rules(flags, "allow", problems))
    else:
        raise refusal("there is no policy; give -c FILE, --spec FILE, --preset NAME or --allow DESTINATION")
    _raise(problems)

    ceilings = tightest(contract.budget for contract in contracts).limits
    policy = narrow.apply(policy, spec, ceilings, problems)
    policy = narrow.apply(policy, asked, {**ceilings, **spec.budget.limits}, problems)
    if paths and (allowed := _each(flags, "allow", parse_destination, problems)):
        policy = narrow.keep_destinations(policy, allowed, problems)
    problems += merge.unmet(policy.rules, require)
    if "identity" in require and not policy.identity:
        problems.append(Problem(Place(), "this node requires an identity; give --identity or a run spec's"))
    _raise(problems)
    return replace(policy, sources=(*policy.sources, merge.pin(spec.source))) if spec.source else policy


def extra_rules(
    policy: Policy,
    flags: PolicyFlags,
    read: Read,
    now: float,
    by: str,
    ticket: str,
    expires_at: float | None = None,
    require: Collection[str] = (),
) -> tuple[Rule, ...]:
    """Return the rules that `widen` adds. Each ends at the sooner of its own expiry and `expires_at`."""
    problems: list[Problem] = []
    contracts = _load_contracts(_listed(flags, "contracts"), read, problems)
    contracts = expand([*contracts, _flag_contract(flags, (), problems)], read, problems)
    for contract in contracts:
        if contract.agent and contract.agent != policy.agent:
            message = (
                f"this file is for the agent {quoted(contract.agent)}, not the run's {quoted(policy.agent)}"
            )
            problems.append(Problem(contract.place, message))
        if not (set(contract.deny) <= set(policy.deny) and set(contract.inbound) <= set(policy.inbound)):
            problems.append(Problem(contract.place, "widen adds rules only; remove deny and inbound"))
        if not set(contract.budget.classes) <= set(policy.budget.classes):
            problems.append(Problem(contract.place, "widen adds rules only; give them shares of their own"))
    classes = merge.payload_classes(contracts, policy.payload_classes, problems)
    written = merge.with_payloads((rule for c in contracts for rule in c.rules), classes, problems)
    taken = {rule.id.lower() for rule in policy.rules + policy.dropped}
    rules = tuple(
        replace(
            rule,
            id=_free_id(rule.id, taken),
            requested_by=rule.requested_by or by,
            justification=rule.justification or ticket,
            expires_at=_sooner(rule.expires_at, expires_at),
        )
        for rule in written + _allow_rules(flags, "widen", problems)
    )
    for rule in rules:
        problems += (merge.about(rule, cause) for cause in _why_ineffective(policy, rule, now))
    problems += merge.unmet(rules, set(require) - {"approved_by"})  # The log has `by` as their approver.
    problems += merge.ties(policy.widened(rules), now)
    _raise(problems)
    if not rules:
        raise refusal("there is nothing to add; give --allow DESTINATION or -c FILE")
    return rules


class Narrowing(NamedTuple):
    """This is what the flags of a child run ask for. The run spec comes before the flags' own."""

    contracts: list[str]
    specs: list[Spec]
    allowed: list[Destination]


def narrowing(flags: PolicyFlags, read: Read) -> Narrowing:
    if _listed(flags, "presets"):
        raise refusal("a child can only narrow its parent's reach; use --reach, or a contract", FLAG)
    problems: list[Problem] = []
    spec = _load_spec(str(flags["spec"]), read, problems) if flags.get("spec") else Spec()
    specs, allowed = [spec, _flag_spec(flags, problems)], _each(flags, "allow", parse_destination, problems)
    _raise(problems)
    return Narrowing([*spec_contracts(spec), *_listed(flags, "contracts")], specs, allowed)


def preset_policy(use: PresetUse) -> Policy:
    """Return the policy that has this preset's rules and no others, or raise PolicyError."""
    problems: list[Problem] = []
    contract = Contract(Source("", b""), AD_HOC_AGENT, Place(), (), includes=(Include(Place(), preset=use),))
    policy = merge.merge(expand([contract], lambda _: [], problems), 0, problems)
    _raise(problems)
    return policy


def budget_from(base: Budget, flags: PolicyFlags) -> Budget:
    """Apply the budget flags of `reauthorize`, with which a person may grant more than the contract does."""
    problems: list[Problem] = []
    limits = _flag_limits(flags, problems)
    _raise(problems)
    return StatedBudget(limits).applied_to(base)


def spec_contracts(spec: Spec) -> list[str]:
    folder = os.path.dirname(spec.source.name) if spec.source else ""
    return [os.path.join(folder, path) for path in spec.contracts]


def _load_spec(path: str, read: Read, problems: list[Problem]) -> Spec:
    files = read(path)
    if len(files) != 1:
        raise refusal("--spec takes one file", path)
    spec = load(Source(*files[0]), problems)
    if isinstance(spec, Contract):
        problems.append(Problem(spec.place, "this is not a run spec; give a contract with -c"))
    if not isinstance(spec, Spec):
        raise PolicyError(problems)
    return spec


def _load_contracts(paths: Iterable[str], read: Read, problems: list[Problem]) -> list[Contract]:
    sources: dict[tuple[str, bytes], Source] = {}
    for path in paths:
        files = read(path)
        if not files:
            problems.append(Problem(Place(path), "this folder has no .yaml or .yml file"))
        for name, data in files:
            sources.setdefault((os.path.basename(name), data), Source(name, data))
    contracts = []
    for loaded in load_all(sources.values(), problems):
        if isinstance(loaded, Spec):
            message = 'this has no "agent", so it reads as a run spec; give a run spec with --spec'
            problems.append(Problem(loaded.place, message))
        else:
            contracts.append(loaded)
    return contracts


def _flag_contract(flags: PolicyFlags, rules: tuple[Rule, ...], problems: list[Problem]) -> Contract:
    """Return a contract with no file, which has these rules and includes each --preset."""
    includes = []
    for text in _listed(flags, "presets"):
        try:
            if use := use_with(*split_flag(text), problems):
                includes.append(Include(Place(FLAG), preset=use))
        except ValueError as error:
            problems.append(Problem(Place(FLAG), f"{quoted(text.partition(',')[0])}: {error}"))
    return Contract(Source("", b""), "", Place(FLAG), rules, includes=tuple(includes))


def _flag_spec(flags: PolicyFlags, problems: list[Problem]) -> Spec:
    limits, credentials = _flag_limits(flags, problems), None
    if flags.get("credentials") is not None:
        names = [name for text in _listed(flags, "credentials") for name in text.split(",") if name.strip()]
        listed = _each({"credentials": names}, "credentials", credential_name, problems)
        credentials = Stated(tuple(sorted(set(listed))), Place("--credentials"))
    identity = next(iter(_each(flags, "identity", scalars.identity, problems)), None)
    words = [word for text in _listed(flags, "reach") for word in text.split(",")]
    reach = _each({"reach": words}, "reach", _reach, problems)
    return Spec(identity=identity, reach=tuple(reach) or None, budget=StatedBudget(limits, credentials))


def _flag_limits(flags: PolicyFlags, problems: list[Problem]) -> StatedLimits:
    return {
        dimension: Stated(value, _place(dimension.flag))
        for dimension in CONTRACT_ORDER
        if dimension.flag
        for value in _each(flags, dimension.flag, limit_parser(dimension), problems)
    }


def _reach(text: str) -> StatedReach:
    name, colon, wanted = text.partition(":")
    return StatedReach(
        name.strip(), frozenset({capability(wanted.strip())}) if colon else None, Place("--reach")
    )


def _allow_rules(flags: PolicyFlags, stem: str, problems: list[Problem]) -> tuple[Rule, ...]:
    rules = dict.fromkeys(
        _each(flags, "allow", lambda text: plain_rule("", parse_destination(text)), problems)
    )
    return tuple(replace(rule, id=f"{stem}-{n}", place=Place("--allow")) for n, rule in enumerate(rules, 1))


def _why_ineffective(policy: Policy, rule: Rule, now: float) -> Iterable[str]:
    """Give each reason why adding this rule would not give the reach that the operator expects."""
    if not rule.live(now):
        yield "it has already expired"
    for drop in set(rule.then_drop) - set(policy.widened([rule]).known_drops(rule.then_drop)):
        yield f"then_drop: the run has no rule or class named {quoted(drop)}"
    if rule.separate:
        yield "a separate rule is more budget, and widen adds none; remove separate, or use `reauthorize`"
    if rule.credential and (name := rule.credential.unbudgeted(policy.budget.credentials)):
        yield f"the credential {quoted(name)} is not in the run's budget, and widen adds none"
    for destination in rule.destinations:
        if policy.denial(destination.host):
            yield f"the contract's deny names {destination.host}, so no rule can reach it"


def _sooner(own: float | None, limit: float | None) -> float | None:
    if limit is None:
        return own
    return min(or_infinity(own), round(limit, 3))


def _free_id(wanted: str, taken: set[str]) -> str:
    stem, number = ("widen", 1) if wanted.startswith("widen-") else (wanted, 1)
    while wanted.lower() in taken:
        number += 1
        wanted = f"{stem}-{number}"
    taken.add(wanted.lower())
    return wanted


def _each(flags: PolicyFlags, flag: str, parse: Callable[[str], T], problems: list[Problem]) -> list[T]:
    values = []
    for text in _listed(flags, flag):
        try:
            values.append(parse(text.strip()))
        except ValueError as error:
            problems.append(Problem(_place(flag), f"{quoted(text)}: {error}"))
    return values


def _listed(flags: PolicyFlags, flag: str) -> list[str]:
    value = flags.get(flag)
    if value is None:
        return []
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _place(flag: str) -> Place:
    return Place("--" + flag.replace("_", "-"))


def _raise(problems: list[Problem]) -> None:
    if problems:
        raise PolicyError(problems)
