"""Puts an event into words, for `log` and the report."""

from collections.abc import Mapping

import msgspec

from ebpf_egress.audit.describe.status import amount, host_port, service_lost, state, usage
from ebpf_egress.model.dimensions import BYTES_OUT
from ebpf_egress.model.events import (
    Alert,
    Authorization,
    Checkpoint,
    DecisionEvent,
    Event,
    FlowAtEnd,
    FlowSent,
    Held,
    Narrowed,
    Reauthorized,
    Reconciled,
    Rejected,
    RuleExpired,
    RunEnded,
    RunStarted,
    TotalsEvent,
    Widened,
)
from ebpf_egress.text import size

_SHOWN_FLOWS = 10
_STOPPED: dict[str | None, str] = {"request": "the rest of sent", "response": "the response to sent"}
_COMMON_FIELDS = frozenset({"v", "event", *Event.__struct_fields__})


def ending(event: TotalsEvent) -> str:
    """Give a run's state. If that came from an ancestor or a task, its own figures do not explain it."""
    own = state(event.state, event.reason)
    if isinstance(event, RunEnded) and event.ended_by:
        return f"{own} with run {event.ended_by}"
    return f"{own} with its task" if isinstance(event, RunEnded) and event.ended_with_task else own


def destination(decision: DecisionEvent) -> str:
    to = decision.destination
    return host_port(to.host, to.ip, to.port)


def verdict(decision: DecisionEvent) -> str:
    """Give `allow`, `deny` or `would-deny`."""
    return "would-deny" if decision.would_deny else decision.decision


def target(decision: DecisionEvent) -> str:
    """Say what was asked for, as in `GET example.com:443/index.html`."""
    how = decision.method or ("lookup" if decision.layer == "dns" else decision.protocol)
    where = destination(decision) + (decision.path or "")
    side = "inbound" if decision.inbound else _STOPPED.get(decision.stopped)
    return " ".join(filter(None, (side, how, where)))


def open_flow(flow: FlowAtEnd) -> str:
    to = flow.destination
    what = " ".join(filter(None, (flow.method, host_port(to.host, to.ip, to.port) + (flow.path or ""))))
    return f"{what} ({size(flow.bytes_out)}{f' since {flow.started_at}' if flow.started_at else ''})"


def grounds(decision: DecisionEvent) -> str:
    """Say why it was decided so, and which process asked."""
    notes = [decision.reason if decision.is_denial else decision.error, decision.cause]
    notes += [decision.detail, decision.held and f"hold {decision.held}"]
    if decision.rule:
        notes.append(f"rule {decision.rule}")
    elif decision.nearest_rule:
        notes.append(f"nearest rule {decision.nearest_rule}")
    notes += decision.operation or ()
    if decision.redacted:
        notes.append(f"{decision.redacted} secret(s) masked")
    if decision.debit.bytes_out:
        # Later bytes on a connection that is not inspected are only in the run's totals.
        first = decision.decision == "allow" and decision.layer not in ("http", "dns")
        notes.append(f"{'first ' * first}{size(decision.debit.bytes_out)}")
    if decision.count and decision.count > 1:
        notes.append(f"{decision.count} times")
    if decision.process:
        notes.append(f"{decision.process.comm}[{decision.process.pid}]")
    if decision.remedy:
        notes.append(f"remedy: {decision.remedy}")
    return ", ".join(filter(None, (*notes, decision.id)))


def details(event: Event) -> str:
    """Sum an event up in one line. A kind that has no wording of its own has its fields listed."""
    return summary(event) or listed_fields(msgspec.to_builtins(event))


def summary(event: Event) -> str | None:
    """Give the wording for this kind of event, if it has one."""
    match event:
        case DecisionEvent():
            return f"{target(event)}  {grounds(event)}".rstrip()
        case FlowSent(destination=to):
            notes = event.error, event.rule and f"rule {event.rule}", f"{size(event.debit.bytes_out)} more"
            return f"{host_port(to.host, to.ip, to.port)}  {', '.join(filter(None, notes))}"
        case RunStarted():
            identity = f" for {event.identity}" if event.identity else ""
            within = f", within {event.within}" if event.within else ""
            mode = ", OBSERVE ONLY" if event.observe else ""
            return f"{event.agent}{identity}, policy {event.policy_hash[:12]}{within}{mode}"
        case TotalsEvent():
            sent = usage(BYTES_OUT.name, event.budget[BYTES_OUT.name])
            lost = f", lost service for {service_lost(event.service_lost)}" if event.service_lost else ""
            flows = event.open_flows if isinstance(event, RunEnded) else []
            cut = f", in flight: {', '.join(map(open_flow, flows[:_SHOWN_FLOWS]))}" if flows else ""
            cut += f" and {len(flows) - _SHOWN_FLOWS} more" if len(flows) > _SHOWN_FLOWS else ""
            return f"{ending(event)}, sent {sent}, {event.denials} denied{lost}{cut}"
        case Narrowed():
            who = f"rule {event.rule}" if event.rule else f"the {event.by}"
            return f"{who} dropped {', '.join(event.drop)}"
        case Widened():
            added = ", ".join(to for rule in event.rules for to in rule.destination)
            expiries = [rule.expires_at for rule in event.rules if rule.expires_at]
            until = f" until {min(expiries)[:19]}Z" if expiries else ""
            return f"{_who(event)}: {added}{', once' if event.once else ''}{until}"
        case Held():
            to = event.destination
            where = host_port(to.host, to.ip, to.port) + (event.path or "")
            return f"{event.method or event.scheme} {where}  {event.reason}, as {event.id}"
        case Rejected():
            return f"by {event.by} (uid {event.uid}): {event.id}"
        case Reauthorized():
            limit = amount(BYTES_OUT.name, event.policy.budget.bytes_out)
            return f"{_who(event)}: follows {event.parent}, may send {limit}"
        case RuleExpired():
            ticket = f", {event.justification}" if event.justification else ""
            return f"rule {event.rule}: {', '.join(event.destinations)}{ticket}, at {event.expires_at[:19]}Z"
        case Checkpoint():
            return f"signs {event.seq - 1}:{event.prev[:12]} with the key {event.key[:12]}"
        case Reconciled():
            return "; ".join(finding["message"] for finding in event.findings[:3]) or "no findings"
        case Alert():
            return f"{event.kind}: {event.message}"
    return None


def listed_fields(record: Mapping[str, object]) -> str:
    """List a record's fields by name, apart from those that every event has."""
    return ", ".join(f"{name} {value}" for name, value in record.items() if name not in _COMMON_FIELDS)


def _who(event: Authorization) -> str:
    return f"by {event.by} (uid {event.uid}), ticket {event.ticket}"
