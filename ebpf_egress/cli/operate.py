"""These commands change a run: `finish`, `revoke`, `detach`, `narrow`, `widen` and `reauthorize`."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Mapping

from ebpf_egress import client
from ebpf_egress.cli.policy_flags import add_budget_flags, policy_flags
from ebpf_egress.client import calls
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.text import printable


def _configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--json", action="store_true", help="print the run's status")


configure_finish = configure_detach = _configure


def _configure_runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?")
    parser.add_argument("--agent", help="in place of RUN: every active run of this agent")
    parser.add_argument("--json", action="store_true", help="print the run's status; with --agent, a list")


def _for_runs(args: argparse.Namespace, act: Callable[[str], tuple[Mapping[str, object], str]]) -> int:
    """Act on the run, or on each of the agent's. One that fails does not keep the rest from their turn."""
    if (args.run is None) == (args.agent is None):
        raise InvalidInput("name one run, or give --agent")
    if args.run is not None:
        return _report(args, *act(args.run))
    runs = [
        run["id"] for run in client.status()["runs"] if (run["agent"], run["state"]) == (args.agent, "active")
    ]
    if not runs:
        raise EgressError(f'the agent "{args.agent}" has no active run on this node')
    done = []
    for run in reversed(runs):  # A child run comes before the parent whose end would end it.
        try:
            status, message = act(run)
            done.append(status)
        except EgressError as error:
            message = f"run {run}: {error}"
        _say(message)
    if args.json:
        print(json.dumps({"runs": done}))
    return int(len(done) < len(runs))


def configure_revoke(parser: argparse.ArgumentParser) -> None:
    _configure_runs(parser)
    parser.add_argument("--by", metavar="WHO", help="the person who decides this")
    parser.add_argument("--ticket", help="where the reason is written down")


def finish_command(args: argparse.Namespace) -> int:
    status = client.finish(args.run)
    return _report(args, status, f"run {status['id']} {status['state']}")


def revoke_command(args: argparse.Namespace) -> int:
    def revoke(run: str) -> tuple[Mapping[str, object], str]:
        status = client.revoke(run, by=args.by, ticket=args.ticket)
        return status, f"run {status['id']} {status['state']}"

    return _for_runs(args, revoke)


def detach_command(args: argparse.Namespace) -> int:
    return _report(args, client.detach(args.run), f"the sandbox of run {args.run} is no longer enforced")


def configure_narrow(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="leave out inside the sandbox")
    parser.add_argument("--drop", metavar="CLASS_OR_RULE[:CAPABILITY]", action="append", required=True)
    parser.add_argument("--json", action="store_true", help="print the run's status")


def narrow_command(args: argparse.Namespace) -> int:
    status: Mapping[str, object]
    if args.run:
        status = client.narrow(args.run, args.drop)
    elif "EBPF_EGRESS_BROKER" in os.environ:
        from ebpf_egress import sandbox

        try:
            sandbox.narrow(*args.drop)
        except sandbox.BrokerError as error:
            raise (InvalidInput if isinstance(error, sandbox.BadCall) else EgressError)(str(error)) from None
        status = {"dropped": args.drop}
    else:
        raise InvalidInput("name the run to narrow; only inside a sandbox can it be left out")
    return _report(args, status, f"dropped {', '.join(args.drop)}")


def _configure_authorization(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by", metavar="WHO", required=True, help="the person who authorises this")
    parser.add_argument("--ticket", required=True, help="where the reason is written down")


def configure_widen(parser: argparse.ArgumentParser) -> None:
    _configure_runs(parser)
    _configure_authorization(parser)
    parser.add_argument("--allow", metavar="DESTINATION", action="append", default=[])
    parser.add_argument("-c", "--contract", dest="contracts", metavar="FILE", action="append", default=[])
    parser.add_argument("--for", dest="duration", metavar="DURATION", help="default: the rest of the run")


def widen_command(args: argparse.Namespace) -> int:
    def widen(run: str) -> tuple[Mapping[str, object], str]:
        status = client.widen(
            run,
            by=args.by,
            ticket=args.ticket,
            allow=args.allow,
            contracts=args.contracts,
            duration=args.duration,
        )
        for warning in status["warnings"]:
            _say(f"warning: {warning}")
        for denial in status.get("still_denied", ()):
            _say(f"still denied: {denial}")
        grants = "".join(f"; {grant}" for grant in status.get("grants", ()))
        return status, f"added {', '.join(status['added'])} to run {status['id']}{grants}"

    return _for_runs(args, widen)


def configure_reauthorize(parser: argparse.ArgumentParser) -> None:
    _configure(parser)
    _configure_authorization(parser)
    parser.add_argument("--id", help="the new run's id (default: a new one)")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--now", action="store_true", help="supersede an active run, and cut no connection")
    how.add_argument("--discard", action="store_true", help="reset what a frozen sandbox was sending")
    add_budget_flags(parser)


def reauthorize_command(args: argparse.Namespace) -> int:
    status = calls.reauthorize(
        args.run,
        policy_flags(args),
        by=args.by,
        ticket=args.ticket,
        now=args.now,
        discard=args.discard,
        start=True,
    )
    print(json.dumps(status) if args.json else status["id"])
    if status["unclaimed"]:
        _say(f"its sandbox is gone; claim this once with: ebpf-egress run --id {status['id']} -- COMMAND")
    return 0


def _report(args: argparse.Namespace, status: Mapping[str, object], message: str) -> int:
    if args.json:
        print(json.dumps(status))
    else:
        _say(message)
    return 0


def _say(message: str) -> None:
    print(f"ebpf-egress: {printable(message)}", file=sys.stderr)
