"""Starts the `ebpf-egress` command.

Only the module of the command that was asked for is imported: `run` and `status` are started so often
that their start-up time matters. A module gives `configure_NAME(parser)` and `NAME_command(args)`.
"""

import argparse
import importlib
import io
import os
import signal
import sys

from ebpf_egress import __version__
from ebpf_egress.errors import EgressError
from ebpf_egress.text import printable

COMMANDS = {
    "run": ("run", "run a command under a contract and budget"),
    "wait": ("run", "wait for a run's end, and exit as `run` would"),
    "attach": ("attach", "enforce on an existing cgroup, interface or container"),
    "open": ("attach", "open a run with no command, for others to run within"),
    "finish": ("operate", "end a run as completed"),
    "revoke": ("operate", "end a run as revoked"),
    "detach": ("operate", "stop enforcing on the sandbox of an ended run"),
    "narrow": ("operate", "drop part of a run's reach, for good"),
    "widen": ("operate", "give a run audited extra reach"),
    "pending": ("approvals", "list the denials that wait for a decision"),
    "approve": ("approvals", "allow a denial by the narrowest rule"),
    "reject": ("approvals", "refuse a held denial now"),
    "reauthorize": ("operate", "open a new, linked run after a terminal one"),
    "status": ("status", "show node health, runs and budgets"),
    "log": ("log", "show or verify audit events"),
    "reach": ("reach", "say which runs could have reached a destination, and which did"),
    "bundle": ("signing", "write a run's evidence as one signed file, or verify one"),
    "key": ("signing", "print or rotate the node's public signing key"),
    "reconcile": ("review", "compare what a run did with what it declared"),
    "report": ("review", "write a report on a run, or on an agent over a period"),
    "propose": ("review", "print a contract from an agent's past runs"),
    "init": ("presets", "print a first contract for a project"),
    "presets": ("presets", "list the ready-made rules, or show one"),
    "validate": ("contracts", "check contracts and run specs"),
    "explain": ("contracts", "give the verdict on one request, offline"),
    "diff": ("contracts", "show what a change widens and narrows"),
    "import": ("contracts", "turn another tool's allowlist into a contract"),
    "daemon": ("daemon", "run the node agent in the foreground"),
    "credential": ("credential", "store a secret for the broker to present"),
    "ca": ("ca", "print the node's CA certificate"),
    "doctor": ("install", "check that this node can enforce"),
    "uninstall": ("install", "remove everything that we put in the kernel"),
    "oci": ("oci", "the hook and runtime that container engines call"),
    "kubernetes": ("kubernetes", "run the node agent, patch manifests, or collect a cluster's logs"),
    "demo": ("demo", "watch an agent be enforced in a closed lab"),
}


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A contract may hold any character.
    if not words or words[0] not in COMMANDS:
        _overview().parse_args(words)
    name = words[0]
    group, summary = COMMANDS[name]
    module = importlib.import_module(f"ebpf_egress.cli.{group}")
    parser = argparse.ArgumentParser(
        prog=f"ebpf-egress {name}",
        description=summary,
        allow_abbrev=False,
        # Without a width, argparse imports shutil, which takes 2 ms.
        formatter_class=lambda prog: argparse.HelpFormatter(prog, width=100),
    )
    getattr(module, f"configure_{name}")(parser)
    try:
        args = parser.parse_args(words[1:])
        if _uses_state_directly(name, args):
            from ebpf_egress.client.inside import refuse_inside_sandbox

            refuse_inside_sandbox()
        status: int = getattr(module, f"{name}_command")(args)
        sys.stdout.flush()
    except EgressError as error:
        for line in str(error).split("\n"):
            print(printable(line), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def _uses_state_directly(name: str, args: argparse.Namespace) -> bool:
    """Say whether a command uses the node other than through the client, which has its own check."""
    if name in ("log", "reach", "report", "propose"):
        return args.dir is None
    if name == "bundle":
        return args.file is None
    if name == "explain":
        return args.run is not None and args.dir is None
    return name in ("key", "daemon", "ca", "doctor", "demo")


def _overview() -> argparse.ArgumentParser:
    """Build the parser for all that is not a command. It prints help, the version or an error, and exits."""
    parser = argparse.ArgumentParser(
        prog="ebpf-egress", description="Limit where an agent's sandbox reaches, and how much it sends."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
