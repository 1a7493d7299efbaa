"""Events in words, for the terminal and the report. The text may be an agent's: callers must escape it."""

from __future__ import annotations

from ebpf_egress.text import duration, size

TYPE_CHECKING = False  # `status` starts too often to import `typing`.
if TYPE_CHECKING:
    from ebpf_egress.audit.log.records import Event

DIMENSIONS = {"bytes_out": "bytes out", "destinations": "destinations", "names": "names", "window": "window"}


def place(destination: Event | None) -> str:
    """`host:port`, for a decision's `destination` or a row of a run's totals. A lookup has no port."""
    destination = destination or {}
    host = str(destination.get("host") or destination.get("ip") or "-")
    if not destination.get("port"):
        return host
    return f"[{host}]:{destination['port']}" if ":" in host else f"{host}:{destination['port']}"


def amount(dimension: str, value: float | None) -> str:
    if value is None:
        return "unlimited"
    return (
        size(value) if dimension == "bytes_out" else duration(value) if dimension == "window" else str(value)
    )


def usage(dimension: str, figure: Event) -> str:
    return f"{amount(dimension, figure['used'])} of {amount(dimension, figure['limit'])}"


def verdict(event: Event) -> str:
    """`allow`, `deny` or `would-deny` for a decision; for any other event, its name."""
    return "would-deny" if event.get("would_deny") else str(event.get("decision") or event["event"])


def state(status: Event) -> str:
    return str(status["state"]) + (f" ({status['reason']})" if status.get("reason") else "")


def target(decision: Event) -> str:
    where = place(decision.get("destination")) + (decision.get("path") or "")
    how = decision.get("method") or ("lookup" if decision.get("layer") == "dns" else decision.get("protocol"))
    return " ".join(filter(None, (decision.get("inbound") and "inbound", how, where)))


def grounds(decision: Event) -> str:
    """Why it was decided so, and who asked."""
    notes = [decision.get("reason")] if verdict(decision) != "allow" else [decision.get("error")]
    if decision.get("rule"):
        notes.append(f"rule {decision['rule']}")
    elif decision.get("nearest_rule"):
        notes.append(f"nearest rule {decision['nearest_rule']}")
    if debit := (decision.get("debit") or {}).get("bytes_out"):
        notes.append(size(debit))
    if decision.get("count", 1) > 1:
        notes.append(f"{decision['count']} times")
    if process := decision.get("process"):
        notes.append(f"{process.get('comm')}[{process.get('pid')}]")
    return ", ".join(filter(None, notes))


def details(event: Event) -> str:
    match event["event"]:
        case "decision":
            return f"{target(event)}  {grounds(event)}".rstrip()
        case "run_started":
            identity = f" for {event['identity']}" if event.get("identity") else ""
            mode = ", OBSERVE ONLY" if event.get("observe") else ""
            return f"{event['agent']}{identity}, policy {event['policy_hash'][:12]}{mode}"
        case "run_ended" | "summary":
            sent = usage("bytes_out", event["budget"]["bytes_out"])
            return f"{state(event)}, sent {sent}, {event['denials']} denied"
        case "narrowed":
            return f"the {event['by']} dropped {', '.join(event['drop'])}"
        case "widened":
            added = ", ".join(to for rule in event["rules"] for to in rule["destination"])
            expiries = [rule["expires_at"] for rule in event["rules"] if "expires_at" in rule]
            until = f" until {min(expiries)[:19]}Z" if expiries else ""
            return f"{_authority(event)}: {added}{until}"
        case "reauthorized":
            limit = amount("bytes_out", event["policy"]["budget"]["bytes_out"])
            return f"{_authority(event)}: follows {event['parent']}, may send {limit}"
        case "reconciled":
            return "; ".join(finding["message"] for finding in event["findings"][:3]) or "no findings"
        case "alert":
            return f"{event['kind']}: {event['message']}"
    common = ("v", "seq", "ts", "node", "event", "run_id", "agent", "identity", "sandbox", "prev", "hash")
    return ", ".join(f"{name} {value}" for name, value in event.items() if name not in common)


def _authority(event: Event) -> str:
    return f"by {event['by']} (uid {event.get('uid')}), ticket {event['ticket']}"
