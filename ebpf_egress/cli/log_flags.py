"""Gives each command that reads the audit log the same flags. It imports nothing that reads one."""

import argparse


def add_source_flags(parser: argparse.ArgumentParser, since: bool = False) -> None:
    if since:
        parser.add_argument(
            "--since", metavar="TIME", help="an age such as 90m, or an ISO time (UTC by default)"
        )
    parser.add_argument("--until", metavar="TIME", help="read only what came before this age or time")
    parser.add_argument(
        "--dir", action="append", metavar="FOLDER", help="read a copy of a log, not this node's (repeatable)"
    )
    parser.add_argument(
        "--key",
        action="append",
        default=[],
        metavar="PEM",
        help="check signatures with this key (repeatable)",
    )
