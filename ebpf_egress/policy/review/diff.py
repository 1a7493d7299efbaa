"""Finds what a change to a policy widens and narrows. A change that is not provably harmless widens."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ebpf_egress.config import scalars
from ebpf_egress.model.dimensions import BYTES_OUT, Dimension
from ebpf_egress.model.ports import spell_ports
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import IndexEntry, RuleIndex
from ebpf_egress.policy.limits import CONTRACT_ORDER, or_infinity, spell_limit
from ebpf_egress.policy.review.compare import Gap, compete, drop_gap, gaps, in_force, inbound_within, permits
from ebpf_egress.policy.rules import Rule
from ebpf_egress.policy.shares import allows_more, exceeds, spell_class_share, spell_rule_share


class Change(NamedTuple):
    aspect: str
    old: str | None
    new: str | None
    rule: str | None = None
    destination: str | None = None
    included: str | None = None
    """This names the preset or rule set that the rule came from."""

    def as_json(self) -> dict[str, str | None]:
        return {key: value for key, value in self._asdict().items() if key != "included" or value}

    def reversed(self) -> "Change":
        return self._replace(old=self.new, new=self.old)


class Diff(NamedTuple):
    widened: list[Change]
    narrowed: list[Change]
    other: list[Change]
    """A reviewer should see these, though they change no verdict."""


def diff(old: Policy, new: Policy, now: float) -> Diff:
    widened = [*_beyond(old, new, now)]
    flagged = {(change.rule, change.destination) for change in widened}
    widened += (c for c in _reassigned(old, new, now) if (c.rule, c.destination) not in flagged)
    widened += (
        Change(key, getattr(old, key), getattr(new, key))
        for key in ("agent", "identity")
        if getattr(old, key) != getattr(new, key)
    )
    # A value that was replaced by an unrelated one is listed once, as a widening.
    narrowed = [back for change in _beyond(new, old, now) if (back := change.reversed()) not in widened]
    return Diff(
        _traced(widened, new, old), _traced(narrowed, old, new), _traced(_notes(old, new, now), new, old)
    )


def _traced(changes: Iterable[Change], likely: Policy, other: Policy) -> list[Change]:
    """Name the include that each change's rule came from. Repeats count once."""
    traced = []
    for change in dict.fromkeys(changes):
        rule = likely.rule(change.rule or "") or other.rule(change.rule or "")
        traced.append(change._replace(included=rule.included if rule else None))
    return traced


def _beyond(old: Policy, new: Policy, now: float) -> Iterator[Change]:
    """Yield what `new` permits that `old` does not."""
    found = list(_rules_beyond(old, new, now))
    yield from found
    # A rule that is renamed, or moved to another class, may escape a `then_drop` that has not changed.
    for drops in dict.fromkeys(rule.then_drop for rule in old.dropping_rules):
        was_left, is_left = (policy.narrowed(policy.known_drops(drops)) for policy in (old, new))
        told = {(change.rule, change.destination) for change in found}
        for change in _rules_beyond(was_left, is_left, now):
            if (change.rule, change.destination) not in told:
                yield change._replace(aspect="then_drop", old=f"taken away as {', '.join(drops)}", new="kept")
    for host in (host for entry in old.deny for host in entry.hosts):
        if not new.denial(host):
            yield Change("deny", host, None)
    for inbound in new.inbound:
        for source in inbound.sources:
            if not inbound_within(inbound.ports, [source], old.inbound):
                yield Change("inbound", None, f"port {spell_ports(inbound.ports)} from {source}")
    for dimension in CONTRACT_ORDER:
        was, now_is = old.budget.limit(dimension), new.budget.limit(dimension)
        lost_ceiling = dimension.name in old.capped and dimension.name not in new.capped and was is not None
        if or_infinity(now_is) > or_infinity(was) or lost_ceiling:
            yield Change(f"budget.{dimension.name}", _limit(old, dimension), _limit(new, dimension))
    for name in sorted(set(new.budget.credentials) - set(old.budget.credentials)):
        yield Change("budget.credentials", None, name)
    if (old.budget.per, new.budget.per) == ("task", "run"):
        yield Change("budget.per", "task", "run")
    for share in old.budget.classes:
        if exceeds(kept := new.budget.class_share(share.name), share):
            yield Change(f"budget.classes.{share.name}", spell_class_share(share), spell_class_share(kept))


