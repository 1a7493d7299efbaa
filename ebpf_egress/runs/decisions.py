"""Decision events: the kernel's, put into words, and the resolver's."""

import socket

from ebpf_egress.audit.log.records import timestamp
from ebpf_egress.kernel import structs
from ebpf_egress.kernel.ledger import Limits, Remaining
from ebpf_egress.kernel.structs import EventKind, Layer, Path
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.capabilities import TUNNEL
from ebpf_egress.policy.decide.verdict import Decision, Request, allowed_by, decide, refused
from ebpf_egress.policy.effective import Rule
from ebpf_egress.policy.names import normal_host
from ebpf_egress.runs.clock import wall_time
from ebpf_egress.runs.records import Json
from ebpf_egress.runs.run import Run

PROTOCOLS = {0: None, 1: "icmp", 6: "tcp", 17: "udp", 58: "icmpv6", 132: "sctp", 255: "raw", 262: "mptcp"}
# The kernel knows only that it has no grant. Of the answers that the policy gives, these say the most.
_TELLING = (
    Reason.HOST_DENIED,
    Reason.RULE_DROPPED,
    Reason.RULE_EXPIRED,
    Reason.ADDRESS_GUARD,
    Reason.PROTOCOL_NOT_ALLOWED,
    Reason.PORT_NOT_ALLOWED,
)
_EXPLAINED = (
    Reason.ADDRESS_NOT_RESOLVED,
    Reason.HOST_DENIED,
    Reason.RULE_DROPPED,
    Reason.RULE_EXPIRED,
    Reason.SERVER_NAME_MISMATCH,
)


def decision_event(
    run: Run,
    decision: Decision,
    *,
    layer: str,
    protocol: str | None,
    destination: Json,
    process: structs.Process | None,
    debit: tuple[int, int] = (0, 0),
    remaining: Remaining,
    overlooked: bool = False,
) -> Json:
    """With `overlooked`, the denial did not stop anything: the run is under --observe."""
    event = run.event(
        "decision", **decision.fields(), layer=layer, protocol=protocol, destination=destination
    )
    if overlooked:
        event |= {"decision": "allow", "would_deny": True}
    return event | {
        "process": {"pid": process.pid, "comm": _text(process.comm)} if process and process.pid else None,
        "debit": {"bytes_out": debit[0], "destinations": debit[1]},
        "remaining": remaining,
    }


def from_kernel(run: Run, event: structs.Event, limits: Limits) -> Json:
    flow, reason = event.flow, Reason(event.reason)
    contact, inbound = event.kind == EventKind.CONTACT, flow.path == Path.INBOUND
    ip = address_of(flow.address)
    if contact:
        host = name_of(run, flow.name)
    else:
        host = _text(event.server_name) or (None if inbound else name_at(run, ip))

    rule = _rule(run, flow.rule)
    if reason in _EXPLAINED:
        decision = explain(run, reason, host, ip, flow.port, flow.protocol)
    elif reason:
        decision = refused(reason, rule)
    else:
        decision = allowed_by(rule, TUNNEL) if rule else Decision(True, Reason.ALLOWED)

    described = decision_event(
        run,
        decision,
        layer=Layer(event.layer).name.lower(),
        protocol=protocol_name(flow.protocol),
        destination={"host": host, "ip": ip, "port": flow.port or None},
        process=flow.process,
        debit=(event.bytes, int(contact and not inbound)),
        remaining=limits.remaining(event.bytes_used, event.destinations_used, event.at),
        overlooked=contact and bool(reason),
    )
    described["ts"] = timestamp(wall_time(event.at))
    return described | {"inbound": True} if inbound else described


def tally_key_of(event: structs.Event) -> bytes:
    """The tally in which the kernel counts this denial's repeats."""
    flow = event.flow
    kind = structs.TallyKind.DENIAL
    key = structs.TallyKey(
        flow.run, flow.name, flow.address, flow.port, kind, flow.protocol, event.reason, event.layer
    )
    return bytes(key)


def explain(run: Run, reason: Reason, host: str | None, ip: str | None, port: int, protocol: int) -> Decision:
    target = host or ip
    if reason not in _EXPLAINED or not target:
        return refused(reason)
    schemes = ("https", "http", "tcp") if protocol == socket.IPPROTO_TCP else ("udp",)
    try:
        target = normal_host(target)
    except ValueError:
        return refused(reason)
    asked = [decide(run.policy, Request(scheme, target, port), run.now()) for scheme in schemes]
    if passing := next((decision for decision in asked if decision.allowed), None):
        return refused(reason, passing.rule)
    telling = (d for wanted in _TELLING for d in asked if d.reason == wanted)
    best = next(telling, None)
    if best is None:
        return refused(reason, asked[0].nearest_rule)
    return best if reason == Reason.ADDRESS_NOT_RESOLVED else best._replace(reason=reason)


def address_of(address: structs.Address) -> str | None:
    return str(address) if any(address.word) else None


def protocol_name(number: int) -> str | None:
    return PROTOCOLS.get(number, str(number))


def name_of(run: Run, number: int) -> str | None:
    return run.names.name(number) if run.names else None


def name_at(run: Run, ip: str | None) -> str | None:
    return run.names.name_at(ip) if run.names and ip else None


def _rule(run: Run, number: int) -> Rule | None:
    if not 0 < number <= len(run.record.rule_ids):
        return None
    rule_id = run.record.rule_ids[number - 1]
    return run.policy.rule(rule_id) or next((rule for rule in run.policy.dropped if rule.id == rule_id), None)


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")
