"""`log`: show, verify and reindex the audit log. None of it needs the daemon."""

import argparse
import json
import os
import sys

from ebpf_egress.audit import describe
from ebpf_egress.audit.log import index, query, records
from ebpf_egress.audit.log.verify import parse_head, verify
from ebpf_egress.config import settings
from ebpf_egress.config.sources import suggestion
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.model.reasons import Reason
from ebpf_egress.text import printable

_FILTERS = (
    "run",
    "agent",
    "decision",
    "event",
    "since",
    "after_seq",
    "host",
    "class_",
    "rule",
    "reason",
    "last",
)
_EVENTS = (
    *("decision", "run_started", "run_ended", "narrowed", "widened", "reauthorized", "reconciled", "summary"),
    *("alert", "detached", "events_lost", "log_repaired", "log_resumed", "log_pruned"),
)


def configure_log(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("verify", "reindex"),
        help="check the hash chain, or build the index again, instead of showing events",
    )
    parser.add_argument("--run", metavar="RUN")
    parser.add_argument("--agent")
    parser.add_argument("--decision", type=str.lower, choices=("allow", "deny"))
    parser.add_argument("--event", type=str.lower, help=", ".join(_EVENTS))
    parser.add_argument("--host", help="a decision's host name or address")
    parser.add_argument("--class", dest="class_", type=str.lower, metavar="CLASS")
    parser.add_argument("--rule", help="the rule that allowed it, or came nearest to")
    parser.add_argument("--reason", type=str.lower, help="such as host-not-allowed")
    parser.add_argument("--since", metavar="TIME", help="an age such as 90m, or an ISO time (UTC by default)")
    parser.add_argument("--after-seq", type=count, metavar="N", help="only records after this one")
    parser.add_argument("--last", type=count, metavar="N", help="only the newest N that match")
    parser.add_argument("--follow", action="store_true", help="keep printing events as they come")
    parser.add_argument("--head", metavar="SEQ:HASH", help="for verify: a head that was exported earlier")
    parser.add_argument("--dir", metavar="FOLDER", help="read a copy of a log, not this node's")
    parser.add_argument("--json", action="store_true", help="print JSON, one event a line")


def count(text: str) -> int:
    if not 0 <= int(text) < 1 << 63:
        raise ValueError(text)
    return int(text)


def log_command(args: argparse.Namespace) -> int:
    if args.dir is not None and not os.path.isdir(args.dir):
        raise InvalidInput(f"{args.dir}: no such folder")
    folder = args.dir or settings.load().audit_dir
    filters = {name: getattr(args, name) for name in _FILTERS if getattr(args, name) is not None}
    if args.action and (filters or args.follow):
        raise InvalidInput(f"log {args.action} works on the whole log, so it takes no filter")
    if args.head is not None and args.action != "verify":
        raise InvalidInput("--head is for `log verify`")
    if args.action == "verify":
        return _verify(folder, args)
    if args.action == "reindex":
        index.rebuild(folder)
        return 0
    shown = 0
    for event in query.events(folder, **filters, follow=args.follow):
        line = records.encode(event).decode() if args.json else _line(event)
        print(line, flush=args.follow)
        shown += 1
    if not shown:
        _explain_silence(args)
    return 0


def _line(event: records.Event) -> str:
    columns = (
        event["ts"],
        event.get("run_id") or "-",
        f"{describe.verdict(event):<12}",
        describe.details(event),
    )
    return printable("  ".join(columns))


def _explain_silence(args: argparse.Namespace) -> None:
    """A mistyped filter must not read as "nothing was denied"."""
    reasons = [reason.slug for reason in Reason]
    for flag, value, known in (("event", args.event, _EVENTS), ("reason", args.reason, reasons)):
        if value is not None and value not in known:
            print(printable(f'no event has the {flag} "{value}"{suggestion(value, known)}'), file=sys.stderr)


def _verify(folder: str, args: argparse.Namespace) -> int:
    checked, head, fault = verify(folder, None if args.head is None else parse_head(args.head))
    if args.dir and not checked and not fault:
        raise EgressError(f"{folder} holds no audit log")
    if args.json:
        result = {
            "ok": not fault,
            "records": checked,
            "head": head._asdict(),
            "fault": fault and fault._asdict(),
        }
        print(json.dumps(result))
    elif fault:
        print(printable(f"{fault.file}:{fault.line}: {fault.message}" if fault.file else fault.message))
    else:
        print(f"{checked} records verified; the head is {head}")
    return 1 if fault else 0
