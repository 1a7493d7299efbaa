"""Puts the kernel's decisions into words. The kernel has only numbers, so the policy supplies the rest."""

import socket

from ebpf_egress.audit.decisions import decision_event
from ebpf_egress.audit.guard_advice import advise
from ebpf_egress.audit.log.records import timestamp
from ebpf_egress.kernel.events import KernelDecision
from ebpf_egress.model.events import Charge, DecisionEvent, EventDestination, Remaining
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.capabilities import TUNNEL
from ebpf_egress.policy.decide.synthetic import UNKNOWN, is_synthetic
from ebpf_egress.policy.decide.verdict import Decision, allowed_by, decide, refused
from ebpf_egress.policy.names import normal_host
from ebpf_egress.policy.request import RequestFacts
from ebpf_egress.policy.rules import Rule
from ebpf_egress.runs.clock import wall_time
from ebpf_egress.runs.run import Run

PROTOCOLS = {0: None, 1: "icmp", 6: "tcp", 17: "udp", 58: "icmpv6", 132: "sctp", 255: "raw", 262: "mptcp"}
# The kernel knows only that it has no grant. Of the answers that the policy gives, the earlier say more.
_BY_SPECIFICITY = (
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


def from_kernel(run: Run, event: KernelDecision, remaining: Remaining) -> DecisionEvent:
    reason, contact = event.reason, not event.denied
    if contact:
        host = name_of(run, event.name)
    else:
        host = event.server_name or (None if event.inbound else name_at(run, event.address))

    rule = _rule(run, event.rule)
    if reason in _EXPLAINED:
        decision = explain(run, reason, host, event.address, event.port, event.protocol)
    elif reason:
        decision = refused(reason, rule)
    else:
        decision = allowed_by(rule, TUNNEL) if rule else Decision(True, Reason.ALLOWED)

    described = decision_event(
        decision,
        layer=event.layer,
        protocol=protocol_name(event.protocol),
        destination=true_destination(run, EventDestination(host, event.address, event.port or None)),
        process=event.process,
        debit=Charge(event.bytes_out, int(contact and not event.inbound)),
        remaining=remaining,
        allowed_in_observe_mode=contact and bool(reason),
    )
    described.ts, described.inbound = timestamp(wall_time(event.at)), event.inbound
    advise(described)
    return run.own(described)


def true_destination(run: Run, to: EventDestination) -> EventDestination:
    """Replace a synthetic address by the real one, or by none if that is not known."""
    if to.ip and is_synthetic(to.ip) and run.names and (last := run.names.name_at(to.ip)):
        real = run.names.real_address(to.host or last, to.ip) or run.names.real_address(last, to.ip)
        to = EventDestination(to.host or last, real, to.port)
    return EventDestination(to.host, None, to.port) if to.ip in UNKNOWN.values() else to


def explain(run: Run, reason: Reason, host: str | None, ip: str | None, port: int, protocol: int) -> Decision:
    if reason is Reason.ADDRESS_NOT_RESOLVED and host and run.guarded_hosts.get(ip or "") == host:
        decision = _explain(run, reason, host, port, protocol)
        return decision._replace(reason=Reason.ADDRESS_GUARD) if decision.reason is reason else decision
    ungranted = ip and (reason is Reason.ADDRESS_NOT_RESOLVED or (reason in _EXPLAINED and is_synthetic(ip)))
    if run.behind_proxy and protocol == socket.IPPROTO_UDP and ip and ungranted:
        asked = decide(run.policy, RequestFacts("udp", host or ip, port), run.now())
        if asked.allowed:
            return refused(Reason.UDP_NOT_PROXIED, asked.rule)
    if reason not in _EXPLAINED or not ip or not is_synthetic(ip):
        return _explain(run, reason, host or ip, port, protocol)
    # The kernel keeps the synthetic ranges in its list for `deny`, which is not why it refuses them.
    decision = _explain(run, Reason.ADDRESS_NOT_RESOLVED, host or ip, port, protocol)
    in_reach = decision.reason is Reason.ADDRESS_NOT_RESOLVED or run.record.observe
    if host and in_reach and decision.reason is not Reason.HOST_DENIED:
        return decision._replace(reason=Reason.ADDRESS_SHARED)
    return decision


def _explain(run: Run, reason: Reason, target: str | None, port: int, protocol: int) -> Decision:
    if reason not in _EXPLAINED or not target:
        return refused(reason)
    schemes = ("https", "http", "tcp") if protocol == socket.IPPROTO_TCP else ("udp",)
    try:
        target = normal_host(target)
    except ValueError:
        return refused(reason)
    asked = [decide(run.policy, RequestFacts(scheme, target, port), run.now()) for scheme in schemes]
    if passing := next((decision for decision in asked if decision.allowed), None):
        return refused(reason, passing.rule)
    specific = (d for wanted in _BY_SPECIFICITY for d in asked if d.reason == wanted)
    best = next(specific, None)
    if best is None:
        return refused(reason, asked[0].nearest_rule)
    return best if reason == Reason.ADDRESS_NOT_RESOLVED else best._replace(reason=reason)


def protocol_name(number: int) -> str | None:
    return PROTOCOLS.get(number, str(number))


def name_of(run: Run, number: int) -> str | None:
    return run.names.name(number) if run.names else None


def name_at(run: Run, ip: str | None) -> str | None:
    return run.names.name_at(ip) or run.guarded_hosts.get(ip) if run.names and ip else None


def _rule(run: Run, number: int) -> Rule | None:
    if not (rule_id := run.rule_id(number)):
        return None
    return run.policy.rule(rule_id) or next((rule for rule in run.policy.dropped if rule.id == rule_id), None)
