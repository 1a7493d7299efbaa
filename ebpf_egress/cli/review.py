"""The commands `reconcile`, `report` and `propose` compare what runs did with what they declared."""

import argparse
import json
import sys

from ebpf_egress.cli import tables
from ebpf_egress.cli.tables import Cell, Table
from ebpf_egress.client import calls
from ebpf_egress.config import settings
from ebpf_egress.errors import EgressError
from ebpf_egress.model.dimensions import BYTES_OUT
from ebpf_egress.model.reconciliation import Reconciliation
from ebpf_egress.text import size


def configure_reconcile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--json", action="store_true")


def reconcile_command(args: argparse.Namespace) -> int:
    result = calls.reconcile(args.run, start=True)
    if args.json:
        print(json.dumps(result))
    else:
        tables.show(_reconciliation(result))
    return 0 if result["ok"] else 1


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
    attempts: list[list[object]] = [[row["destination"], row["reason"]] for row in result["attempts"]]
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
    from ebpf_egress.audit.log import query
    from ebpf_egress.audit.report.page import render
    from ebpf_egress.model.events import Reauthorized

    folder = settings.load().audit_dir
    if not any(query.events(folder, run=args.run, last=1)):
        raise EgressError(f'the audit log has no run "{args.run}"; see `ebpf-egress status --all`')
    # Other runs' records are only looked at as stored, so that one which cannot be read is no obstacle.
    records = query.records(folder, event="reauthorized")
    new_run = next((record["run_id"] for record in records if record.get("parent") == args.run), None)
    followed = query.events(folder, run=new_run, event="reauthorized") if new_run else ()
    successor = next((event for event in followed if isinstance(event, Reauthorized)), None)
    page = render(query.events(folder, run=args.run), successor).encode()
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
    from ebpf_egress.audit.log import query

    events = query.events(settings.load().audit_dir, agent=args.agent, run=args.run, since=args.since)
    proposal = propose(args.agent, events)
    sys.stdout.write(proposal.as_json() if args.json else proposal.as_yaml())
    return 0
