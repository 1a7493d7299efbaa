"""What an operator is told: enough to decide on, without first logging in to the node."""

import shlex

from ebpf_egress.audit import describe
from ebpf_egress.audit.log import query
from ebpf_egress.audit.log.records import Event
from ebpf_egress.errors import EgressError
from ebpf_egress.text import printable

_SHOWN = 10
_CHAIN_FIELDS = ("v", "node", "prev", "hash", "run_id", "agent", "identity", "sandbox")


def notification(folder: str, record: Event) -> Event | None:
    """The payload for a record of the log, or None if nobody need be told of it."""
    if record["event"] == "alert":
        return {**record, "text": _text(record, record.get("message") or record.get("kind"))}
    if record["event"] != "run_ended" or record["state"] == "completed":
        return None
    cause = describe.state(record)
    command = f"ebpf-egress reauthorize {shlex.quote(record['run_id'])} --by WHO --ticket TICKET"
    destinations = sorted(record.get("destinations", ()), key=lambda row: -row["bytes_out"])
    return {
        **{name: value for name, value in record.items() if name not in ("destinations", "denied")},
        "cause": cause,
        "top_destinations": destinations[:_SHOWN],
        "top_denied": sorted(record.get("denied", ()), key=lambda row: -row["count"])[:_SHOWN],
        "last_decisions": _last_decisions(folder, record["run_id"]),
        "reauthorize": command,
        "text": _text(record, f"ended as {cause}. To let it carry on: {command}"),
    }


def _last_decisions(folder: str, run: str) -> list[Event]:
    try:
        decisions = list(query.events(folder, run=run, event="decision", last=_SHOWN))
    except EgressError:
        return []  # A damaged log must not silence the notification.
    return [{name: value for name, value in d.items() if name not in _CHAIN_FIELDS} for d in decisions]


def _text(record: Event, message: object) -> str:
    """One line for chat webhooks, which show `text` and read `<...>` as a link or a mention."""
    run = f", run {record['run_id']} of {record.get('agent')}" if record.get("run_id") else ""
    line = printable(f"ebpf-egress on {record.get('node')}{run}: {message}")
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
