"""Builds the `decision` event, for the kernel, the resolver and the broker."""

from ebpf_egress.model.events import Charge, DecisionEvent, EventDestination, Process, Remaining
from ebpf_egress.model.remedies import REMEDIES
from ebpf_egress.policy.decide.verdict import Decision

FREE = Charge()


def decision_event(
    decision: Decision,
    *,
    layer: str,
    protocol: str | None,
    destination: EventDestination,
    process: Process | None = None,
    debit: Charge = FREE,
    remaining: Remaining | None = None,
    allowed_in_observe_mode: bool = False,
) -> DecisionEvent:
    """Build the event for a verdict. A named `deny` entry stands as the rule of its denial."""
    rule, nearest = decision.rule, decision.nearest_rule
    about = rule or nearest
    return DecisionEvent(
        decision="allow" if decision.allowed or allowed_in_observe_mode else "deny",
        reason=decision.reason.slug,
        detail=decision.detail,
        would_deny=allowed_in_observe_mode,
        class_=decision.class_,
        capability=decision.capability,
        payload_class=about.payload_class if about else None,
        rule=rule.id if rule else decision.deny_id,
        nearest_rule=nearest.id if nearest else None,
        justification=about.justification if about else None,
        layer=layer,
        protocol=protocol,
        destination=destination,
        process=process,
        debit=debit,
        remaining=remaining,
        remedy=None if decision.allowed or allowed_in_observe_mode else REMEDIES.get(decision.reason),
    )
