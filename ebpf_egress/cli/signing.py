"""The commands `key` and `bundle` give the node's public key, and evidence that is signed with it."""

import argparse
import json
import sys
import time

from ebpf_egress.audit import bundle
from ebpf_egress.audit.log import keys, query, records
from ebpf_egress.cli import log_sources
from ebpf_egress.cli.log_flags import add_source_flags
from ebpf_egress.cli.review import reconcile_from, write_output
from ebpf_egress.config import settings
from ebpf_egress.config.state_dir import prepare_state_dir
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.text import printable, size


def configure_key(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rotate", action="store_true", help="replace the key; the old one signs the new")
    parser.add_argument("--all", action="store_true", help="also print the node's earlier keys")
    parser.add_argument("--json", action="store_true", help="print JSON")


def key_command(args: argparse.Namespace) -> int:
    node = settings.load()
    prepare_state_dir(node)
    node_key = keys.NodeKey(node.state_dir)
    key = node_key.rotate() if args.rotate else node_key.current()
    earlier = [keys.as_pem(endorsement.by) for endorsement in reversed(key.endorsements)]
    if args.json:
        print(json.dumps({"key": keys.as_pem(key.public), "public": key.public, "earlier": earlier}))
    else:
        print(keys.as_pem(key.public), *(earlier if args.all else ()), sep="", end="")
    return 0


def configure_bundle(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN -o FILE\n       %(prog)s verify FILE --key PEM"
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("file", nargs="?", metavar="FILE", help="the bundle to verify")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    add_source_flags(parser)
    parser.add_argument("--json", action="store_true", help="for verify: print JSON")
    # Otherwise argparse refuses a flag between two positionals, as in `verify --key PEM FILE`.
    parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]


def bundle_command(args: argparse.Namespace) -> int:
    if args.file is None and (args.run != "verify" or args.output):
        return _make(args)
    if args.run != "verify":
        raise InvalidInput("give the bundle's file as -o FILE")
    if args.file is None or not args.key or args.output or args.dir or args.until:
        raise InvalidInput(
            "write `bundle verify FILE --key PEM`; `ebpf-egress key` on the node prints the key"
        )
    return _verify(args)


def _make(args: argparse.Namespace) -> int:
    log = log_sources.log_with_run(args, args.run, whole=True)
    key = keys.NodeKey(settings.load().state_dir).current()
    lines, total = [], 0
    for line in log.read({"run": args.run, "until": args.until}, lambda line, _: line):
        lines.append(line)
        if (total := total + len(line)) > bundle.MAX_RECORD_BYTES:
            raise EgressError(
                f"run {args.run} has over {size(bundle.MAX_RECORD_BYTES)} of records; give --until, "
                "or copy the log and check it with `log verify --key`"
            )
    result, chain = reconcile_from(log, args.run, args.until), log.chain()
    head = f"{log.last.seq}:{log.last.hash}" if log.last else ""
    until = args.until and query.period(None, args.until)[1]
    evidence = bundle.gather(lines, result, chain, head, records.timestamp(time.time()), until)
    write_output(args.output, bundle.signed(evidence, key))
    log_sources.say_chain(log)
    return 0 if chain["ok"] else 1


def _verify(args: argparse.Namespace) -> int:
    trusted = keys.read_public(args.key)
    try:
        with open(args.file, "rb") as file:
            data = file.read(bundle.MAX_FILE_BYTES)
    except OSError as error:
        raise InvalidInput(f"{args.file}: {error.strerror}") from None
    try:
        evidence = bundle.verified(data, trusted)
    except bundle.BundleRefused as refusal:
        if args.json:
            print(json.dumps({"ok": False, "fault": str(refusal)}))
        print(printable(f"{args.file} DOES NOT VERIFY: {refusal}"), file=sys.stderr)
        return 1
    result = evidence.reconciliation
    if args.json:
        facts = {
            name: getattr(evidence, name) for name in ("run_id", "agent", "node", "made_at", "until", "chain")
        }
        print(
            json.dumps(
                {
                    "ok": True,
                    "fault": None,
                    **facts,
                    "records": len(evidence.records),
                    "reconciliation": result,
                }
            )
        )
    else:
        outcome = "reconciles" if result.get("ok") else "DOES NOT RECONCILE"
        run = f"run {evidence.run_id} of {evidence.agent} on {evidence.node}"
        held = f"{len(evidence.records)} records of {run}, up to {evidence.until or evidence.made_at}"
        print(printable(f"{args.file} verifies: {held}; the run is {result.get('state')} and {outcome}"))
    return 0
