"""`reconcile`, `report` and `propose`: what runs did, against what they declared."""

import argparse
import json
import sys

from ebpf_egress.audit.log import query
from ebpf_egress.audit.log.records import Event
from ebpf_egress.cli import tables
from ebpf_egress.cli.tables import Cell, Table
from ebpf_egress.client import transport
from ebpf_egress.config import settings
from ebpf_egress.errors import EgressError
from ebpf_egress.text import size


def configure_reconcile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--json", action="store_true")


def reconcile_command(args: argparse.Namespace) -> int:
    result = transport.call("reconcile", start=True, run=args.run)
    if args.json:
        print(json.dumps(result))
    else:
        tables.show(_reconciliation(result))
    return 0 if result["ok"] else 1


def _reconciliation(result: Event) -> list[Cell | Table]:
    outcome = "reconciles" if result["ok"] else "DOES NOT RECONCILE"
    parts: list[Cell | Table] = [Cell(f"run {result['run_id']} ({result['state']}) {outcome}", "bold")]
    parts += [Cell(f"{finding['kind']}: {finding['message']}", "red") for finding in result["findings"]]
    if result["state"] == "active":
        parts.append(Cell("the kernel's totals are checked when the run ends"))
    else:
        sent = result["totals"]["bytes_out"]
        parts.append(Cell(f"bytes out: {sent['ledger']} in the kernel's ledger, {sent['log']} in the log"))
    if result["events_lost"]:
        parts.append(Cell(f"{result['events_lost']} of its decisions were counted but not logged", "yellow"))
    reached = [
        [
            row["destination"],
            row["class"],
            ", ".join(row["rules"]) if row["declared"] else Cell("UNDECLARED", "red"),
            "" if row["bytes_out"] is None else size(row["bytes_out"]),
        ]
        for row in result["destinations"]
    ]
    rules = [[r["id"], ", ".join(r["declared"]), ", ".join(r["observed"])] for r in result["rules"]]
    attempts = [[row["destination"], row["reason"]] for row in result["attempts"]]
    return [
        *parts,
        Table(["DESTINATION", "CLASS", "RULE", "SENT"], reached),
        Table(["RULE", "DECLARED", "OBSERVED"], rules),
        Table(["UNUSED RULE"], [[name] for name in result["unused_rules"]]),
        Table(["DENIED ATTEMPT", "REASON"], attempts),
        *(Cell(f"and {count} more {name.replace('_', ' ')}") for name, count in result["left_out"].items()),
    ]


def configure_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("-o", "--output", metavar="FILE.html", help="default: standard output")


def report_command(args: argparse.Namespace) -> int:
    from ebpf_egress.audit.report.page import render

    folder = settings.load().audit_dir
    if not any(query.events(folder, run=args.run, last=1)):
        raise EgressError(f'the audit log has no run "{args.run}"; see `ebpf-egress status --all`')
    successors = (
        event for event in query.events(folder, event="reauthorized") if event["parent"] == args.run
    )
    page = render(query.events(folder, run=args.run), next(successors, None)).encode()
    if args.output in (None, "-"):
        sys.stdout.buffer.write(page)
        return 0
    try:
        with open(args.output, "wb") as file:
            file.write(page)
    except OSError as error:
        raise EgressError(f"{args.output}: {error.strerror}") from error
    return 0


def configure_propose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--agent", required=True)
    parser.add_argument(
        "--since", metavar="TIME", help="only runs started since an age such as 7d, or a time"
    )
    parser.add_argument("--run", metavar="RUN", help="only this run")
    parser.add_argument("--json", action="store_true", help="print the contract as JSON")


def propose_command(args: argparse.Namespace) -> int:
    from ebpf_egress.audit.analysis.propose import propose

    events = query.events(settings.load().audit_dir, agent=args.agent, run=args.run, since=args.since)
    proposal = propose(args.agent, events)
    sys.stdout.write(json.dumps(proposal.contract) + "\n" if args.json else proposal.as_yaml())
    return 0
