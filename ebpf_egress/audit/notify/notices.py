"""Builds a notification, which tells an operator enough to decide on without logging in to the node."""

import shlex
from collections.abc import Mapping

import msgspec

from ebpf_egress.audit.describe.status import state
from ebpf_egress.audit.log import query, records
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import Alert, Event, RunEnded
from ebpf_egress.text import printable

_SHOWN = 10
_NOT_IN_LAST_DECISIONS = ("v", "node", "prev", "hash", "run_id", "agent", "identity", "sandbox")


def notification(folder: str, event: Event, command: str | None = None) -> Mapping[str, object] | None:
    """Give the payload for an event, or None if nobody need be told of it.

    `command` is how to reauthorize the run, if that is not done with `ebpf-egress reauthorize`.
    """
    if isinstance(event, Alert):
        return {**_fields(event), "text": _text(event, event.message or event.kind)}
    if not isinstance(event, RunEnded) or event.state == "completed":
        return None
    cause = state(event.state, event.reason)
    command = command or f"ebpf-egress reauthorize {shlex.quote(event.run_id)} --by WHO --ticket TICKET"
    return {
        **_without(_fields(event), ("destinations", "denied")),
        "cause": cause,
        "top_destinations": sorted(event.destinations, key=lambda row: -row["bytes_out"])[:_SHOWN],
        "top_denied": sorted(event.denied, key=lambda row: -row["count"])[:_SHOWN],
        "last_decisions": _last_decisions(folder, event.run_id),
        "reauthorize": command,
        "text": _text(event, f"ended as {cause}. To let it carry on: ") + command,
    }


def _fields(event: Event) -> dict[str, object]:
    """Give an event's fields as its record has them. One that waits for the log has no `v` or `seq` yet."""
    fields: dict[str, object] = msgspec.to_builtins(event)
    return {"v": records.VERSION, **fields} if event.seq else fields


def _without(fields: Mapping[str, object], names: tuple[str, ...]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in names}


def _last_decisions(folder: str, run: str) -> list[dict[str, object]]:
    try:
        decisions = list(query.records(folder, run=run, event="decision", last=_SHOWN))
    except EgressError:
        return []  # A damaged log must not silence the notification.
    return [_without(decision, _NOT_IN_LAST_DECISIONS) for decision in decisions]


def _text(event: Event, message: str) -> str:
    """Give one line for chat webhooks, which show `text` and read `<...>` as a link or a mention."""
    run = f", run {event.run_id} of {event.agent}" if event.run_id else ""
    line = printable(f"ebpf-egress on {event.node}{run}: {message}")
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
