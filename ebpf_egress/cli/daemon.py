"""The `daemon` command runs the node's daemon in the foreground."""

import argparse

from ebpf_egress.config import settings
from ebpf_egress.node import startup


def configure_daemon(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--on-demand", action="store_true", help="exit when there is nothing left to do")


def daemon_command(args: argparse.Namespace) -> int:
    startup.serve(settings.load(), args.on_demand)
    return 0
