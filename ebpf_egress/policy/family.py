"""Derives the policy of a child run from its parent's, and that of a task's run from the task's."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ebpf_egress.config.sources import Place, PolicyError, Problem, quoted
from ebpf_egress.model.dimensions import DIMENSIONS
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.policy.capabilities import CAPABILITIES, TUNNEL
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import IndexEntry
from ebpf_egress.policy.load import assemble, merge, narrow
from ebpf_egress.policy.load.budget import Stated
from ebpf_egress.policy.load.include import Read
from ebpf_egress.policy.review.compare import gaps, inbound_within
from ebpf_egress.policy.rules import Budget, Rule
from ebpf_egress.policy.shares import lower, tightest_shares


class ChildPolicy(NamedTuple):
    policy: Policy
    origins: dict[str, str]
    """For each rule that the parent knows by another id, this is that id."""


def child_policy(parent: Policy, parent_id: str, flags: PolicyFlags, read: Read, now: float) -> ChildPolicy:
    """Narrow a parent's policy by the flags of its child, or raise PolicyError if they ask for more."""
    asked = assemble.narrowing(flags, read)
    problems: list[Problem] = []
    policy, origins = parent, dict[str, str]()
    if asked.contracts:
        own = assemble.assemble({"contracts": asked.contracts}, read, now)
        policy, origins = _under_contract(parent, own, problems)
    for spec in asked.specs:
        if spec.identity not in (None, parent.identity):
            whose = f"acts for {quoted(parent.identity)}" if parent.identity else "has no identity"
            raise PolicyError(
                [Problem(Place("--identity"), f"run {parent_id} {whose}, and so must its child")]
            )
        most = {d: Stated(policy.budget.limit(d), Place(f"run {parent_id}")) for d in DIMENSIONS.values()}
        policy = narrow.apply(policy, spec, most, problems)
        if spec.source:
            policy = replace(policy, sources=(*policy.sources, merge.pin(spec.source)))
    if asked.allowed:
        policy = narrow.keep_destinations(policy, asked.allowed, problems, f"the reach of run {parent_id}")
    if problems:
        raise PolicyError(problems)
    return ChildPolicy(policy, origins)


def missed_drops(parent: Policy, child: Policy, origin_of: Callable[[str], str | None]) -> list[str]:
    """Give what a child must drop to be within its parent again, as CLASS_OR_RULE[:CAPABILITY]."""
    drops = []
    for rule in child.rules:
        if (origin := origin_of(rule.id)) is None:
            continue
        if (theirs := parent.rule(origin)) is None:
            drops.append(rule.id)
        else:
            lost = rule.capabilities - theirs.capabilities - {TUNNEL}
            drops += (f"{rule.id}:{capability}" for capability in CAPABILITIES if capability in lost)
    return drops


def known_drops(policy: Policy, drops: list[str]) -> list[str]:
    """Keep the drops that name a rule or a class of this policy."""
    names = {word.lower() for rule in policy.rules for word in (rule.id, rule.class_)}
    return [drop for drop in drops if drop.partition(":")[0].strip().lower() in names]


def following(budget: Budget, own: Collection[str], above: Budget) -> Budget:
    """Give a budget the limits of its parent or task, apart from those of its `own` that are lower."""
    limits: dict[str, Any] = {
        name: lower(budget.limit(d), above.limit(d)) if name in own else above.limit(d)
        for name, d in DIMENSIONS.items()
    }
    return replace(budget, **limits)


def differing(one: Budget, other: Budget) -> list[str]:
    """Name the dimensions in which two budgets differ."""
    return [name for name, dimension in DIMENSIONS.items() if one.limit(dimension) != other.limit(dimension)]


def with_changes(budget: Budget, before: Budget, now: Budget) -> Budget:
    """Give `budget` with each limit that differs between the other two set to the later one."""
    changed: dict[str, Any] = {name: getattr(now, name) for name in differing(before, now)}
    return replace(budget, **changed)


def task_policy(first: Policy) -> Policy:
    """Keep of a run's policy what it fixes for its task: the limits and the shares."""
    return Policy(first.agent, first.identity, replace(first.budget, per="task"), first.rules_with_shares)


def within_task(policy: Policy, task: Policy) -> Policy:
    """Put a run under its task's shares."""
    classes = tightest_shares((*policy.budget.classes, *task.budget.classes))
    budget = replace(policy.budget, per="task", classes=classes)
    rules = tuple(_with_shares_of(task.rule(rule.id), rule) for rule in policy.rules)
    return (
        policy
        if (budget, rules) == (policy.budget, policy.rules)
        else replace(policy, budget=budget, rules=rules)
    )


def _with_shares_of(theirs: Rule | None, rule: Rule) -> Rule:
    if theirs is None:
        return rule
    return replace(
        rule,
        bytes_out=lower(rule.bytes_out, theirs.bytes_out),
        requests=lower(rule.requests, theirs.requests),
    )


