"""The command `reach` says which runs could have reached a destination, and which did."""

import argparse
import json

from ebpf_egress.audit.analysis.reach import ReachQuestion, reach
from ebpf_egress.cli import log_sources, tables
from ebpf_egress.cli.log_flags import add_source_flags
from ebpf_egress.cli.tables import Cell, Table
from ebpf_egress.model.evidence import ReachAnswer, RuleInReach, RunReach
from ebpf_egress.text import size

UNKNOWN_EXIT = 3
_WORDS = {True: "yes", False: "no", None: "unknown"}
_ENDS = {"expiry": "expiry", "narrowing": "narrowed", "run-end": "run ended", None: ""}


def configure_reach(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", metavar="DESTINATION", help="a host, wildcard, host:port or URL")
    parser.add_argument("--agent")
    parser.add_argument("--identity")
    add_source_flags(parser, since=True)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.epilog = (
        f"It exits 1 if any run did, {UNKNOWN_EXIT} if none is known to but the answer is incomplete, or 0."
    )


def reach_command(args: argparse.Namespace) -> int:
    logs = log_sources.open_logs(args)
    answer = reach(logs, ReachQuestion(args.destination, args.agent, args.identity, args.since, args.until))
    if not any(log.last for log in logs):
        answer["complete"] = False
        answer["causes"].append(f"{logs[0].folder} holds no audit log; give --dir for a copy")
    elif (
        args.agent
        and not answer["runs"]
        and not any(any(log.events(agent=args.agent, last=1)) for log in logs)
    ):
        answer["notes"].append(f'no record is about an agent "{args.agent}"; is that its name?')
    if args.json:
        print(json.dumps(answer))
    else:
        tables.show(_as_text(answer))
    if any(run["did"] for run in answer["runs"]):
        return 1
    return 0 if answer["complete"] else UNKNOWN_EXIT


def _as_text(answer: ReachAnswer) -> list[Cell | Table]:
    runs = answer["runs"]
    could, did = (sum(1 for run in runs if run[key]) for key in ("could", "did"))
    least = "" if answer["complete"] else "at least "
    period = "".join(f" {word} {answer[word]}" for word in ("since", "until") if answer[word])
    sent = f", and sent {size(answer['bytes_out'])}" if did else ""
    headline = (
        f"{answer['destination']}{period}: {least}{could} of the runs could reach it; {least}{did} did{sent}"
    )
    headers = ["RUN", "AGENT", "IDENTITY", "NODE", "COULD", "DID", "SENT", "DENIED"]
    rule_headers = ["RUN", "RULE", "TICKET", "APPROVED BY", "FROM", "UNTIL", "EXPIRES"]
    return [
        Cell(headline, "bold"),
        *(Cell(f"INCOMPLETE: {cause}", "red") for cause in answer["causes"]),
        *(Cell(f"note: {note}", "yellow") for note in answer["notes"]),
        *(
            Cell(f"{log['node']}, up to {log['last']}: {log['message']}", "dim")
            for log in answer["logs"]
            if log["last"] and log["ok"]
        ),
        Table(headers, list(map(_run_row, runs))),
        Table(rule_headers, [_rule_row(run, rule) for run in runs for rule in run["rules"]]),
    ]


def _run_row(run: RunReach) -> list[object]:
    could = (
        "yes (observe mode)" if run["could"] and run["observe"] and not run["rules"] else _WORDS[run["could"]]
    )
    sent = ("" if run["exact"] or run["state"] == "active" else "up to ") + size(run["bytes_out"])
    did = Cell(_WORDS[run["did"]], "" if run["did"] is False else "red")
    return [run["id"], run["agent"], run["identity"] or "-", run["node"], could, did, sent, run["denied"]]


def _rule_row(run: RunReach, rule: RuleInReach) -> list[object]:
    until = f"{rule['until'][:19]}Z ({_ENDS[rule['ended_by']]})" if rule["until"] else "-"
    expires = f"{rule['expires_at'][:19]}Z{' (expired)' * rule['expired']}" if rule["expires_at"] else "never"
    ticket = ", ".join(dict.fromkeys(filter(None, (rule["justification"], rule["ticket"]))))
    return [
        run["id"],
        rule["id"],
        ticket or "-",
        rule["approved_by"] or "-",
        f"{rule['since'][:19]}Z",
        until,
        expires,
    ]
