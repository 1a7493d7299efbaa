"""Renders one run as one HTML page."""

from collections.abc import Iterator

from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.describe.status import amount, host_port, label, place, usage
from ebpf_egress.audit.report import charts
from ebpf_egress.audit.report.history import CHARTED, CHILD_HEADERS, LISTED_AT_EACH_END, RunFacts, RunHistory
from ebpf_egress.audit.report.layout import (
    REPEATS_NOTE,
    badge,
    bar,
    card,
    chain_notes,
    document,
    notice,
    quiet,
)
from ebpf_egress.audit.report.markup import Markup, join, table, tag
from ebpf_egress.model.dimensions import BYTES_OUT, DESTINATIONS
from ebpf_egress.model.events import (
    Event,
    Narrowed,
    Reauthorized,
    RuleExpired,
    RunEnded,
    TotalsEvent,
    Widened,
)
from ebpf_egress.model.reconciliation import Reconciliation
from ebpf_egress.text import size


def render(facts: RunFacts, successor: Reauthorized | None = None) -> str:
    """`successor` is the `reauthorized` event of the run that followed this one."""
    history, result, chain = facts
    changes = [*history.changes, successor] if successor else history.changes
    source = f"Made from the audit log up to record {history.last.seq}:{history.last.hash}"
    is_broken = chain is not None and not chain["ok"]
    return document(
        f"Run {result['run_id']}",
        *_heading(facts),
        tag("h2", "Budget"),
        tag("div", *(_burn_down(history, dimension) for dimension in CHARTED), class_="pair"),
        *[quiet("A slope is traffic that the kernel counted between two readings.")]
        * any(reading.gradual for reading in history.used[BYTES_OUT.name]),
        tag("h2", "Decisions"),
        *_decisions(history),
        tag("h2", "Destinations by class"),
        _destinations(result),
        *history.credentials.section(),
        tag("h2", "Denials"),
        table(("Destination", "Reason", "Times"), facts.denials()),
        *_open_flows(history.end),
        *_children(facts),
        tag("h2", "Rules"),
        table(
            ("Rule", "Destination", "Ticket", "Approved by", "Credential", "Expires"), history.rules.values()
        ),
        tag("h2", "Authorisations and alerts"),
        table(("Time (UTC)", "Event", "Details"), (_change(event, result["run_id"]) for event in changes)),
        tag("h2", "Reconciliation"),
        *_reconciliation(result, is_broken),
        *([] if is_broken else [quiet(source)]),
        *chain_notes([chain] if chain else []),
    )


def _heading(run: RunFacts) -> Iterator[Markup]:
    history, result, chain = run
    first, totals = history.first, history.totals
    ending = describe.ending(totals) if totals else "active"
    outcome = ("reconciled", "good") if result["ok"] else ("does not reconcile", "deny")
    if chain and not chain["ok"]:
        outcome = "the chain is broken", "deny"
    colour = {"completed": "good", "active": "allow"}.get(result["state"], "deny")
    yield tag("h1", f"Run {result['run_id']}", badge(ending, colour), badge(*outcome))
    if chain and not chain["ok"]:
        yield notice(tag("b", chain["message"]), ". Anything on this page may have been changed.")
    sandbox = " ".join(map(str, (first.sandbox or {}).values()))
    facts = {
        "Agent": first.agent,
        "for": first.identity,
        "in": sandbox,
        "within": first.within,
        "on": first.node,
    }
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
        yield card(label(dimension).capitalize(), usage(dimension, figure), bar(share, spent))
    for part in totals.shares:
        figure = part["bytes_out"]
        name = f"{part['kind'].capitalize()} {part['name']}{' (separate)' * part['separate']}"
        share = figure["used"] / figure["limit"] if figure["limit"] else 0
        yield card(name, usage(BYTES_OUT.name, figure), bar(share))


