"""Gathers what a report needs of one run's events, in one pass."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.log.records import seconds
from ebpf_egress.audit.report import charts
from ebpf_egress.audit.report.credentials import PresentedCredentials
from ebpf_egress.model.dimensions import BYTES_OUT, DIMENSIONS
from ebpf_egress.model.events import (
    Alert,
    Authorization,
    Charge,
    DecisionEvent,
    Detached,
    Event,
    EventsLost,
    Narrowed,
    RuleExpired,
    RunEnded,
    RunStarted,
    TotalsEvent,
    Widened,
)
from ebpf_egress.model.evidence import ChainCheck
from ebpf_egress.model.reconciliation import Reconciliation
from ebpf_egress.model.stored_policy import StoredRule
from ebpf_egress.policy.stored import decode_rule
from ebpf_egress.text import size

LISTED_AT_EACH_END = 250
CHILD_HEADERS = ("Run", "Within", "State", "Sent", "Reconciles")
_MAX_CHANGES = 500
# A dimension can be charted if each decision says what it cost.
CHARTED = [name for name in DIMENSIONS if name in Charge.__struct_fields__]
_CHANGES = (RunStarted, Authorization, Narrowed, RuleExpired, Alert, EventsLost, Detached)


class RuleFacts(NamedTuple):
    id: str
    destinations: str
    ticket: str
    approved_by: str
    credential: str
    expires_at: str


class RunHistory:
    def __init__(self) -> None:
        self.first = self.last = Event()
        self.started: RunStarted | None = None
        self.totals: TotalsEvent | None = None
        self.end: RunEnded | None = None
        self.rules: dict[str, RuleFacts] = {}
        self.credentials = PresentedCredentials()
        self.changes: list[Event] = []
        self.early: list[DecisionEvent] = []
        self.late: deque[DecisionEvent] = deque(maxlen=LISTED_AT_EACH_END)
        self.logged = 0
        self.counts: Counter[str] = Counter()
        self.times: dict[str, Counter[float]] = {verdict: Counter() for verdict in charts.VERDICTS}
        self.used = {dimension: [charts.Reading(0, 0, False)] for dimension in CHARTED}
        self.span = 0.001
        self._separate: set[str] = set()

    def watch(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if not self.first.ts:
                self.first = event
            self.last = event
            time = self.time_of(event)
            has_room = len(self.changes) < _MAX_CHANGES
            if isinstance(event, RunEnded) or (has_room and isinstance(event, _CHANGES)):
                self.changes.append(event)
            if isinstance(event, RunStarted):
                self.first = self.started = event  # A reauthorization may have been pending before it.
                self.rules |= {rule.id: _facts(rule, None) for rule in event.policy.rules}
                self._separate = {rule.id for rule in event.policy.rules if decode_rule(rule).separate}
            elif isinstance(event, Widened):
                self.rules |= {rule.id: _facts(rule, event.by) for rule in event.rules}
            elif isinstance(event, TotalsEvent):
                self._totals(event, time)
            elif isinstance(event, DecisionEvent):
                self._decision(event, time)
            yield event

    def time_of(self, event: Event) -> float:
        return seconds(event.ts) - seconds(self.first.ts)

    def limit(self, dimension: str) -> int | None:
        limit: int | None = getattr(self.started.policy.budget, dimension) if self.started else None
        return limit

    def _totals(self, event: TotalsEvent, time: float) -> None:
        self.totals, self.span = event, max(self.span, time)
        self.end = event if isinstance(event, RunEnded) else self.end
        for dimension in event.budget.keys() & CHARTED:
            self._use(dimension, time, event.budget[dimension]["used"], 0)
        # A repeated denial has no event, so it is shown at the totals that first count it.
        self._count("deny", time, max(event.denials - self.counts["deny"], 0))

    def _decision(self, event: DecisionEvent, time: float) -> None:
        self.span, self.logged = max(self.span, time), self.logged + 1
        self.credentials.add(event)
        self._count(describe.verdict(event), time, event.count or 1)
        (self.early if len(self.early) < LISTED_AT_EACH_END else self.late).append(event)
        # What is left to a child or to a run of a task also depends on what other runs have used.
        is_shared = bool(event.within or (self.started and self.started.policy.budget.per == "task"))
        for dimension in CHARTED:
            limit, left = self.limit(dimension), (event.remaining or {}).get(dimension)
            is_separate = (
                dimension == BYTES_OUT.name and event.layer == "http" and event.rule in self._separate
            )
            debit = 0 if is_separate else getattr(event.debit, dimension)
            if limit is not None and left is not None and not is_shared:
                self._use(dimension, time, limit - left, debit)
            elif debit:
                self._use(dimension, time, self.used[dimension][-1].value + debit, debit)

    def _count(self, verdict: str, time: float, count: int) -> None:
        if count:
            self.counts[verdict] += count
            self.times[verdict][float(f"{time:.3g}")] += count  # That is finer than any chart.

    def _use(self, dimension: str, time: float, used: float, debit: int) -> None:
        """The kernel's and the broker's events arrive a little out of order; use never falls."""
        readings = self.used[dimension]
        before, most, _ = readings[-1]
        if used - debit > most and dimension == BYTES_OUT.name:
            readings.append(charts.Reading(max(time, before), used - debit, True))
        if used > readings[-1].value:
            readings.append(charts.Reading(max(time, before), used, False))


class RunFacts(NamedTuple):
    """A report on one run is made of these."""

    history: RunHistory
    result: Reconciliation
    chain: ChainCheck | None

    def denials(self) -> list[tuple[str, str, int]]:
        """Give the denials by destination and reason. They add up to those in `history.counts`."""
        rows = [(row["destination"], row["reason"], row["count"]) for row in self.result["attempts"]]
        counts = self.history.counts
        if (rest := counts["deny"] + counts["would-deny"] - sum(row[2] for row in rows)) > 0:
            rows.append(("(others)", "search-domain misses, or too many to list", rest))
        return rows

    def children(self) -> list[tuple[str, ...]]:
        """Give a row under CHILD_HEADERS for each descendant."""
        return [
            (c["run_id"], c["within"], c["state"], size(c["bytes_out"] or 0), "yes" if c["ok"] else "NO")
            for c in self.result.get("descendants", ())
        ]


def _facts(stored: StoredRule, widened_by: str | None) -> RuleFacts:
    rule = decode_rule(stored)
    return RuleFacts(
        rule.id,
        ", ".join(stored.destination),
        rule.justification or "",
        widened_by or rule.approved_by or "",
        str(rule.credential or ""),
        f"{stored.expires_at[:19]}Z" if stored.expires_at else "",
    )
