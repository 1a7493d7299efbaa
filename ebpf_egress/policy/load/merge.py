"""Joins one agent's files into a policy, and checks what no single file can show."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256

from ebpf_egress.config.sources import Problem, Source, quoted, suggestion
from ebpf_egress.policy import paths
from ebpf_egress.policy.capabilities import READ, READ_METHODS, WRITING
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import RuleIndex
from ebpf_egress.policy.load.budget import tightest, unknown_classes
from ebpf_egress.policy.load.contract import Contract
from ebpf_egress.policy.names import ANY_HOST
from ebpf_egress.policy.payloads import BUILT_IN, PayloadClass
from ebpf_egress.policy.rules import Budget, Rule


def merge(contracts: Sequence[Contract], now: float, problems: list[Problem]) -> Policy:
    first = contracts[0]
    for other in contracts:
        if first.agent and other.agent and other.agent != first.agent:
            message = f"this file is for the agent {quoted(other.agent)}, but {first.place} is for"
            problems.append(Problem(other.place, f"{message} {quoted(first.agent)}; a run has one agent"))
    classes = payload_classes(contracts, {}, problems)
    rules = with_payloads((rule for contract in contracts for rule in contract.rules), classes, problems)
    problems += _duplicates(rules)
    # Each file's budget is the most that a run may have, so the tightest holds.
    stated = tightest(contract.budget for contract in contracts)
    problems += unknown_classes(stated, rules)
    policy = Policy(
        agent=first.agent,
        budget=stated.applied_to(Budget(credentials=named_credentials(rules))),
        rules=rules,
        deny=tuple(entry for contract in contracts for entry in contract.deny),
        inbound=tuple(entry for contract in contracts for entry in contract.inbound),
        payload_classes=classes,
        capped=tuple(sorted(stated.keys)),
        sources=tuple(dict.fromkeys(pin(s) for c in contracts for s in (c.source, *c.included) if s.name)),
    )
    problems += ties(policy, now)
    problems += bypasses(policy, now)
    return policy


def pin(source: Source) -> tuple[str, str]:
    """Return a file's name and SHA-256, which the policy records."""
    return source.name, sha256(source.data).hexdigest()


def named_credentials(rules: Iterable[Rule]) -> tuple[str, ...]:
    return tuple(sorted({name for rule in rules if rule.credential for name in rule.credential.names}))


def payload_classes(
    contracts: Iterable[Contract], known: Mapping[str, PayloadClass], problems: list[Problem]
) -> dict[str, PayloadClass]:
    classes = dict(known)
    for contract in contracts:
        for payload, place in contract.payload_classes:
            if classes.setdefault(payload.name, payload) != payload:
                message = f"the payload class {quoted(payload.name)} is already defined otherwise; rename one"
                problems.append(Problem(place, message))
    return classes


def with_payloads(
    rules: Iterable[Rule], classes: Mapping[str, PayloadClass], problems: list[Problem]
) -> tuple[Rule, ...]:
    resolved = []
    for rule in rules:
        name = rule.payload_class
        if name not in BUILT_IN and name not in classes:
            hint = suggestion(name, [*BUILT_IN, *classes])
            problems.append(about(rule, f"no payload class is named {quoted(name)}{hint}"))
        resolved.append(replace(rule, payload=classes[name]) if name in classes else rule)
    return tuple(resolved)


def about(rule: Rule, message: str) -> Problem:
    return Problem(rule.place, f"{rule.label}: {message}")


def unmet(rules: Iterable[Rule], require: Collection[str]) -> Iterator[Problem]:
    """Report each field that the node's `require` setting asks for and a rule lacks."""
    for rule in rules:
        for key in ("justification", "approved_by", "expires_at"):
            if key in require and getattr(rule, key) is None:
                yield about(rule, f'this node requires "{key}" on every rule')


def ties(policy: Policy, now: float) -> Iterator[Problem]:
    """Report equally specific rules that permit one request with different credentials."""
    if not any(rule.credential for rule in policy.rules):
        return
    # Of the rules that are alike in all that matters here, the first stands for the rest.
    alike: dict[object, Rule] = {}
    for _, rule, to in policy.index.entries:
        if rule.live(now):
            alike.setdefault(
                (to, rule.credential, rule.methods, rule.capabilities, type(rule.operations)), rule
            )
    rivals = RuleIndex({id(rule): rule for rule in alike.values()}.values())
    for entry in policy.index.entries:
        _, rule, destination = entry
        if rule.opaque or not rule.live(now):
            continue
        for other in rivals.overlapping(destination):
            is_rival = other.order[:-1] < entry.order[:-1] and other.destination.rank == destination.rank
            if not is_rival or other.rule.credential == rule.credential or not other.rule.live(now):
                continue
            if share_requests(rule, other.rule):
                message = f"it ties with rule {quoted(other.rule.id)} on {destination} but has another"
                yield about(rule, f"{message} credential; give one a longer path or other methods")
                break


def bypasses(policy: Policy, now: float) -> Iterator[Problem]:
    """Report each excepted path that a tunnel, or a rule with the same credential, still permits."""
    for _, rule, to in policy.index.entries:
        for prefix in to.excepted if rule.live(now) else ():
            if not paths.may_share(to.path or (), prefix, exact=to.exact):
                continue
            inside = replace(to, path=prefix, exact=False, ignore_case=True, excepted=())
            for _, other, reach in policy.index.overlapping(inside):
                has_same_access = other.opaque or _credential_names(other) == _credential_names(rule)
                # `validate` only warns that anonymous access to any host includes this one.
                has_same_access &= other.opaque or bool(other.credential) or reach.host != ANY_HOST
                if other is not rule and other.live(now) and has_same_access and reach.may_reach(prefix):
                    kind = "the tunnel" if other.opaque else "rule"
                    cause = f"except: {kind} {quoted(other.id)} still permits {paths.spell(prefix)}"
                    yield about(rule, f"{cause}; narrow that rule, or give it the same except")
                    break


def _credential_names(rule: Rule) -> tuple[bool, tuple[str, ...]]:
    """Identify a rule's credential, whichever way it is presented."""
    return rule.credential is not None, named_credentials([rule])


def share_requests(one: Rule, other: Rule) -> bool:
    """Say whether one request could pass the methods and capabilities of both rules."""
    if one.operations and other.operations and one.operations.key != other.operations.key:
        return False
    shared = one.http_capabilities & other.http_capabilities
    lists = [rule.methods for rule in (one, other) if rule.methods is not None]
    if not lists:
        return bool(shared & {READ, *WRITING})
    methods = frozenset.intersection(*lists)
    return bool(methods and shared & WRITING) or bool(READ in shared and methods & {*READ_METHODS, "POST"})


def _duplicates(rules: Iterable[Rule]) -> Iterator[Problem]:
    seen: dict[str, Rule] = {}
    for rule in rules:
        first = seen.setdefault(rule.id.lower(), rule)
        if first is not rule and not rule.id.startswith("#"):
            yield about(rule, f"this id is already used at {first.place}; rename one")
