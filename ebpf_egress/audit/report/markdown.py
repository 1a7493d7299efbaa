"""Sums up a run or an agent as Markdown, for a CI job's summary or a pull request."""

from collections.abc import Iterable, Iterator, Sequence

from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.describe.status import label, usage
from ebpf_egress.audit.report.history import CHILD_HEADERS, RunFacts
from ebpf_egress.audit.report.period import AgentPeriod, expiry_of, ticket_of
from ebpf_egress.model.dimensions import BYTES_OUT
from ebpf_egress.model.events import Alert
from ebpf_egress.model.evidence import ChainCheck
from ebpf_egress.policy.review.render import code_span
from ebpf_egress.text import size

MAX_ROWS = 50  # A job's summary has a limit on its size, and is meant to be read at a glance.


def run_as_markdown(facts: RunFacts) -> str:
    history, result, chain = facts
    totals, first = history.totals, history.first
    ending = describe.ending(totals) if totals else "active"
    outcome = "It reconciles." if result["ok"] else "**It does not reconcile.**"
    observed = bool(history.started and history.started.observe)
    used = {row["id"] for row in result["rules"]}
    budget = [
        (label(name), usage(name, figure)) for name, figure in (totals.budget if totals else {}).items()
    ]
    budget += [
        (f"{s['kind']} {s['name']}", usage(BYTES_OUT.name, s["bytes_out"]))
        for s in (totals.shares if totals else ())
    ]
    blocks = [
        f"## Egress of run {code_span(result['run_id'])}",
        *(_chain(each) for each in [chain] if each and not each["ok"]),
        f"The agent {code_span(first.agent)} on {code_span(first.node)} is {code_span(ending)}. {outcome}"
        + " **Observe mode let through what the contract would deny.**" * observed,
        *_table("Findings", ("Kind", "Finding"), [(f["kind"], f["message"]) for f in result["findings"]]),
        *_table("Budget", ("Limit", "Used"), budget),
        *_table(
            "Destinations",
            ("Destination", "Class", "Rule", "Sent"),
            [
                (
                    r["destination"],
                    r["class"],
                    ", ".join(r["rules"]) if r["declared"] else "UNDECLARED",
                    None if r["bytes_out"] is None else size(r["bytes_out"]),
                )
                for r in result["destinations"]
            ],
        ),
        *_table("Denials", ("Destination", "Reason", "Times"), facts.denials()),
        *_table("Child runs", CHILD_HEADERS, facts.children()),
        *_table(
            "In flight at the end",
            ("Flow",),
            [(describe.open_flow(f),) for f in (history.end.open_flows if history.end else ())],
        ),
        *_table(
            "Rules",
            ("Rule", "Used", "Ticket", "Approved by", "Credential", "Expires"),
            [(r.id, "yes" if r.id in used else "no", *r[2:]) for r in history.rules.values()],
        ),
        *_table(
            "Alerts",
            ("Kind", "Message"),
            [(e.kind, e.message) for e in history.changes if isinstance(e, Alert)],
        ),
        *(_chain(each) for each in [chain] if each and each["ok"]),
    ]
    return "\n\n".join(blocks) + "\n"


def agent_as_markdown(period: AgentPeriod) -> str:
    answer = period.reach
    runs = [
        (
            run.id,
            run.node,
            run.state,
            run.budget and usage(BYTES_OUT.name, run.budget[BYTES_OUT.name]),
            run.denials,
        )
        for run in reversed(period.runs)
    ]
    blocks = [
        f"## Egress of the agent {code_span(period.agent)}",
        f"From {period.start} to {period.end}, {len(runs)} runs sent {size(answer['bytes_out'])}.",
        *_table("Why this is incomplete", ("Cause",), [(cause,) for cause in answer["causes"]]),
        *_table(
            "Destinations",
            ("Destination", "Runs", "Sent"),
            [(to, n, size(sent)) for to, sent, n in period.destinations()],
        ),
        *_table(
            "Denials",
            ("Destination", "Reason", "Times"),
            [(*kind, n) for kind, n in period.denied.most_common()],
        ),
        *_table("Runs", ("Run", "Node", "State", "Sent", "Denials"), runs),
        *_table(
            "Exceptions",
            ("Rule", "Destination", "Ticket", "Approved by", "Expires"),
            [
                (r["id"], ", ".join(r["destination"]), ticket_of(r), r["approved_by"], expiry_of(r))
                for r, _ in period.exceptions()
            ],
        ),
        *map(_chain, answer["logs"]),
    ]
    return "\n\n".join(blocks) + "\n"


def _chain(chain: ChainCheck) -> str:
    lead = "The log of" if chain["ok"] else "**Do not trust this summary.** The log of"
    return f"{lead} {code_span(chain['node'])}: {code_span(chain['message'])}"


def _table(title: str, headers: Sequence[str], rows: Sequence[Iterable[object]]) -> Iterator[str]:
    """Every cell is a code span, so nothing that an agent chose can become a link or a mention."""
    if rows:
        cells = [headers, ["---"] * len(headers), *(map(_cell, row) for row in rows[:MAX_ROWS])]
        yield f"### {title}"
        yield "\n".join(f"| {' | '.join(row)} |" for row in cells)
    if len(rows) > MAX_ROWS:
        yield f"{len(rows) - MAX_ROWS} more are in the log."


def _cell(value: object) -> str:
    return str(value) if isinstance(value, int) else code_span(str(value) if value else None)
