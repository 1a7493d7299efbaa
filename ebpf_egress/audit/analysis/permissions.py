"""Follows one run's rules through its widenings, narrowings and expiries, to say what was in reach when."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ebpf_egress.audit.log.hosts import WantedDestination
from ebpf_egress.audit.log.records import timestamp
from ebpf_egress.model.events import Narrowed, RunStarted, Widened
from ebpf_egress.model.evidence import RuleInReach
from ebpf_egress.policy import names
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.rules import Rule
from ebpf_egress.policy.stored import decode_rule

PolicyChange = RunStarted | Narrowed | Widened
RuleFilter = Callable[[Policy, Rule], bool]


@dataclass
class RuleSpan:
    """A run had this rule from `since`, until a narrowing took it away at `dropped`."""

    rule: Rule
    since: str
    dropped: str | None = None


class RuleHistory:
    """Keeps the rules for which `wanted` holds, and nothing else of the run's policies."""

    def __init__(self, wanted: RuleFilter, widenings: dict[str, Widened]) -> None:
        """`widenings` are those of the run that this one follows or is within, by the ids of their rules."""
        self.widenings = dict(widenings)
        self._wanted = wanted
        self._spans: dict[str, RuleSpan] = {}

    def change(self, event: PolicyChange, policy: Policy) -> None:
        kept = {rule.id: rule for rule in policy.rules if self._wanted(policy, rule)}
        if isinstance(event, Widened):
            self.widenings |= dict.fromkeys((rule.id for rule in event.rules), event)
            # A rule that was approved for one request is in the event, and not in its policy.
            added = (decode_rule(rule) for rule in event.rules if not policy.rule(rule.id))
            kept |= {rule.id: rule for rule in added if self._wanted(policy, rule)}
        for rule in kept.values():
            self._spans.setdefault(rule.id, RuleSpan(rule, event.ts))
        if isinstance(event, Narrowed):
            for span in self._spans.values():
                if span.rule.id not in kept and (
                    policy.rule(span.rule.id) or span.rule.id in _dropped(policy)
                ):
                    span.dropped = span.dropped or event.ts

    def during(
        self, since: str, until: str, ended: str | None, now: str
    ) -> Iterator[tuple[Rule, RuleInReach]]:
        """Give the rules that were in force at some moment of the period."""
        for span in self._spans.values():
            rule, widening = span.rule, self.widenings.get(span.rule.id)
            expiry = None if rule.expires_at is None else timestamp(rule.expires_at)
            ends: dict[Literal["expiry", "narrowing", "run-end"], str | None] = {
                "expiry": expiry,
                "narrowing": span.dropped,
                "run-end": ended,
            }
            end, cause = min(((at, cause) for cause, at in ends.items() if at), default=(None, None))
            if span.since < until and (end is None or (end >= since and end >= span.since)):
                yield (
                    rule,
                    RuleInReach(
                        id=rule.id,
                        destination=list(map(str, rule.destinations)),
                        justification=rule.justification,
                        # A file may claim an approver, but the log has who really made the widening.
                        approved_by=widening.by if widening else rule.approved_by,
                        requested_by=rule.requested_by,
                        ticket=widening.ticket if widening else None,
                        since=span.since,
                        until=end,
                        ended_by=cause,
                        expires_at=expiry,
                        expired=expiry is not None and expiry <= now,
                    ),
                )


def _dropped(policy: Policy) -> set[str]:
    return {rule.id for rule in policy.dropped}


def names_destination(wanted: WantedDestination, rule: Rule) -> bool:
    """Say whether a request to the destination could match the rule. When that is unsure, it could."""
    if wanted.host == names.ANY_HOST:
        return any(_overlaps(wanted, own, own.host) for own in rule.destinations)
    return any(_overlaps(wanted, own, wanted.host) for own in rule.destinations)


def other_hosts(wanted: WantedDestination, rule: Rule) -> list[str]:
    """Give the rule's addresses if a name is wanted, or its names if an address is. They may be the same."""
    by_address = names.is_address(wanted.host)
    others = (own for own in rule.destinations if names.is_address(own.host) != by_address)
    return [own.host for own in others if _overlaps(wanted, own, own.host)]


def _overlaps(wanted: WantedDestination, own: Destination, host: str) -> bool:
    # Origins differ over letter case, and a tunnel to a port carries whatever protocol is spoken there.
    scheme = wanted.scheme if wanted.scheme in ("udp", "tcp") or own.scheme == "udp" else None
    if wanted.port:
        asked = Destination(scheme or own.scheme, host, wanted.port, wanted.path, ignore_case=True)
    else:
        asked = replace(own, host=host, path=wanted.path, exact=False, ignore_case=True, excepted=())
    return own.overlaps(asked)
