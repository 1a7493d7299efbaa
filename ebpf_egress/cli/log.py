"""The command `log` shows, verifies and reindexes the audit log. None of it needs the daemon."""

import argparse
import heapq
import json
import sys
from collections import deque
from collections.abc import Iterable

from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.describe.status import place
from ebpf_egress.audit.log import index, keys, query, records
from ebpf_egress.audit.log.copies import LogCopy, signatures
from ebpf_egress.audit.log.hosts import WantedDestination
from ebpf_egress.audit.log.verify import Verification, parse_head, verify
from ebpf_egress.cli import log_sources
from ebpf_egress.cli.log_flags import add_source_flags
from ebpf_egress.config.sources import suggestion
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.events import EVENT_TYPES, DecisionEvent, TotalsEvent
from ebpf_egress.model.reasons import Reason
from ebpf_egress.text import printable, size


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
    parser.add_argument("--host", help="a host, wildcard, host:port or URL")
    parser.add_argument("--class", dest="class_", type=str.lower, metavar="CLASS")
    parser.add_argument("--rule", help="the rule that allowed it, or came nearest to")
    parser.add_argument("--reason", type=str.lower, help="such as host-not-allowed")
    parser.add_argument("--after-seq", type=count, metavar="N", help="only records after this one")
    parser.add_argument("--last", type=count, metavar="N", help="only the newest N that match")
    parser.add_argument("--follow", action="store_true", help="keep printing events as they come")
    parser.add_argument("--head", metavar="SEQ:HASH", help="for verify: a head that was exported earlier")
    add_source_flags(parser, since=True)
    parser.add_argument("--json", action="store_true", help="print JSON, one event a line")


def count(text: str) -> int:
    if not 0 <= int(text) < 1 << 63:
        raise ValueError(text)
    return int(text)


def log_command(args: argparse.Namespace) -> int:
    wanted = query.LogQuery(
        run=args.run,
        agent=args.agent,
        decision=args.decision,
        event=args.event,
        since=args.since,
        until=args.until,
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
        return _verify(args)
    if args.action == "reindex":
        for folder in log_sources.folders(args, may_be_empty=True):
            index.rebuild(folder)
        return 0
    logs = log_sources.open_logs(args, may_be_empty=True)
    if args.follow and (len(logs) > 1 or args.until):
        raise InvalidInput("--follow reads one log with no end, so it takes one --dir and no --until")
    wanted["totals"] = not args.json
    shown = _show(logs, wanted, args.json)
    for log in logs:
        log_sources.say_chain(log)
    if not shown:
        _explain_silence(args)
    return int(any(log.skipped for log in logs))


def _show(logs: list[LogCopy], wanted: query.LogQuery, as_json: bool) -> int:
    """Print the records that match, and give their number. Those of several logs are merged by time."""
    host = None if wanted.get("host") is None else query.wanted_host(wanted.get("host") or "")
    follow, broken = wanted.get("follow", False), False

    def described(line: bytes, header: records.RecordHeader) -> tuple[str, str]:
        return header.ts, _as_json(line) if as_json else _as_text(line, header, host, len(logs) > 1)

    found: Iterable[tuple[str, str]] = heapq.merge(
        *(log.read(wanted, described) for log in logs), key=lambda pair: pair[0]
    )
    if len(logs) > 1 and wanted.get("last") is not None:
        found = deque(found, wanted.get("last"))
    shown = 0
    for _, line in found:
        print(line, flush=follow)
        shown += 1
        if follow and logs[0].fault and not broken:
            broken = True
            log_sources.say_chain(logs[0])
    return shown


def _as_json(line: bytes) -> str:
    return records.encode(records.parse(line)).decode()


def _as_text(
    line: bytes, header: records.RecordHeader, host: WantedDestination | None, with_node: bool
) -> str:
    """A record that this release has no wording for, or cannot read as an event, has its fields listed."""
    try:
        event = records.parse_event(line, header)
    except records.UnreadableRecord:
        event = None
    name = describe.verdict(event) if isinstance(event, DecisionEvent) else header.name
    details = (event and describe.summary(event)) or describe.listed_fields(records.parse(line))
    if host and isinstance(event, TotalsEvent):
        details = _totals_for(host, event)
    node = f"{header.node}  " if with_node else ""
    return printable(f"{header.ts}  {node}{header.run_id or '-'}  {name:<12}  {details}")


def _totals_for(host: WantedDestination, event: TotalsEvent) -> str:
    """Repeats and later bytes have no decision of their own, so only the totals give the true figures."""
    sent = (
        row for row in event.destinations if row["port"] and host.matches(row["host"], row["ip"], row["port"])
    )
    denied = (row for row in event.denied if host.matches(row["host"], row["ip"], row["port"]))
    figures = [f"sent {size(row['bytes_out'])} to {place(row)}" for row in sent]
    figures += [f"denied {place(row)} {row['count']} times ({row['reason']})" for row in denied]
    return f"in all, {'; '.join(figures) or 'only looked it up'}"


def _explain_silence(args: argparse.Namespace) -> None:
    """A mistyped filter must not read as "nothing was denied"."""
    reasons = [reason.slug for reason in Reason]
    for flag, value, known in (("event", args.event, list(EVENT_TYPES)), ("reason", args.reason, reasons)):
        if value is not None and value not in known:
            print(printable(f'no event has the {flag} "{value}"{suggestion(value, known)}'), file=sys.stderr)


def _verify(args: argparse.Namespace) -> int:
    folders, trusted = log_sources.folders(args), keys.read_public(args.key)
    exported = None if args.head is None else parse_head(args.head)
    if exported and len(folders) > 1:
        raise InvalidInput("--head is one node's, so it takes one --dir")
    failed = False
    for folder in folders:
        found = verify(folder, exported, trusted)
        failed |= found.fault is not None
        if args.json:
            print(json.dumps(_verification_as_json(folder, found)))
        else:
            named = len(folders) > 1 and not (found.fault and found.fault.file)
            print(printable(f"{folder}: " * named + _verification_as_text(found)))
    return int(failed)


def _verification_as_json(folder: str, found: Verification) -> dict[str, object]:
    checked = "verified" if found.signed_through and not found.fault else "unchecked"
    return {
        "ok": not found.fault,
        "records": found.records,
        "head": found.head._asdict(),
        "fault": found.fault and found.fault._asdict(),
        "folder": folder,
        "signatures": checked if found.checkpoints else "unsigned",
        "signed_through": found.signed_through,
        "removed_for_size": found.removed_for_size,
    }


def _verification_as_text(found: Verification) -> str:
    if fault := found.fault:
        return f"{fault.file}:{fault.line}: {fault.message}" if fault.file else fault.message
    capped = f"; log_max_size removed the records up to {found.removed_for_size}" * bool(
        found.removed_for_size
    )
    return f"{found.records} records verified; {signatures(found)}{capped}; the head is {found.head}"
