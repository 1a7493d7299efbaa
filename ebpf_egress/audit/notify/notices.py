"""Builds a notification, which tells an operator enough to decide on without logging in to the node."""

import shlex
from collections.abc import Mapping
from urllib.parse import quote

import msgspec

from ebpf_egress.audit.describe.events import ending
from ebpf_egress.audit.describe.status import state
from ebpf_egress.audit.log import query, records
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import Alert, DecisionEvent, Event, EventDestination, Held, RunEnded
from ebpf_egress.model.reasons import Reason
from ebpf_egress.text import printable, size

_SHOWN = 10
_HOST_SHOWN, _PATH_SHOWN = 64, 64
_WHO = "--by WHO --ticket TICKET"
_APPROVE = "ebpf-egress approve {id} " + _WHO
_NOT_IN_LAST_DECISIONS = ("v", "node", "prev", "hash", "run_id", "agent", "identity", "sandbox")


def notification(folder: str, event: Event, command: str | None = None) -> Mapping[str, object] | None:
    """Give the payload for an event, or None if nobody need be told of it.

    `command` is how to reauthorize the run, if that is not done with `ebpf-egress reauthorize`.
    """
    if isinstance(event, Alert):
        text = _text(event, event.message or event.kind)
        if event.kind == "budget" and event.run_id:
            text += f". For a new budget: ebpf-egress reauthorize {shlex.quote(event.run_id)} --now {_WHO}"
        return {**_fields(event), "text": text}
    if not isinstance(event, RunEnded) or (event.state == "completed" and event.reason != "superseded"):
        return None
    cause = state(event.state, event.reason)
    if event.state == "completed":
        text = _text(event, "superseded by a reauthorization, under which its sandbox carries on")
        return {**_without(_fields(event), ("destinations", "denied")), "cause": cause, "text": text}
    last = _last_decisions(folder, event.run_id)
    command = command or f"ebpf-egress reauthorize {shlex.quote(event.run_id)} {_WHO}"
    return {
        **_without(_fields(event), ("destinations", "denied")),
        "cause": cause,
        "top_destinations": sorted(event.destinations, key=lambda row: -row["bytes_out"])[:_SHOWN],
        "top_denied": sorted(event.denied, key=lambda row: -row["count"])[:_SHOWN],
        "last_decisions": last,
        "reauthorize": command,
        "text": _text(event, f"ended as {ending(event)}. {_held_send(event, last)}To let it carry on: ")
        + command,
    }


def _held_send(event: RunEnded, last: list[dict[str, object]]) -> str:
    if not event.keeps_connections or not (refused := event.refused or None):
        return ""
    to = EventDestination(refused["host"], refused["ip"], refused["port"])
    paused = (d for d in last if d.get("held") == "run-paused" and d["reason"] != Reason.RUN_ENDED.slug)
    request = next(paused, {})
    how = str(request.get("method", "to" if to.port else "a lookup of"))
    what = _attempt(how, to, str(request.get("path", "")))
    return f"A send of {size(refused['bytes_out'])} is held ({what}), and goes out unless you add --discard. "


def hold_notice(event: Held, command: str | None) -> Mapping[str, object]:
    """`command` replaces `ebpf-egress approve`, and has {run} and {id} in it."""
    approve = _approve(command, event.run_id, event.id)
    credential = ", with the contract's credential" if event.rule.get("credential") else ""
    message = (
        f"holds {_attempt(event.method or event.scheme, event.destination, event.path)} ({event.reason}) "
        f"until {event.expires_at[11:19]} UTC. To allow just that{credential}: "
    )
    return {**_fields(event), "approve": approve, "text": _text(event, message) + approve}


def denial_notice(event: DecisionEvent, left_out: int, command: str | None) -> Mapping[str, object]:
    """`left_out` counts the run's denials that were not notified since the last that was."""
    how = event.method or ("a lookup of" if event.layer == "dns" else event.protocol)
    more = f", and {left_out} more since the last notification" if left_out else ""
    message = f"denied {_attempt(how, event.destination, event.path)} ({event.reason}){more}. "
    notice = {**_fields(event), "left_out": left_out}
    if not event.id:
        look = f"ebpf-egress status {shlex.quote(event.run_id)}"
        return notice | {"text": _text(event, message + "To see more: ") + look}
    approve = _approve(command, event.run_id, event.id)
    return notice | {"approve": approve, "text": _text(event, message + "To allow it: ") + approve}


def _approve(command: str | None, run_id: str, denial_id: str) -> str:
    return (command or _APPROVE).replace("{run}", run_id).replace("{id}", denial_id)


def _attempt(how: str | None, to: EventDestination, path: str | None) -> str:
    """Show an agent's words so that no chat tool takes them for a link, a mention or markup.

    A preview would fetch a link, and so carry its path out. A long host keeps its end, its domain.
    """
    host, path = to.host or to.ip or "", path or ""
    port = f":{to.port}" if to.port else ""
    where = quote(host[-_HOST_SHOWN:], safe=":") + port + quote(path, safe="/%")[:_PATH_SHOWN]
    inert = where.replace(".", "[.]").replace("//", "/[/]")
    inert = (
        "\u2026" * (len(host) > _HOST_SHOWN) + inert + "\u2026" * (len(quote(path, safe="/%")) > _PATH_SHOWN)
    )
    return f"`{quote(how or '', safe=' ')} {inert}`"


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
