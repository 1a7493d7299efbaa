"""The `attach` command enforces on a sandbox that something else started. `open` starts a run with none."""

import argparse
import json
import sys
from typing import Any, cast

from ebpf_egress import client
from ebpf_egress.cli.policy_flags import add_policy_flags, policy_flags
from ebpf_egress.client import calls
from ebpf_egress.text import printable


def configure_attach(parser: argparse.ArgumentParser) -> None:
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument("--cgroup", metavar="PATH", help="a cgroup2 folder")
    place.add_argument("--interface", metavar="NAME", help="the node's side of a veth or tap")
    place.add_argument("--container", metavar="ID", help="a running Docker, Podman or containerd container")
    place.add_argument("--unit", metavar="NAME", help="a systemd unit that is starting or running")
    parser.add_argument("--json", action="store_true", help="print the run's status instead of its id")
    add_policy_flags(parser)


def attach_command(args: argparse.Namespace) -> int:
    if args.unit is not None:
        from ebpf_egress.integrations import systemd

        status = systemd.attach(args.unit, policy_flags(args))
    else:
        flags: dict[str, Any] = {**policy_flags(args)}
        status = client.attach(
            cgroup=args.cgroup, interface=args.interface, container=args.container, **flags
        )
    for warning in cast("list[str]", status.get("warnings", [])):
        print(f"ebpf-egress: warning: {printable(warning)}", file=sys.stderr)
    print(json.dumps(status) if args.json else status["id"])
    return 0


def configure_open(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Prints the run's id. Start commands with `run --within ID`, and end it with `finish ID`."
    parser.add_argument("--json", action="store_true", help="print the run's status instead of its id")
    add_policy_flags(parser)


def open_command(args: argparse.Namespace) -> int:
    status = calls.open_run(policy_flags(args))
    print(json.dumps(status) if args.json else status["id"])
    return 0
