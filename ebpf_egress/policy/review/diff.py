"""What a change to a policy widens and narrows, by meaning. Whatever cannot be shown harmless widens."""

from collections.abc import Iterator
from typing import NamedTuple

from ebpf_egress.config import scalars
from ebpf_egress.policy.effective import Policy, Rule
from ebpf_egress.policy.index import Entry
from ebpf_egress.policy.load.contract import LIMITS
from ebpf_egress.policy.load.merge import amount, share_requests
from ebpf_egress.policy.load.narrow import spell_limit
from ebpf_egress.policy.review.compare import Gap, gaps, in_force, networks_within, permits


class Change(NamedTuple):
    aspect: str
    old: str | None
    new: str | None
    rule: str | None = None
    destination: str | None = None

    def reversed(self) -> "Change":
        return self._replace(old=self.new, new=self.old)


class Diff(NamedTuple):
    widened: list[Change]
    narrowed: list[Change]
    other: list[Change]  # what a reviewer should see, though it changes no verdict


def diff(old: Policy, new: Policy, now: float) -> Diff:
    widened = [*_beyond(old, new, now)]
    flagged = {(change.rule, change.destination) for change in widened}
    widened += (c for c in _handed_over(old, new, now) if (c.rule, c.destination) not in flagged)
    widened += (
        Change(key, getattr(old, key), getattr(new, key))
        for key in ("agent", "identity")
        if getattr(old, key) != getattr(new, key)
    )
    # A value that was replaced by an unrelated one is listed once, as a widening.
    narrowed = [back for change in _beyond(new, old, now) if (back := change.reversed()) not in widened]
    return Diff(list(dict.fromkeys(widened)), list(dict.fromkeys(narrowed)), list(_notes(old, new, now)))


def _beyond(old: Policy, new: Policy, now: float) -> Iterator[Change]:
    """What `new` permits that `old` does not."""
    yield from _rules_beyond(old, new, now)
    for host in (host for entry in old.deny for host in entry.hosts):
        if not new.denial(host):
            yield Change("deny", host, None)
    for inbound in new.inbound:
        before = [source for other in old.inbound if other.port == inbound.port for source in other.sources]
        for source in inbound.sources:
            if not networks_within([source], before):
                yield Change("inbound", None, f"port {inbound.port} from {source}")
    for key in LIMITS:
        was, now_is = getattr(old.budget, key), getattr(new.budget, key)
        if amount(now_is) > amount(was) or (key in old.capped and key not in new.capped and was is not None):
            yield Change(f"budget.{key}", _limit(old, key), _limit(new, key))
    for name in sorted(set(new.budget.credentials) - set(old.budget.credentials)):
        yield Change("budget.credentials", None, name)


def _rules_beyond(old: Policy, new: Policy, now: float) -> Iterator[Change]:
    heirs: dict[Rule, dict[str, float]] = {}  # the new rules that divide an old rule's share
    for entry in sorted(_in_force(new, now), key=lambda entry: entry.order[-1]):
        rule, destination = entry.rule, str(entry.destination)
        covering = [e for e in old.index.covering(entry.destination) if in_force(old, e, now)]
        if not covering:
            yield Change("destination", None, permits(rule), rule.id, destination)
            continue
        covering.sort(key=lambda other: (other.rule.id != rule.id, other.order))
        missing: dict[Gap, None] = {}
        for method in sorted(rule.methods) if rule.methods else [None]:
            found = [(gaps(other, entry, method), other) for other in covering]
            lacks, nearest = min(found, key=lambda pair: (len(pair[0]) > 0, pair[1].rule.id != rule.id))
            missing.update(dict.fromkeys(lacks))
            if not lacks and nearest.rule.bytes_out is not None:
                heirs.setdefault(nearest.rule, {})[rule.id] = amount(rule.bytes_out)
        yield from (Change(gap.aspect, gap.outer, gap.inner, rule.id, destination) for gap in missing)
    for rule, shares in heirs.items():
        if (total := sum(shares.values())) > amount(rule.bytes_out):
            was = f"a share of {spell_limit('bytes_out', rule.bytes_out)}"
            yield Change("budget", was, f"{scalars.exact_size(int(total))} over {', '.join(shares)}", rule.id)


def _handed_over(old: Policy, new: Policy, now: float) -> Iterator[Change]:
    """Requests that were allowed before, but now fall to a rule with another credential or a larger share."""
    for heir in _in_force(new, now):
        for former in old.index.overlapping(heir.destination):
            gap = _stronger(heir.rule, former.rule)
            if not gap or not in_force(old, former, now):
                continue
            if not (heir.rule.opaque or former.rule.opaque or share_requests(heir.rule, former.rule)):
                continue
            still_shielded = any(
                not _stronger(e.rule, former.rule) for e in _ahead(new, heir, taking=former, now=now)
            )
            never_had = any(
                not _stronger(heir.rule, e.rule) for e in _ahead(old, former, taking=heir, now=now)
            )
            if not (still_shielded or never_had):
                was = f'{gap.outer}, by rule "{former.rule.id}" on {former.destination}'
                yield Change(gap.aspect, was, gap.inner, heir.rule.id, str(heir.destination))


def _ahead(policy: Policy, of: Entry, taking: Entry, now: float) -> Iterator[Entry]:
    """The entries that outrank `of` and permit every request that `taking` does."""
    for entry in policy.index.covering(taking.destination):
        if entry.order < of.order and in_force(policy, entry, now):
            lacks = {gap.aspect for gap in gaps(entry, taking)}
            injects = taking.rule.credential and taking.rule.credential.name
            if lacks <= ({"budget", "credential"} if injects else {"budget"}):
                yield entry


def _stronger(rule: Rule, than: Rule) -> Gap | None:
    if rule.credential and rule.credential.name and rule.credential != than.credential:
        return Gap("credential", str(than.credential or "none"), str(rule.credential))
    if amount(rule.bytes_out) > amount(than.bytes_out):
        return Gap("budget", *(spell_limit("bytes_out", r.bytes_out) for r in (than, rule)))
    return None


def _in_force(policy: Policy, now: float) -> list[Entry]:
    return [entry for entry in policy.index.entries if in_force(policy, entry, now)]


def _limit(policy: Policy, key: str) -> str:
    value = spell_limit(key, getattr(policy.budget, key))
    return value if key in policy.capped else f"{value} by default, with no ceiling"


def _notes(old: Policy, new: Policy, now: float) -> Iterator[Change]:
    for rule in new.rules:
        before = old.rule(rule.id)
        if before is None and not rule.live(now):
            yield Change("expired rule", None, "allows nothing", rule.id)
        for key in ("class_", "purpose", "requested_by", "justification") if before else ():
            if getattr(before, key) != getattr(rule, key):
                yield Change(key.rstrip("_"), getattr(before, key), getattr(rule, key), rule.id)
    for rule in old.rules:
        if not rule.live(now) and new.rule(rule.id) is None:
            yield Change("expired rule", "allows nothing", None, rule.id)
