"""The `daemon` command runs the node's daemon in the foreground."""

import argparse

from ebpf_egress.config import settings
from ebpf_egress.node import startup


def configure_daemon(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--on-demand", action="store_true", help="exit when there is nothing left to do")
    parser.add_argument(
        "--kubernetes",
        action="store_true",
        help="be healthy only while a Kubernetes agent can start pods' runs",
    )


def daemon_command(args: argparse.Namespace) -> int:
    startup.serve(settings.load(), args.on_demand, args.kubernetes)
    return 0
