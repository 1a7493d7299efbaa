"""The `status` command shows the node's health, its runs and their budgets."""

from __future__ import annotations

import argparse
import json
import sys
import time

from ebpf_egress import client
from ebpf_egress.audit.describe import status as describe
from ebpf_egress.cli import family, tables
from ebpf_egress.cli.approvals import pending_table
from ebpf_egress.cli.tables import Cell, Table
from ebpf_egress.model.dimensions import DIMENSIONS, NAMES
from ebpf_egress.text import size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sized

    from ebpf_egress.model.status import (
        CredentialTotal,
        DestinationTotal,
        NodeStatus,
        RunStatus,
        ShareUsage,
        Usage,
    )

_WATCH_SECONDS = 1
_TOP = 10
# The list of runs has a column for each dimension but the names. Some labels are shortened to fit.
_COLUMNS = [dimension for dimension in DIMENSIONS.values() if dimension is not NAMES]
_SHORT_LABELS = {"destinations": "dests"}
_LIMITS = [_SHORT_LABELS.get(dimension.name, dimension.label).upper() for dimension in _COLUMNS]
_OBSERVE = "bold reverse yellow"
_STATE_STYLES = {"active": "green", "completed": "dim"}


def configure_status(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="show this run's destinations and denials")
    parser.add_argument("--all", action="store_true", help="list ended runs too")
    parser.add_argument("--watch", action="store_true", help="refresh each second, until interrupted")
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, a line each second")


def status_command(args: argparse.Namespace) -> int:
    def parts() -> list[Cell | Table]:
        return _parts(client.status(args.run, all=args.all), detailed=args.run is not None)

    if args.watch and not args.json and sys.stdout.isatty():
        from rich.live import Live

        with Live(tables.drawn(parts()), console=tables.console(), auto_refresh=False) as live:
            while True:
                time.sleep(_WATCH_SECONDS)
                live.update(tables.drawn(parts()), refresh=True)
    while True:
        if args.json:
            print(json.dumps(client.status(args.run, all=args.all)))
        else:
            tables.show(parts())
        if not args.watch:
            return 0
        print(end="" if args.json else "\n", flush=True)
        time.sleep(_WATCH_SECONDS)


def _parts(status: NodeStatus, detailed: bool) -> list[Cell | Table]:
    node, runs = status["node"], status["runs"]
    health = "healthy" if node["healthy"] else "NOT HEALTHY"
    counts = "".join(f", {count} {state}" for state, count in node["runs"].items() if count)
    parts: list[Cell | Table] = [
        Cell(f"node {node['name']}: daemon {node['daemon']}, {health}{counts}", "bold")
    ]
    parts += [Cell(f"problem: {problem}", "red") for problem in node["problems"]]
    if observed := [run["id"] for run in runs if run["observe"]]:
        warning = (
            f"OBSERVE MODE, NOT ENFORCED: what the contract would deny gets through in {', '.join(observed)}"
        )
        parts.append(Cell(warning, _OBSERVE))
    if not runs:
        return [*parts, Cell("no runs to show" + ("; --all lists ended ones" if counts else ""), "dim")]
    held = pending_table(status.get("pending", []))
    if detailed:
        return [*parts, *_details(runs[0]), held]
    return [*parts, _list(runs, stacked=sys.stdout.isatty()), held]


def _list(runs: list[RunStatus], stacked: bool) -> Table:
    """List the runs. Bars take a second line anyway, so `stacked` puts the agent there to fit 80 columns."""
    rows: list[list[object]] = []
    for first, rest, run in family.as_trees(runs):
        agent = run["agent"] if not first else ""  # A child has its parent's.
        names = [Cell(first + run["id"], below=agent)] if stacked else [first + run["id"], agent]
        gauges = [_gauge(run, dimension.name) for dimension in _COLUMNS]
        rows.append([*names, _state(run), *gauges, run["denials"]])
        rows += (_share_row(rest, share, stacked) for share in run.get("shares", []))
    headers = ["RUN"] if stacked else ["RUN", "AGENT"]
    return Table([*headers, "STATE", *_LIMITS, "DENIED"], rows)


def _share_row(indent: str, share: ShareUsage, stacked: bool) -> list[object]:
    figures = {"bytes_out": share["bytes_out"], "destinations": share.get("destinations")}
    gauges = [_bar(d.name, figure) if (figure := figures.get(d.name)) else "" for d in _COLUMNS]
    name = Cell(indent + family.share_name(share), "dim")
    return [name, *([] if stacked else [""]), Cell(family.share_note(share), "dim"), *gauges, ""]


