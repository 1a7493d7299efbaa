"""The commands `reconcile`, `report` and `propose` compare what runs did with what they declared."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

from ebpf_egress.audit.analysis.family import reconcile_family
from ebpf_egress.audit.analysis.gaps import gaps_between
from ebpf_egress.audit.log import records
from ebpf_egress.audit.log.copies import LogCopy
from ebpf_egress.cli import log_sources, tables
from ebpf_egress.cli.log_flags import add_source_flags
from ebpf_egress.cli.tables import Cell, Table
from ebpf_egress.client import calls
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.model.dimensions import BYTES_OUT
from ebpf_egress.model.events import Event, Reauthorized
from ebpf_egress.model.reconciliation import Reconciliation
from ebpf_egress.text import size


def configure_reconcile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    add_source_flags(parser)
    parser.add_argument("--json", action="store_true")


def reconcile_command(args: argparse.Namespace) -> int:
    if args.dir or args.until:
        log = log_sources.log_with_run(args, args.run)
        result = reconcile_from(log, args.run, args.until)
    else:
        result = calls.reconcile(args.run, start=True)  # The daemon logs the result, and alerts on a finding.
        [log] = log_sources.open_logs(args)
        for run in (args.run, *(child["run_id"] for child in result.get("descendants", ()))):
            log.check(run)
    checked = log.chain()
    if not checked["ok"]:
        result["ok"] = False
        result["findings"].insert(0, {"kind": "chain", "destination": None, "message": checked["message"]})
    if args.json:
        print(json.dumps({**result, "chain": checked}))
    else:
        first, *rest = _reconciliation(result)
        tables.show([first, *[Cell(checked["message"])] * checked["ok"], *rest])
    return 0 if result["ok"] else 1


def reconcile_from(
    log: LogCopy, run: str, until: str | None, watch: Callable[[Iterable[Event]], Iterable[Event]] = iter
) -> Reconciliation:
    """Reconcile a run with its descendants. The run's own events pass through `watch`."""

    def read(member: str) -> Iterable[Event]:
        events = log.events(run=member, until=until)
        return watch(events) if member == run else events

    return reconcile_family(read, run, partial(gaps_between, log.folder))


def _reconciliation(result: Reconciliation) -> list[Cell | Table]:
    outcome = "reconciles" if result["ok"] else "DOES NOT RECONCILE"
    parts: list[Cell | Table] = [Cell(f"run {result['run_id']} ({result['state']}) {outcome}", "bold")]
    parts += [Cell(f"{finding['kind']}: {finding['message']}", "red") for finding in result["findings"]]
    if result["state"] == "active" or result["totals"] is None:
        parts.append(Cell("the kernel's totals are checked when the run ends"))
    else:
        sent = result["totals"][BYTES_OUT.name]
        logged = sent["ledger"] - (result.get("unaccounted_bytes") or 0)  # The first release gives none.
        parts.append(Cell(f"bytes out: {sent['ledger']} in the kernel's ledger, {logged} in the log"))
    if result["events_lost"]:
        parts.append(Cell(f"{result['events_lost']} of its decisions were counted but not logged", "yellow"))
    reached: list[list[object]] = [
        [
            row["destination"],
            row["class"],
            ", ".join(row["rules"]) if row["declared"] else Cell("UNDECLARED", "red"),
            "" if row["bytes_out"] is None else size(row["bytes_out"]),
        ]
        for row in result["destinations"]
    ]
    rules: list[list[object]] = [
        [r["id"], ", ".join(r["declared"]), ", ".join(r["observed"])] for r in result["rules"]
    ]
    attempts: list[list[object]] = [
        [row["destination"], row["reason"], row["count"]] for row in result["attempts"]
    ]
    children: list[list[object]] = [
        [c["run_id"], c["within"], c["state"], "" if c["bytes_out"] is None else size(c["bytes_out"])]
        for c in result.get("descendants", ())
    ]
    return [
        *parts,
        Table(["DESTINATION", "CLASS", "RULE", "SENT"], reached),
        Table(["RULE", "DECLARED", "OBSERVED"], rules),
        Table(["CHILD RUN", "WITHIN", "STATE", "SENT"], children),
        Table(["UNUSED RULE"], [[name] for name in result["unused_rules"]]),
        Table(["DENIED ATTEMPT", "REASON", "TIMES"], attempts),
        *(Cell(f"and {count} more {name.replace('_', ' ')}") for name, count in result["left_out"].items()),
    ]


def configure_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN")
    parser.add_argument("--agent", help="report on this agent's runs in a period, in place of one run")
    parser.add_argument("--format", type=str.lower, choices=("html", "markdown"), default="html")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    add_source_flags(parser, since=True)


def report_command(args: argparse.Namespace) -> int:
    from ebpf_egress.audit.report import agent_page, markdown, page
    from ebpf_egress.audit.report.history import RunFacts, RunHistory
    from ebpf_egress.audit.report.period import AgentPeriod

    if (args.run is None) == (args.agent is None) or (args.run and args.since):
        raise InvalidInput("write `report RUN`, or `report --agent AGENT [--since TIME]`")
    if args.agent:
        logs = log_sources.open_logs(args)
        period = AgentPeriod(logs, args.agent, args.since, args.until)
        text = (
            agent_page.render_agent(period) if args.format == "html" else markdown.agent_as_markdown(period)
        )
    else:
        [log] = logs = [log_sources.log_with_run(args, args.run)]
        history = RunHistory()
        result = reconcile_from(log, args.run, args.until, history.watch)
        successor = _successor(log, args.run, args.until)
        facts = RunFacts(history, result, log.chain())
        text = page.render(facts, successor) if args.format == "html" else markdown.run_as_markdown(facts)
    write_output(args.output, text.encode())
    for log in logs:
        if log.fault:  # The report itself says what was checked.
            log_sources.say_chain(log)
    return 0


def _successor(log: LogCopy, run: str, until: str | None) -> Reauthorized | None:
    # Other runs' records are only looked at as stored, so that one which cannot be read is no obstacle.
    stored = log.read({"event": "reauthorized", "until": until}, lambda line, _: records.parse(line))
    new_run = next((record["run_id"] for record in stored if record.get("parent") == run), None)
    followed = log.events(run=new_run, event="reauthorized") if new_run else ()
    return next((event for event in followed if isinstance(event, Reauthorized)), None)


def write_output(path: str | None, data: bytes) -> None:
    if path is None or path == "-":
        sys.stdout.buffer.write(data)
        return
    try:
        with open(path, "wb") as file:
            file.write(data)
    except OSError as error:
        raise EgressError(f"{path}: {error.strerror}") from error


def configure_propose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--agent", required=True)
    parser.add_argument(
        "--since", metavar="TIME", help="only runs started since an age such as 7d, or a time"
    )
    parser.add_argument("--run", metavar="RUN", help="only this run")
    add_source_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the contract as JSON")


def propose_command(args: argparse.Namespace) -> int:
    from ebpf_egress.audit.analysis.propose import propose

    logs = log_sources.open_logs(args)
    events = (log.events(agent=args.agent, run=args.run, since=args.since, until=args.until) for log in logs)
    proposal = propose(args.agent, chain.from_iterable(events))
    for log in logs:
        log_sources.say_chain(log)
    sys.stdout.write(proposal.as_json() if args.json else proposal.as_yaml())
    return 0