def _burn_down(history: RunHistory, dimension: str) -> Markup:
    limit, points = history.limit(dimension), history.used[dimension]
    title = label(dimension).capitalize() + (" used" if limit is None else " left")
    if limit is not None:
        points = [point._replace(value=limit - point.value) for point in points]
    top = max(point.value for point in points)
    chart = charts.steps(title, points, history.span, top, lambda value: amount(dimension, value))
    return tag("div", tag("h3", title), chart)


def _decisions(history: RunHistory) -> Iterator[Markup]:
    marks = [
        (history.time_of(e), e.name)
        for e in history.changes
        if isinstance(e, Narrowed | Widened | RuleExpired)
    ]
    counts = {verdict: history.counts[verdict] for verdict in charts.VERDICTS if history.counts[verdict]}
    yield tag("p", *(join([badge(f"{count} {verdict}", verdict), " "]) for verdict, count in counts.items()))
    yield charts.timeline(history.times, marks, history.span)
    if history.counts.total() > history.logged:
        yield quiet(REPEATS_NOTE)
    listed = [*history.early, *history.late]
    rows = [
        (_time(e), badge(describe.verdict(e), describe.verdict(e)), describe.target(e), describe.grounds(e))
        for e in listed
    ]
    whole = len(listed) == history.logged
    caption = "Each logged decision" if whole else f"The first and last {LISTED_AT_EACH_END} decisions"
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
                ", ".join(row["rules"]) if row["declared"] else badge("undeclared", "deny"),
                ", ".join(row["capabilities"]),
                "" if sent is None else size(sent),
                bar((sent or 0) / (sum(by_class.values()) or 1)),
            )
        )
        previous = name
    return table(("Class", "Destination", "Rule", "Capabilities used", "Sent", "Share"), rows)


def _children(facts: RunFacts) -> Iterator[Markup]:
    if rows := facts.children():
        yield tag("h2", "Child runs")
        yield quiet("The budget, destinations, denials and findings include theirs. The decisions do not.")
        yield table(CHILD_HEADERS, rows)


def _open_flows(end: RunEnded | None) -> Iterator[Markup]:
    if end and end.open_flows:
        rows = []
        for flow in end.open_flows:
            to = flow.destination
            what = " ".join(
                filter(None, (flow.method, host_port(to.host, to.ip, to.port) + (flow.path or "")))
            )
            rows.append((what, flow.rule or "", (flow.started_at or "")[11:-1], size(flow.bytes_out)))
        yield tag("h2", "In flight at the end")
        yield table(("Flow", "Rule", "Since (UTC)", "Sent"), rows)
        if end.open_flows_left_out:
            yield quiet(f"{end.open_flows_left_out} smaller flows were open too.")


def _change(event: Event, run: str) -> tuple[object, ...]:
    name = event.name if event.run_id == run else f"{event.name} as {event.run_id}"
    return _time(event), tag("span", name, class_="word"), describe.details(event)


def _time(event: Event) -> Markup:
    return tag("time", event.ts[11:-1], datetime=event.ts, title=event.ts)


def _reconciliation(result: Reconciliation, is_broken: bool) -> Iterator[Markup]:
    for finding in result["findings"]:
        yield tag("p", tag("b", finding["kind"]), " ", finding["message"], class_="notice")
    if result["ok"] and not is_broken:
        yield tag("p", "All that the run reached was declared, and the log accounts for it.")
    if totals := result["totals"]:
        sent = totals[BYTES_OUT.name]
        logged = sent["ledger"] - (result["unaccounted_bytes"] or 0)
        yield tag("p", f"The kernel's ledger has {sent['ledger']:,} bytes; the log accounts for {logged:,}.")
    rows = [
        (rule["id"], ", ".join(rule["declared"]), ", ".join(rule["observed"])) for rule in result["rules"]
    ]
    rows += [(name, "", badge("never used", "would-deny")) for name in result["unused_rules"]]
    yield table(("Rule", "Declared", "Observed"), rows, "The run had no rules.")
    for name, count in result["left_out"].items():
        yield tag("p", f"{count} more {name.replace('_', ' ')} are in the log.", class_="quiet")