def _family(run: RunStatus) -> list[Cell | Table]:
    """Show a run's shares and descendants, and the budget of its task."""
    below = run.get("descendants", [])
    parts: list[Cell | Table] = [_list([run, *below], stacked=True)] if below or run.get("shares") else []
    if task := run.get("task_budget"):
        gauges = [_bar(d.name, task["budget"][d.name], task["reason"] == d.name) for d in _COLUMNS]
        rows: list[list[object]] = [
            [run["task"] or "its task", describe.state(task["state"], task["reason"]), *gauges]
        ]
        rows += (_share_row("  ", share, stacked=True)[:-1] for share in task["shares"])
        parts.append(Table(["TASK", "STATE", *_LIMITS], rows))
    return parts


def _state(run: RunStatus) -> Cell:
    state = describe.state(run["state"], run["reason"])
    if run["observe"]:
        return Cell(f"{state} OBSERVE", _OBSERVE)
    return Cell(state, _STATE_STYLES.get(run["state"], "red"))


def _gauge(run: RunStatus, dimension: str) -> Cell:
    return _bar(dimension, run["budget"][dimension], run["reason"] == dimension)


def _bar(dimension: str, figure: Usage, passed: bool = False) -> Cell:
    if not figure["limit"]:
        return Cell(describe.usage(dimension, figure))
    share = figure["used"] / figure["limit"]
    style = "red" if passed else "yellow" if share >= 0.8 else ""
    return Cell(describe.usage(dimension, figure), style, share)


def _details(run: RunStatus) -> list[Cell | Table]:
    facts = {
        "state": _state(run),
        "agent": run["agent"],
        "identity": run["identity"],
        "task": run["task"],
        "sandbox": " ".join(map(str, (run["sandbox"] or {}).values())),
        "started": run["started_at"],
        "ended": run["ended_at"],
        "at its end": run["on_terminal"],
        "within": run.get("within"),
        "ended with": run.get("ended_by"),
        "follows": run["parent"],
        "followed by": run["successor"],
        "lost service": describe.service_lost(run.get("service_lost", [])),
    }
    if refused := run.get("refused"):
        facts["refused"] = f"{size(refused['bytes_out'])} to {describe.place(refused)}"
    sent = sorted(run["destinations"], key=lambda row: -row["bytes_out"])
    denied = sorted(run["denied"], key=lambda row: -row["count"])
    return [
        Table(["RUN", ""], [["id", run["id"]], *([name, value] for name, value in facts.items() if value)]),
        Table([describe.label(d).upper() for d in run["budget"]], [[_gauge(run, d) for d in run["budget"]]]),
        *_family(run),
        Table(["DESTINATION", "SENT"], [[_sent_to(row), size(row["bytes_out"])] for row in sent[:_TOP]]),
        *_more(sent),
        *_credentials(run.get("credentials", [])),
        Table(
            ["DENIED", "REASON", "TIMES", "ID", "WOULD BE ALLOWED BY"],
            [
                [describe.place(r), r["reason"], r["count"], r.get("id", ""), r.get("suggestion") or ""]
                for r in denied[:_TOP]
            ],
        ),
        *_more(denied),
        *(Cell(line) for row in run.get("failed", [])[:_TOP] for line in describe.failure(row)),
        *_more(run.get("failed", [])),
    ]


def _credentials(used: list[CredentialTotal]) -> list[Cell | Table]:
    top = sorted(used, key=lambda row: -row["count"])[:_TOP]
    rows: list[list[object]] = [
        [r["name"], r["owner"], describe.host_port(r["host"], None, r["port"]), r["rule"], r["count"]]
        for r in top
    ]
    headings = ["CREDENTIAL", "WHOSE", "PRESENTED TO", "RULE", "TIMES"]
    return [Table(headings, rows), *_more(used)] if used else []


def _sent_to(row: DestinationTotal) -> str:
    note = "inbound" if row.get("inbound") else "" if row["port"] else "lookup"
    return describe.place(row) + (f" ({note})" if note else "")


def _more(rows: Sized) -> list[Cell]:
    return [Cell(f"and {len(rows) - _TOP} more; --json has them all", "dim")] if len(rows) > _TOP else []
