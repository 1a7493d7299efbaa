"""Reconciles a run together with its descendants.

A run's totals include all that its descendants sent, but each decision is logged under the run that made it.
So each run is checked against its own policy and its own part of the totals, and the results are then added
up.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec import structs

from ebpf_egress.audit.analysis.reconcile import MAX_ROWS, GapFinder, reconcile
from ebpf_egress.audit.describe.status import place
from ebpf_egress.model.dimensions import BYTES_OUT, DESTINATIONS
from ebpf_egress.model.events import ChildStarted, Event, RunEnded, RunStarted, TotalsEvent
from ebpf_egress.model.reconciliation import (
    Descendant,
    ReachedDestination,
    ReconcileFinding,
    Reconciliation,
    RuleUse,
)
from ebpf_egress.model.status import DestinationTotal, ShareUsage, Usage

ReadRun = Callable[[str], Iterable[Event]]
_Row = TypeVar("_Row")


@dataclass
class _Member:
    totals: TotalsEvent | None = None
    children: dict[str, "_Member"] = field(default_factory=dict)
    findings: list[ReconcileFinding] = field(default_factory=list)
    result: Reconciliation | None = None


def reconcile_family(read: ReadRun, run: str, gaps: GapFinder = lambda first, last: ()) -> Reconciliation:
    """`read` gives one run's events. A run that had no child gets what `reconcile` gives."""
    return _reconciled(read, run, gaps, _Member())


def descendants(read: ReadRun, run: str) -> Iterator[str]:
    """Yield the ids of the runs that were started within a run, each before its own children."""
    for child in dict.fromkeys(event.child for event in read(run) if isinstance(event, ChildStarted)):
        if _started_within(read, child, run):
            yield child
            yield from descendants(read, child)


def _started_within(read: ReadRun, child: str, parent: str) -> bool:
    """A start is announced to the parent first. If it then fails, another run may get the same id."""
    started = next((event for event in read(child) if isinstance(event, RunStarted)), None)
    return started is not None and started.within == parent


def _reconciled(read: ReadRun, run: str, gaps: GapFinder, member: _Member) -> Reconciliation:
    def own_events() -> Iterator[Event]:
        named = []
        for event in read(run):
            if isinstance(event, ChildStarted):
                named.append(event.child)
            if not isinstance(event, TotalsEvent):
                yield event
            elif not isinstance(member.totals, RunEnded):
                member.totals = event
        for child in dict.fromkeys(named):
            if _started_within(read, child, run):
                member.children[child] = found = _Member()
                _reconciled(read, child, gaps, found)
        if member.totals:
            yield _own_part(member, member.totals) if member.children else member.totals

    member.result = reconcile(own_events(), gaps)
    if member.children:
        _add_children(member, member.result)
    return member.result


def _own_part(member: _Member, totals: TotalsEvent) -> TotalsEvent:
    final = isinstance(totals, RunEnded)
    theirs = [child.totals for child in member.children.values() if child.totals]
    sent: Counter[tuple[str, bool]] = Counter()
    for row in (row for child in theirs for row in child.destinations):
        sent[_key(row)] += row["bytes_out"]
    rows: list[DestinationTotal] = []
    theirs_alone = 0
    for row in totals.destinations:
        shared, own = _key(row) in sent, row["bytes_out"] - sent.pop(_key(row), 0)
        if own < 0:
            sent[_key(row)] = -own
        if own > 0 or not shared:
            rows.append(row | {"bytes_out": own})
        else:
            theirs_alone += row["counted"]
    for (where, _), excess in sent.items() if final else ():
        member.findings.append(
            _finding("totals", where, f"its children sent {excess} bytes that it did not count")
        )
    for name, child in member.children.items() if final else ():
        if not isinstance(child.totals, RunEnded):
            member.findings.append(_finding("incomplete", name, "the log has no end of this child"))

    budget = {name: Usage(used=usage["used"], limit=None) for name, usage in totals.budget.items()}
    budget[BYTES_OUT.name]["used"] -= sum(child.budget[BYTES_OUT.name]["used"] for child in theirs)
    budget[DESTINATIONS.name]["used"] -= theirs_alone
    for name in (BYTES_OUT.name, DESTINATIONS.name):
        used, limit = totals.budget[name]["used"], totals.budget[name]["limit"]
        if limit is not None and used > limit:
            member.findings.append(_finding("over-budget", name, f"{used} used of {limit}"))
    separate = Usage(used=_separate(totals) - sum(map(_separate, theirs)), limit=None)
    shares = [ShareUsage(kind="rule", name="", separate=True, bytes_out=separate)]
    return structs.replace(totals, budget=budget, shares=shares, destinations=rows)


