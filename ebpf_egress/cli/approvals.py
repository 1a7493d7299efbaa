"""These commands decide on denials: `pending`, `approve` and `reject`."""

from __future__ import annotations

import argparse
import json
import sys

from ebpf_egress import client
from ebpf_egress.audit.describe.status import place
from ebpf_egress.cli import tables
from ebpf_egress.cli.tables import Cell, Table
from ebpf_egress.text import printable

TYPE_CHECKING = False  # `status` imports this, and starts too often to import `typing`.
if TYPE_CHECKING:
    from ebpf_egress.model.status import PendingDenial, RunStatus


def configure_pending(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="list only this run's")
    parser.add_argument("--json", action="store_true")


def pending_command(args: argparse.Namespace) -> int:
    held = client.pending(args.run)
    if args.json:
        print(json.dumps({"pending": held}))
    else:
        tables.show([pending_table(held) if held else Cell("nothing is held", "dim")])
    return 0


def pending_table(held: list[PendingDenial]) -> Table:
    rows: list[list[object]] = [
        [
            Cell(denial["id"], "yellow"),
            denial["run_id"],
            f"{denial['method'] or denial['scheme']} {place(denial['destination'])}{denial['path'] or ''}",
            f"{denial['expires_at'][11:19]}Z",
            json.dumps(denial["rule"]),
        ]
        for denial in held
    ]
    return Table(["HELD", "RUN", "REQUEST", "UNTIL", "APPROVING ADDS"], rows)


def _configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the denial, from `pending`, `status RUN` or a notification")
    parser.add_argument("--by", metavar="WHO", required=True, help="the person who decides")
    parser.add_argument("--json", action="store_true", help="print the run's status")


def configure_approve(parser: argparse.ArgumentParser) -> None:
    _configure(parser)
    parser.add_argument("--ticket", required=True, help="where the reason is written down")
    lasts = parser.add_mutually_exclusive_group()
    lasts.add_argument("--once", action="store_true", help="let one request through")
    lasts.add_argument("--for", dest="duration", metavar="DURATION", help="default: the rest of the run")


def approve_command(args: argparse.Namespace) -> int:
    status = client.approve(args.id, by=args.by, ticket=args.ticket, once=args.once, duration=args.duration)
    lasts = "one request" if args.once else args.duration or "the rest of the run"
    return _report(args, status, f"run {status['id']} has the rule {status['added'][0]} for {lasts}")


def configure_reject(parser: argparse.ArgumentParser) -> None:
    _configure(parser)
    parser.add_argument("--ticket", help="where the reason is written down")


def reject_command(args: argparse.Namespace) -> int:
    status = client.reject(args.id, by=args.by, ticket=args.ticket)
    return _report(args, status, f"rejected {args.id} of run {status['id']}")


def _report(args: argparse.Namespace, status: RunStatus, message: str) -> int:
    if args.json:
        print(json.dumps(status))
    else:
        print(f"ebpf-egress: {printable(message)}", file=sys.stderr)
    return 0
