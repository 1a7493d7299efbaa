"""Renders one run as one HTML page, which loads nothing and runs nothing."""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from importlib.resources import files

from ebpf_egress.audit.analysis.reconcile import reconcile
from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.describe.status import amount, label, place, state, usage
from ebpf_egress.audit.log.records import seconds
from ebpf_egress.audit.report import charts
from ebpf_egress.audit.report.credentials import PresentedCredentials
from ebpf_egress.audit.report.markup import Markup, join, table, tag
from ebpf_egress.model.dimensions import BYTES_OUT, DESTINATIONS, DIMENSIONS
from ebpf_egress.model.events import (
    Alert,
    Authorization,
    Charge,
    DecisionEvent,
    Detached,
    Event,
    EventsLost,
    Narrowed,
    Reauthorized,
    RunEnded,
    RunStarted,
    TotalsEvent,
    Widened,
)
from ebpf_egress.model.reconciliation import Reconciliation
from ebpf_egress.text import size

LISTED_AT_EACH_END = 250
_MAX_CHANGES = 500
# A dimension can be charted if each decision says what it cost.
_CHARTED = [name for name in DIMENSIONS if name in Charge.__struct_fields__]
_CHANGES = (RunStarted, Authorization, Narrowed, Alert, EventsLost, Detached)
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render(events: Iterable[Event], successor: Reauthorized | None = None) -> str:
    """`successor` is the `reauthorized` event of the run that followed this one."""
    history = _RunHistory()
    result = reconcile(history.watch(events))
    changes = [*history.changes, successor] if successor else history.changes
    style = Markup(files("ebpf_egress.audit.report").joinpath("report.css").read_text())
    body = tag(
        "body",
        *_heading(history, result),
        tag("h2", "Budget"),
        tag("div", *(_burn_down(history, dimension) for dimension in _CHARTED), class_="pair"),
        tag("h2", "Decisions"),
        *_decisions(history),
        tag("h2", "Destinations by class"),
        _destinations(result),
        *history.credentials.section(),
        tag("h2", "Denials"),
        _denials(history, result),
        tag("h2", "Authorisations and alerts"),
        table(("Time (UTC)", "Event", "Details"), (_change(event, result["run_id"]) for event in changes)),
        tag("h2", "Reconciliation"),
        *_reconciliation(result),
        tag(
            "p",
            f"Made from the audit log up to record {history.last.seq}:{history.last.hash}",
            class_="quiet",
        ),
    )
    head = tag("head", _HEAD, tag("title", f"Run {result['run_id']}"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


class _RunHistory:
    """Gathers what the page needs of a run's events, in one pass."""

    def __init__(self) -> None:
        self.first = self.last = Event()
        self.started: RunStarted | None = None
        self.totals: TotalsEvent | None = None
        self.credentials = PresentedCredentials()
        self.changes: list[Event] = []
        self.early: list[DecisionEvent] = []
        self.late: deque[DecisionEvent] = deque(maxlen=LISTED_AT_EACH_END)
        self.times = {verdict: array("f") for verdict in charts.VERDICTS}
        self.used: dict[str, list[charts.Point]] = {dimension: [(0, 0)] for dimension in _CHARTED}
        self.span = 0.001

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
            elif isinstance(event, TotalsEvent):
                self.totals, self.span = event, max(self.span, time)
                for dimension in event.budget.keys() & _CHARTED:
                    self._use(dimension, time, event.budget[dimension]["used"])
            elif isinstance(event, DecisionEvent):
                self._decision(event, time)
            yield event

    def time_of(self, event: Event) -> float:
        return seconds(event.ts) - seconds(self.first.ts)

    def limit(self, dimension: str) -> int | None:
        limit: int | None = getattr(self.started.policy.budget, dimension) if self.started else None
        return limit

    def _decision(self, event: DecisionEvent, time: float) -> None:
        self.span = max(self.span, time)
        self.credentials.add(event)
        self.times[describe.verdict(event)].append(time)
        (self.early if len(self.early) < LISTED_AT_EACH_END else self.late).append(event)
        for dimension in _CHARTED:
            limit, left = self.limit(dimension), (event.remaining or {}).get(dimension)
            if limit is not None and left is not None:
                self._use(dimension, time, limit - left)
            elif debit := getattr(event.debit, dimension):
                self._use(dimension, time, self.used[dimension][-1][1] + debit)

    def _use(self, dimension: str, time: float, used: float) -> None:
        """The kernel's and the broker's events arrive a little out of order; use never falls."""
        before, most = self.used[dimension][-1]
        if used > most:
            self.used[dimension].append((max(time, before), used))


def _badge(text: str, colour: str) -> Markup:
    return tag("span", text, class_=f"badge {colour}")


def _bar(share: float, colour: str = "allow") -> Markup:
    return tag("div", tag("div", style=f"width:{min(share, 1):.1%}"), class_=f"bar {colour}")


def _heading(history: _RunHistory, result: Reconciliation) -> Iterator[Markup]:
    first, totals = history.first, history.totals
    ending = state(totals.state, totals.reason) if totals else "active"
    outcome = ("reconciled", "good") if result["ok"] else ("does not reconcile", "deny")
    colour = {"completed": "good", "active": "allow"}.get(result["state"], "deny")
    yield tag("h1", f"Run {result['run_id']}", _badge(ending, colour), _badge(*outcome))
    sandbox = " ".join(map(str, (first.sandbox or {}).values()))
    facts = {"Agent": first.agent, "for": first.identity, "in": sandbox, "on": first.node}
    about = " ".join(f"{word} {value}" for word, value in facts.items() if value)
    yield tag("p", f"{about}, started {first.ts}", class_="quiet")
    if history.started and history.started.observe:
        yield tag("p", "Observe mode: what the contract would deny was let through.", class_="notice")
    if totals and (refused := totals.refused):
        asked = "a new destination" if totals.reason == DESTINATIONS.name else size(refused["bytes_out"])
        yield tag("p", f"The debit that ended it: {asked} for {place(refused)}.", class_="notice")
    yield tag("div", *(_cards(totals) if totals else ()), class_="cards")


def _cards(totals: TotalsEvent) -> Iterator[Markup]:
    for dimension, figure in totals.budget.items():
        share = figure["used"] / figure["limit"] if figure["limit"] else 0
        spent = "deny" if totals.reason == dimension else "would-deny" if share >= 0.8 else "allow"
        name = tag("span", label(dimension).capitalize(), class_="quiet")
        yield tag("div", name, tag("b", usage(dimension, figure)), _bar(share, spent))


def _burn_down(history: _RunHistory, dimension: str) -> Markup:
    limit, points = history.limit(dimension), history.used[dimension]
    title = label(dimension).capitalize() + (" used" if limit is None else " left")
    if limit is not None:
        points = [(time, limit - used) for time, used in points]
    top = max(value for _, value in points)
    chart = charts.steps(title, points, history.span, top, lambda value: amount(dimension, value))
    return tag("div", tag("h3", title), chart)


def _decisions(history: _RunHistory) -> Iterator[Markup]:
    marks = [(history.time_of(e), e.name) for e in history.changes if isinstance(e, Narrowed | Widened)]
    counts = {verdict: len(times) for verdict, times in history.times.items() if times}
    yield tag("p", *(join([_badge(f"{count} {verdict}", verdict), " "]) for verdict, count in counts.items()))
    yield charts.timeline(dict(history.times), marks, history.span)
    listed = [*history.early, *history.late]
    rows = [
        (_time(e), _badge(describe.verdict(e), describe.verdict(e)), describe.target(e), describe.grounds(e))
        for e in listed
    ]
    whole = len(listed) == sum(counts.values())
    caption = "Each decision" if whole else f"The first and last {LISTED_AT_EACH_END} decisions"
    yield tag("details", tag("summary", caption), table(("Time (UTC)", "Verdict", "What", "Why"), rows))


def _destinations(result: Reconciliation) -> Markup:
    reached = result["destinations"]
    by_class: dict[str, int] = {}
    for row in reached:
        by_class[row["class"]] = by_class.get(row["class"], 0) + (row["bytes_out"] or 0)
    rows: list[tuple[object, ...]] = []
    previous = None
    for row in sorted(reached, key=lambda row: (-by_class[row["class"]], row["class"])):
        name, sent = row["class"], row["bytes_out"]
        rows.append(
            (
                "" if name == previous else tag("b", name),
                row["destination"],
                ", ".join(row["rules"]) if row["declared"] else _badge("undeclared", "deny"),
                ", ".join(row["capabilities"]),
                "" if sent is None else size(sent),
                _bar((sent or 0) / (sum(by_class.values()) or 1)),
            )
        )
        previous = name
    return table(("Class", "Destination", "Rule", "Capabilities used", "Sent", "Share"), rows)


def _denials(history: _RunHistory, result: Reconciliation) -> Markup:
    """The kernel logs each distinct denial once, so its totals have the true counts."""
    counts = {(row["destination"], row["reason"]): row["count"] for row in result["attempts"]}
    repeats: dict[tuple[str, str], int] = {}
    for row in history.totals.denied if history.totals else ():
        key = place(row), row["reason"]
        repeats[key] = repeats.get(key, 0) + row["count"]
    rows = [(*key, max(count, repeats.get(key, 0))) for key, count in counts.items()]
    return table(("Destination", "Reason", "Times"), sorted(rows, key=lambda row: -row[2]))


def _change(event: Event, run: str) -> tuple[object, ...]:
    name = event.name if event.run_id == run else f"{event.name} as {event.run_id}"
    return _time(event), name, describe.details(event)


def _time(event: Event) -> Markup:
    return tag("time", event.ts[11:-1], datetime=event.ts, title=event.ts)


def _reconciliation(result: Reconciliation) -> Iterator[Markup]:
    for finding in result["findings"]:
        yield tag("p", tag("b", finding["kind"]), " ", finding["message"], class_="notice")
    if result["ok"]:
        yield tag("p", "All that the run reached was declared, and the log accounts for it.")
    if totals := result["totals"]:
        sent = totals[BYTES_OUT.name]
        yield tag(
            "p", f"The kernel's ledger has {sent['ledger']:,} bytes; the log's totals, {sent['log']:,}."
        )
    rows = [
        (rule["id"], ", ".join(rule["declared"]), ", ".join(rule["observed"])) for rule in result["rules"]
    ]
    rows += [(name, "", _badge("never used", "would-deny")) for name in result["unused_rules"]]
    yield table(("Rule", "Declared", "Observed"), rows, "The run had no rules.")
    for name, count in result["left_out"].items():
        yield tag("p", f"{count} more {name.replace('_', ' ')} are in the log.", class_="quiet")
