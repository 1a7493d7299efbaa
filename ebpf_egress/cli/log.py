"""The command `log` shows, verifies and reindexes the audit log. None of it needs the daemon."""

import argparse
import json
import os
import sys

from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.log import index, query, records
from ebpf_egress.audit.log.verify import parse_head, verify
from ebpf_egress.config import settings
from ebpf_egress.config.sources import suggestion
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.model.events import EVENT_TYPES, DecisionEvent
from ebpf_egress.model.reasons import Reason
from ebpf_egress.text import printable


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
    parser.add_argument("--event", type=str.lower, help=", ".join(EVENT_TYPES))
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
    wanted = query.LogQuery(
        run=args.run,
        agent=args.agent,
        decision=args.decision,
        event=args.event,
        since=args.since,
        after_seq=args.after_seq,
        host=args.host,
        class_=args.class_,
        rule=args.rule,
        reason=args.reason,
        last=args.last,
        follow=args.follow,
    )
    if args.action and any(value is not None and value is not False for value in wanted.values()):
        raise InvalidInput(f"log {args.action} works on the whole log, so it takes no filter")
    if args.head is not None and args.action != "verify":
        raise InvalidInput("--head is for `log verify`")
    if args.action == "verify":
        return _verify(folder, args)
    if args.action == "reindex":
        index.rebuild(folder)
        return 0
    shown = 0
    for line in query.read(folder, wanted, _as_json if args.json else _as_text):
        print(line, flush=args.follow)
        shown += 1
    if not shown:
        _explain_silence(args)
    return 0


def _as_json(line: bytes, header: records.RecordHeader) -> str:
    return records.encode(records.parse(line)).decode()


def _as_text(line: bytes, header: records.RecordHeader) -> str:
    """A record that this release has no wording for, or cannot read as an event, has its fields listed."""
    try:
        event = records.parse_event(line, header)
    except records.UnreadableRecord:
        event = None
    name = describe.verdict(event) if isinstance(event, DecisionEvent) else header.name
    details = (event and describe.summary(event)) or describe.listed_fields(records.parse(line))
    return printable(f"{header.ts}  {header.run_id or '-'}  {name:<12}  {details}")


def _explain_silence(args: argparse.Namespace) -> None:
    """A mistyped filter must not read as "nothing was denied"."""
    reasons = [reason.slug for reason in Reason]
    for flag, value, known in (("event", args.event, list(EVENT_TYPES)), ("reason", args.reason, reasons)):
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