def _add_children(member: _Member, result: Reconciliation) -> None:
    result["findings"] += member.findings
    listed: list[Descendant] = []
    for name, child in member.children.items():
        theirs = child.result
        assert theirs
        sent = int(child.totals.budget[BYTES_OUT.name]["used"]) if child.totals else None
        within = result["run_id"]
        listed.append(
            Descendant(run_id=name, within=within, state=theirs["state"], ok=theirs["ok"], bytes_out=sent)
        )
        listed += theirs.get("descendants", [])
        result["findings"] += (
            finding
            if "run_id" in finding
            else finding | {"run_id": name, "message": f"run {name}: {finding['message']}"}
            for finding in theirs["findings"]
        )
        result["events_lost"] += theirs["events_lost"]
        if result["unaccounted_bytes"] is not None:
            result["unaccounted_bytes"] += theirs["unaccounted_bytes"] or 0
        result["destinations"] += theirs["destinations"]
        result["attempts"] += theirs["attempts"]
        result["rules"] += theirs["rules"]
        result["left_out"] = dict(Counter(result["left_out"]) + Counter(theirs["left_out"]))

    def cut(name: str, rows: list[_Row]) -> list[_Row]:
        if len(rows) > MAX_ROWS:
            result["left_out"][name] = result["left_out"].get(name, 0) + len(rows) - MAX_ROWS
        return rows[:MAX_ROWS]

    attempts: Counter[tuple[str, str]] = Counter()
    for attempt in result["attempts"]:
        attempts[attempt["destination"], attempt["reason"]] += attempt["count"]
    result["attempts"] = cut(
        "attempts",
        [{"destination": to, "reason": why, "count": n} for (to, why), n in attempts.most_common()],
    )
    result["destinations"] = cut("destinations", _joined_destinations(result["destinations"]))
    used = _joined_rules(result["rules"])
    result["rules"] = cut("rules", list(used.values()))
    result["unused_rules"] = [rule for rule in result["unused_rules"] if rule not in used]
    result["ok"], result["findings"] = not result["findings"], cut("findings", result["findings"])
    result["descendants"] = cut("descendants", listed)
    if totals := member.totals:
        logged = {
            BYTES_OUT.name: sum(row["bytes_out"] for row in totals.destinations) - _separate(totals),
            DESTINATIONS.name: sum(row["counted"] for row in totals.destinations),
        }
        result["totals"] = {
            name: {"ledger": totals.budget[name]["used"], "log": n} for name, n in logged.items()
        }


def _joined_destinations(rows: list[ReachedDestination]) -> list[ReachedDestination]:
    joined: dict[str, ReachedDestination] = {}
    for row in rows:
        if (known := joined.get(row["destination"])) is None:
            joined[row["destination"]] = row.copy()
            continue
        known["declared"] &= row["declared"]
        known["rules"] = sorted({*known["rules"], *row["rules"]})
        known["capabilities"] = list(dict.fromkeys(known["capabilities"] + row["capabilities"]))
        known["decisions"] += row["decisions"]
        if row["bytes_out"] is not None:
            known["bytes_out"] = (known["bytes_out"] or 0) + row["bytes_out"]
    return sorted(joined.values(), key=lambda row: -(row["bytes_out"] or 0))


def _joined_rules(rows: list[RuleUse]) -> dict[str, RuleUse]:
    joined: dict[str, RuleUse] = {}
    for row in rows:
        known = joined.get(row["id"], row)
        joined[row["id"]] = known | {"observed": list(dict.fromkeys(known["observed"] + row["observed"]))}
    return joined


def _key(row: DestinationTotal) -> tuple[str, bool]:
    return place(row), row.get("inbound", False)


def _separate(totals: TotalsEvent) -> int:
    return sum(int(share["bytes_out"]["used"]) for share in totals.shares if share["separate"])


def _finding(kind: str, where: str, why: str) -> ReconcileFinding:
    return {"kind": kind, "destination": where, "message": f"{where}: {why}"}