def _under_contract(parent: Policy, own: Policy, problems: list[Problem]) -> ChildPolicy:
    """The parent's own contract leaves the child all that the parent still has.

    Any other must be within that.
    """
    files = {digest for _, digest in parent.sources}
    is_parents = all(digest in files for _, digest in own.sources)
    if own.agent != parent.agent:
        message = f"this file is for the agent {quoted(own.agent)}, but a child has its parent's"
        raise PolicyError([Problem(Place(own.sources[0][0]), f"{message}, {quoted(parent.agent)}")])
    if is_parents:
        return ChildPolicy(parent.keeping(rule if own.rule(rule.id) else None for rule in parent.rules), {})

    entries: dict[str, list[IndexEntry]] = {}
    for entry in own.index.entries:
        entries.setdefault(entry.rule.id, []).append(entry)
    rules: list[Rule] = []
    origins: dict[str, str] = {}
    for rule in own.rules:
        if theirs := _covering(parent, rule, entries[rule.id], problems):
            if theirs.class_ != rule.class_ and own.budget.class_share(rule.class_):
                message = f"its class has a share, so it must be the parent's class, {quoted(theirs.class_)}"
                problems.append(merge.about(rule, message))
            rules.append(_with_drops_of(parent, theirs, _inheriting(theirs, rule)))
            origins |= {rule.id: theirs.id} if theirs.id != rule.id else {}
    problems += _inbound_beyond(parent, own)
    policy = replace(
        parent,
        budget=_tighter(parent.budget, own),
        rules=tuple(rules),
        deny=tuple(dict.fromkeys((*parent.deny, *own.deny))),
        inbound=own.inbound,
        payload_classes={**parent.payload_classes, **own.payload_classes},
        sources=tuple(dict.fromkeys((*parent.sources, *own.sources))),
        dropped=parent.dropping_rules,  # A request to their destinations still sets off their drops.
    )
    return ChildPolicy(policy, origins)


def _covering(parent: Policy, rule: Rule, entries: list[IndexEntry], problems: list[Problem]) -> Rule | None:
    """Find the parent's most specific rule that permits all that this one does."""
    fitting: list[dict[str, Rule]] = []
    for entry in entries:
        found = sorted(parent.index.covering(entry.destination), key=lambda other: other.order)
        lacks = [
            (other.rule, gaps(other, entry._replace(rule=_inheriting(other.rule, rule)))) for other in found
        ]
        fitting.append({theirs.id: theirs for theirs, missing in lacks if not missing})
        if not fitting[-1]:
            gap = lacks[0][1][0] if lacks else None
            why = f"{gap.aspect}: the parent has {gap.outer}" if gap else "the parent cannot reach it"
            problems.append(merge.about(rule, f"{entry.destination}: {why}; a child can only narrow"))
            return None
    theirs = next((one for id, one in fitting[0].items() if all(id in others for others in fitting)), None)
    if theirs is None:
        problems.append(merge.about(rule, "no one rule of the parent has all its destinations; split it"))
    return theirs


def _inheriting(theirs: Rule, rule: Rule) -> Rule:
    return replace(
        _with_shares_of(theirs, rule),
        class_=theirs.class_,
        separate=theirs.separate,
        then_drop=tuple(sorted({*rule.then_drop, *theirs.then_drop})),
        expires_at=lower(rule.expires_at, theirs.expires_at),
        justification=rule.justification or theirs.justification,
    )


def _with_drops_of(parent: Policy, theirs: Rule, rule: Rule) -> Rule:
    """Give a child's rule each `then_drop` that its requests would set off under the parent's rule."""
    drops = {*rule.then_drop}
    for own in rule.destinations:
        rank = max(to.rank for to in theirs.destinations if to.covers(own))
        for other in parent.dropping_rules:
            if any(own.rank < to.rank <= rank and to.overlaps(own) for to in other.destinations):
                drops.update(other.then_drop)
    return replace(rule, then_drop=tuple(sorted(drops)))


def _inbound_beyond(parent: Policy, own: Policy) -> Iterator[Problem]:
    for inbound in own.inbound:
        if not inbound_within(inbound.ports, inbound.sources, parent.inbound):
            yield Problem(inbound.place, "inbound: the parent does not accept this; a child can only narrow")


def _tighter(budget: Budget, own: Policy) -> Budget:
    stated: Mapping[str, Any] = {
        name: lower(budget.limit(dimension), own.budget.limit(dimension))
        for name, dimension in DIMENSIONS.items()
        if name in own.capped
    }
    credentials = tuple(name for name in budget.credentials if name in own.budget.credentials)
    classes = tightest_shares((*budget.classes, *own.budget.classes))
    return replace(budget, **stated, credentials=credentials, classes=classes)
