"""Finds the rules whose `then_drop` a request sets off."""

from ebpf_egress.policy import names, paths
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.request import RequestFacts
from ebpf_egress.policy.rules import Rule


def set_off_by(policy: Policy, request: RequestFacts, deciding: Rule | None) -> list[Rule]:
    """Return the rules whose drops must be in force before this request is sent.

    A wider rule is no way round a `then_drop`: a rule counts if the request may reach its destination, unless
    a more specific rule decided. That holds in any spelling of the path, and after the rule is gone.
    """
    segments = paths.split(request.path or "/")
    resolved = paths.resolve(segments)
    own = deciding.destinations if deciding else ()
    ranks = [to.rank for to in own if _has_origin(to, request) and to.names_path(resolved)]

    def is_reached(to: Destination) -> bool:
        is_outranked = any(rank < to.rank for rank in ranks)
        return not is_outranked and _has_origin(to, request) and _may_hold(to, segments)

    return [
        rule
        for rule in policy.dropping_rules
        if (deciding and rule.id == deciding.id) or any(map(is_reached, rule.destinations))
    ]


def _has_origin(to: Destination, request: RequestFacts) -> bool:
    return request.port in to.ports and names.covers(to.host, request.host)


def _may_hold(to: Destination, segments: paths.Segments) -> bool:
    """Only a path that is surely excepted, or surely below an exact one, is outside the destination."""
    prefix = to.path or ()
    if any(paths.stays_within(segments, excepted) for excepted in to.excepted):
        return False
    if to.exact and paths.stays_within(segments, (*prefix, "*")) and "%" not in segments[len(prefix)]:
        return False
    return paths.may_enter(segments, prefix)
