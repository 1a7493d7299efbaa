"""Renders one agent over a period as one HTML page."""

from collections.abc import Iterator, Sequence

from ebpf_egress.audit.describe.status import usage
from ebpf_egress.audit.log.records import seconds, timestamp
from ebpf_egress.audit.report import charts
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
from ebpf_egress.audit.report.period import MAX_ROWS, AgentPeriod, PeriodRun, expiry_of, ticket_of
from ebpf_egress.model.dimensions import BYTES_OUT, DESTINATIONS, WINDOW
from ebpf_egress.text import size

_SHOWN = (BYTES_OUT, DESTINATIONS, WINDOW)
_DAY = 24 * 3600


def render_agent(period: AgentPeriod) -> str:
    answer, title = period.reach, f"Agent {period.agent}"
    destinations, exceptions = period.destinations(), period.exceptions()
    nodes = ", ".join(sorted({log["node"] for log in answer["logs"]}))
    cards = {
        "Runs": len(period.runs),
        "Sent": size(answer["bytes_out"]),
        "Destinations": len(destinations),
        "Denials": period.denied.total(),
        "Alerts": len(period.alerts),
    }
    return document(
        title,
        tag("h1", title, badge("complete", "good") if answer["complete"] else badge("incomplete", "deny")),
        quiet(f"From {_moment(period.start)} to {_moment(period.end)} UTC, on {nodes}"),
        *map(notice, answer["causes"]),
        tag("div", *(card(*pair) for pair in cards.items()), class_="cards"),
        tag("h2", "Destinations"),
        *_cut(
            ("Destination", "Runs", "Sent", "Share"),
            [
                (where, runs, size(sent), bar(sent / (answer["bytes_out"] or 1)))
                for where, sent, runs in destinations
            ],
        ),
        tag("h2", "Denials over time"),
        *_denials(period),
        tag("h2", "Budget use for each run"),
        *_cut(
            ("Run", "First seen (UTC)", "State", *(each.label.capitalize() for each in _SHOWN), "Denials"),
            [_run(run) for run in reversed(period.runs)],
        ),
        tag("h2", "Exceptions"),
        *_cut(
            ("Rule", "Destination", "Ticket", "Approved by", "Expires", "Runs"),
            [
                (
                    r["id"],
                    ", ".join(r["destination"]),
                    ticket_of(r),
                    r["approved_by"] or "",
                    expiry_of(r),
                    runs,
                )
                for r, runs in exceptions
            ],
        ),
        tag("h2", "Alerts"),
        *_cut(
            ("Time (UTC)", "Run", "Kind", "Message"),
            [(tag("time", _moment(a.ts)), a.run_id, a.kind, a.message) for a in reversed(period.alerts)],
        ),
        *chain_notes(answer["logs"]),
    )


def _moment(stamp: str) -> str:
    return stamp[:19].replace("T", " ")


def _cut(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[Markup]:
    yield table(headers, rows[:MAX_ROWS])
    if len(rows) > MAX_ROWS:
        yield quiet(f"{len(rows) - MAX_ROWS} more are in the log.")


def _denials(period: AgentPeriod) -> Iterator[Markup]:
    start = seconds(period.start)
    span = max(seconds(period.end) - start, 1)
    if period.denied:
        times = {
            verdict: {at - start: n for at, n in counts.items()} for verdict, counts in period.times.items()
        }
        shown = slice(5, 16) if span > _DAY / 2 else slice(11, 19)
        yield charts.timeline(times, (), span, lambda time: _moment(timestamp(start + time))[shown])
        yield quiet(REPEATS_NOTE)
    rows = [(*kind, count) for kind, count in period.denied.most_common()]
    yield from _cut(("Destination", "Reason", "Times"), rows)


def _run(run: PeriodRun) -> tuple[object, ...]:
    colour = {"completed": "good", "active": "allow"}.get(run.state.partition(" ")[0], "deny")
    marks = [
        badge(run.state, colour),
        *([" ", badge("does not reconcile", "deny")] * (run.reconciles is False)),
    ]
    used: list[object] = []
    for dimension in _SHOWN:
        if figure := (run.budget or {}).get(dimension.name):
            share = figure["used"] / figure["limit"] if figure["limit"] else 0
            spent = (
                "deny" if f"({dimension.name})" in run.state else "would-deny" if share >= 0.8 else "allow"
            )
            used.append(join([usage(dimension.name, figure), bar(share, spent)]))
        else:
            used.append("")
    about = f"{run.identity} on {run.node}" + (f", within {run.within}" if run.within else "")
    name = join([run.id, tag("div", about.strip(), class_="quiet")])
    return name, tag("time", _moment(run.first_seen)), join(marks), *used, run.denials