def _rules_beyond(old: Policy, new: Policy, now: float) -> Iterator[Change]:
    # For each old rule with a share of bytes, this holds the shares of the new rules that replace it.
    successors: dict[Rule, dict[str, float]] = {}
    requests: dict[Rule, dict[str, float]] = {}  # This holds the same for shares of requests.
    for entry in sorted(_in_force(new, now), key=lambda entry: entry.order[-1]):
        rule, destination = entry.rule, str(entry.destination)
        is_unchanged = old.rule(rule.id) == rule and in_force(old, entry, now)
        others = [entry] if is_unchanged else old.index.covering(entry.destination)
        covering = [e for e in others if in_force(old, e, now)]
        if not covering:
            yield Change("destination", None, permits(rule), rule.id, destination)
            continue
        covering.sort(key=lambda other: (other.rule.id != rule.id, other.order))
        missing: dict[Gap, None] = {}
        for method in sorted(rule.methods) if rule.methods else [None]:
            found = [(gaps(other, entry, method), other) for other in covering]
            lacks, nearest = min(found, key=lambda pair: (len(pair[0]) > 0, pair[1].rule.id != rule.id))
            missing.update(dict.fromkeys([*lacks, *_leaves_class(old, nearest.rule, rule)]))
            if not lacks and nearest.rule.requests is not None:
                requests.setdefault(nearest.rule, {})[rule.id] = or_infinity(rule.requests)
            if not lacks and nearest.rule.bytes_out is not None:
                successors.setdefault(nearest.rule, {})[rule.id] = or_infinity(rule.bytes_out)
        yield from (Change(gap.aspect, gap.outer, gap.inner, rule.id, destination) for gap in missing)
    for rule, shares in successors.items():
        if (total := sum(shares.values())) > or_infinity(rule.bytes_out):
            was = f"a share of {spell_limit(BYTES_OUT, rule.bytes_out)}"
            yield Change("budget", was, f"{scalars.exact_size(int(total))} over {', '.join(shares)}", rule.id)
    for rule, shares in requests.items():
        if (total := sum(shares.values())) > or_infinity(rule.requests):
            yield Change(
                "budget", spell_rule_share(rule), f"{total} requests over {', '.join(shares)}", rule.id
            )


def _leaves_class(old: Policy, was: Rule, rule: Rule) -> list[Gap]:
    """Traffic that moves to another class no longer counts against the share of its old one."""
    if was.class_ == rule.class_ or not (share := old.budget.class_share(was.class_)):
        return []
    return [
        Gap("budget", f"the class {share.name}, with {spell_class_share(share)}", f"the class {rule.class_}")
    ]


def _reassigned(old: Policy, new: Policy, now: float) -> Iterator[Change]:
    """Find requests that stay allowed but now fall to a rule with another credential or a larger share."""
    changed = RuleIndex((*_lacking(old, new, now), *_lacking(new, old, now)))
    for successor in _in_force(new, now):
        if not any(changed.overlapping(successor.destination)):
            continue
        for former in old.index.overlapping(successor.destination):
            gap = _stronger(old, successor.rule, former.rule)
            if not (gap and in_force(old, former, now) and compete(successor, former)):
                continue
            still_shielded = any(
                not _stronger(old, e.rule, former.rule)
                for e in _ahead(new, successor, taking=former, now=now)
            )
            never_had = any(
                not _stronger(old, successor.rule, e.rule)
                for e in _ahead(old, former, taking=successor, now=now)
            )
            if not (still_shielded or never_had):
                was = f'{gap.outer}, by rule "{former.rule.id}" on {former.destination}'
                yield Change(gap.aspect, was, gap.inner, successor.rule.id, str(successor.destination))


def _lacking(policy: Policy, other: Policy, now: float) -> Iterable[Rule]:
    """Return the rules that are in force in one policy, but not as such in the other."""
    entries = _in_force(policy, now)
    differs = {rule.id: other.rule(rule.id) != rule for rule in policy.rules}
    return {e.rule.id: e.rule for e in entries if differs[e.rule.id] or not in_force(other, e, now)}.values()


def _ahead(policy: Policy, of: IndexEntry, taking: IndexEntry, now: float) -> Iterator[IndexEntry]:
    """Yield the entries that outrank `of` and permit every request that `taking` does."""
    for entry in policy.index.covering(taking.destination):
        if entry.order < of.order and in_force(policy, entry, now):
            lacks = {gap.aspect for gap in gaps(entry, taking)}
            # A rule that injects nothing would refuse the placeholder that `taking` accepts.
            injects = all(rule.credential and rule.credential.name for rule in (entry.rule, taking.rule))
            if lacks - {"budget", "then_drop"} <= ({"credential"} if injects else set()):
                yield entry


def _stronger(old: Policy, rule: Rule, than: Rule) -> Gap | None:
    if not set(than.then_drop) <= set(rule.then_drop):
        return drop_gap(than, rule)
    if rule.credential and rule.credential.name and rule.credential != than.credential:
        return Gap("credential", str(than.credential or "none"), str(rule.credential))
    if or_infinity(rule.bytes_out) > or_infinity(than.bytes_out):
        return Gap("budget", *(spell_limit(BYTES_OUT, r.bytes_out) for r in (than, rule)))
    if allows_more(rule, than):
        return Gap("budget", spell_rule_share(than), spell_rule_share(rule))
    return next(iter(_leaves_class(old, than, rule)), None)


def _in_force(policy: Policy, now: float) -> list[IndexEntry]:
    return [entry for entry in policy.index.entries if in_force(policy, entry, now)]


def _limit(policy: Policy, dimension: Dimension) -> str:
    value = spell_limit(dimension, policy.budget.limit(dimension))
    return value if dimension.name in policy.capped else f"{value} by default, with no ceiling"


def _notes(old: Policy, new: Policy, now: float) -> Iterator[Change]:
    for rule in new.rules:
        before = old.rule(rule.id)
        if before is None and not rule.live(now):
            yield Change("expired rule", None, "allows nothing", rule.id)
        for key in ("class_", "purpose", "requested_by", "approved_by", "justification") if before else ():
            if getattr(before, key) != getattr(rule, key):
                yield Change(key.rstrip("_"), getattr(before, key), getattr(rule, key), rule.id)
    for rule in old.rules:
        if not rule.live(now) and new.rule(rule.id) is None:
            yield Change("expired rule", "allows nothing", None, rule.id)
