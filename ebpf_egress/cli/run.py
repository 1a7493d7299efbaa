"""The `run` command starts a command under a contract, and `wait` waits for a run's end."""

from __future__ import annotations

import argparse
import json
import os
import sys

from ebpf_egress.cli.policy_flags import add_policy_flags, policy_flags
from ebpf_egress.client import calls
from ebpf_egress.client.inside import refuse_inside_sandbox
from ebpf_egress.client.watcher import DaemonWatcher
from ebpf_egress.errors import CannotEnforce, EgressError, InvalidInput
from ebpf_egress.launcher.inheritance import check_streams, proxy_variable
from ebpf_egress.launcher.init import Launch
from ebpf_egress.launcher.result import ResultFile
from ebpf_egress.launcher.supervisor import Supervisor
from ebpf_egress.launcher.user import User
from ebpf_egress.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import NoReturn

    from ebpf_egress.model.status import RunStatus

DENIED = 121
NEVER_STARTED = 125
EXIT_CODES = {"revoked": 122, "budget_exhausted": 123, "expired": 124}


def configure_run(parser: argparse.ArgumentParser) -> None:
    def refuse(message: str) -> NoReturn:
        # The usual 2 would pass for the command's own status.
        parser.exit(NEVER_STARTED, f"{parser.format_usage()}{parser.prog}: error: {printable(message)}\n")

    parser.error = refuse  # type: ignore[method-assign]
    parser.usage = "%(prog)s POLICY [--user USER] [--result-file FILE] -- COMMAND..."
    parser.epilog = (
        "Exits with the command's status, or 121 denied (--fail-on-deny), 122 revoked, 123 budget exhausted, "
        "124 window over, 125 never started, 126 not executable, 127 not found."
    )
    add_policy_flags(parser)
    parser.add_argument("--user", metavar="USER[:GROUP]", help="run as this user (default: who called sudo)")
    parser.add_argument("--result-file", metavar="FILE", help="write the run's final status here, as JSON")
    parser.add_argument("--refusal-file", help=argparse.SUPPRESS)  # `client.run` raises what it finds here.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments")


def run_command(args: argparse.Namespace) -> NoReturn:
    os._exit(_run(args))  # Nothing is buffered, and taking the interpreter apart costs milliseconds.


def _run(args: argparse.Namespace) -> int:
    try:
        command = args.command[1:] if args.command[:1] == ["--"] else args.command
        if not command:
            raise InvalidInput("there is no command to run; put it last, after --")
        refuse_inside_sandbox()
        if os.geteuid() != 0:
            raise CannotEnforce(
                "enforcing needs root; call this with sudo, and the command still runs as you"
            )
        check_streams()
        summarise = _summariser()
        user = User(args.user)
        result_file = None if args.result_file is None else ResultFile(args.result_file)
        watcher = DaemonWatcher(_say)
        run = calls.launch(policy_flags(args))
    except (EgressError, OSError) as error:
        _refuse(error, args.refusal_file)
        return NEVER_STARTED

    for warning in run.get("warnings", ()):
        _say(f"warning: {warning}")
    if user.uid == 0:
        _say("warning: the command keeps uid 0, so this is no boundary; use sudo from an account, or --user")
    if not run.get("behind_proxy") and (variable := proxy_variable()):
        _say(f"{variable} is not used or passed on; if it is the way out, set upstream_proxy in node.yaml")
    supervisor = Supervisor(Launch(command, user, run), _say)
    started = True
    try:
        own_status = supervisor.run(on_started=watcher.start)
    except CannotEnforce as error:
        _refuse(error, args.refusal_file)
        started, own_status = False, NEVER_STARTED

    code = own_status
    supervisor.on_late_stop(lambda: calls.hurry(run["id"]))
    try:
        status = calls.finish(run["id"], exit_status=own_status, follow=True, start=True)
        if started:
            code = _exit_code(status, own_status)
            _write(*summarise(status))
            if not os.isatty(2) and any(
                row["reason"] == "send-cut-short" for row in status.get("failed", [])
            ):
                _say("warning: the run ended before all that the command wrote had been delivered")
        if result_file:
            result_file.write(json.dumps(status).encode() + b"\n")
    except EgressError as error:
        _explain(error)
        return code or 1
    if code == own_status:
        supervisor.pass_on_interrupt()
    return code


def configure_wait(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--json", action="store_true", help="print the run's final status")


def wait_command(args: argparse.Namespace) -> int:
    summarise = _summariser()
    status = calls.wait(args.run, follow=True)
    if args.json:
        print(json.dumps(status))
    else:
        _write(*summarise(status))
    return _exit_code(status, status.get("exit_status") or 0)


def _exit_code(status: RunStatus, own_status: int) -> int:
    return EXIT_CODES.get(status["state"], own_status or (DENIED if status.get("failed_on_deny") else 0))


def _summariser() -> Callable[[RunStatus], Iterable[str]]:
    """Choose how to word a run's end. Harnesses feed stderr to the model, so only a terminal gets figures.

    Call this before waiting: by the run's end, an upgrade may have replaced the module that it imports.
    """
    if not os.isatty(2):
        return lambda status: [f"ebpf-egress: run {status['id']} {status['state']}"]
    from ebpf_egress.cli import summary

    return summary.lines


def _refuse(error: Exception, path: str | None) -> None:
    if path is None:
        _explain(error)
    else:
        ResultFile(path).write(json.dumps([type(error).__name__, str(error)]).encode())


def _explain(error: Exception) -> None:
    _write(*str(error).split("\n"))


def _say(message: str) -> None:
    _write(f"ebpf-egress: {message}")


def _write(*lines: str) -> None:
    """A reader of stderr that has gone must not change the exit status, or keep the run from closing."""
    try:
        for line in lines:
            os.write(2, f"{printable(line)}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))
    except OSError:
        return
