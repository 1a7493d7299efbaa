"""The `doctor` command checks a node, and `uninstall` clears it."""

import argparse
import json
import textwrap

from ebpf_egress.cli import checks
from ebpf_egress.client import uninstall
from ebpf_egress.text import printable


def configure_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")


def doctor_command(args: argparse.Namespace) -> int:
    findings = dict(checks.examine())
    healthy = all(finding.level != "fail" for finding in findings.values())
    if args.json:
        rows = [{"name": name, **finding._asdict()} for name, finding in findings.items()]
        print(json.dumps({"ok": healthy, "checks": rows}))
    else:
        for name, (level, detail, remedy) in findings.items():
            first, *more = map(printable, [*detail.split("\n"), *([f"remedy: {remedy}"] if remedy else [])])
            print(
                f"{level:<5} {name:<13} {first}",
                *(textwrap.indent(line, " " * 20) for line in more),
                sep="\n",
            )
    return 0 if healthy else 1


def configure_uninstall(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="revoke active runs, and open their sandboxes")
    parser.add_argument("--json", action="store_true", help="print the runs that were ended, as JSON")


def uninstall_command(args: argparse.Namespace) -> int:
    done = uninstall.uninstall(args.force)
    if args.json:
        print(json.dumps(done))
        return 0
    for run in done["detached"]:
        print(f"{printable(run)}: {'revoked and detached' if run in done['revoked'] else 'detached'}")
    print("Nothing of this node's is in the kernel. The audit log, the CA and the settings were kept.")
    return 0
