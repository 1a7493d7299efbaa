"""The verdict on one request. `explain`, the daemon and the broker all get theirs here."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy import names, paths, s3
from ebpf_egress.policy.capabilities import (
    CAPABILITIES,
    DOWNLOAD,
    READ,
    READ_METHODS,
    TUNNEL,
    WRITE,
    needed_by_request,
)
from ebpf_egress.policy.credentials import first_refused
from ebpf_egress.policy.decide import guard
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import IndexEntry, RuleIndex
from ebpf_egress.policy.matchers.operations import OperationMatcher, loggable
from ebpf_egress.policy.request import METHOD_OVERRIDES, PATH_OVERRIDES, RequestFacts
from ebpf_egress.policy.rules import Deny, Rule

_OPAQUE = frozenset({TUNNEL})
_WRITE = frozenset({WRITE})
_OVERRIDES = METHOD_OVERRIDES | PATH_OVERRIDES

# A rule's checks run in this order. The nearest rule of a denial is the one that passed the most.
_CHECK_ORDER = (
    Reason.ADDRESS_GUARD,
    Reason.PATH_NOT_ALLOWED,
    Reason.PATH_AMBIGUOUS,
    Reason.METHOD_NOT_ALLOWED,
    Reason.CAPABILITY_NOT_ALLOWED,
    Reason.OPERATION_NOT_ALLOWED,
    Reason.PAYLOAD_NOT_ALLOWED,
    Reason.CONTENT_TYPE_NOT_ALLOWED,
    Reason.PAYLOAD_TOO_LARGE,
    Reason.CREDENTIAL_NOT_ALLOWED,
    Reason.CREDENTIAL_NOT_BUDGETED,
    Reason.RULE_EXPIRED,
)


class Decision(NamedTuple):
    allowed: bool
    reason: Reason
    rule: Rule | None = None
    nearest_rule: Rule | None = None
    class_: str = "unknown"
    capability: str | None = None
    """This is a capability that the request needs and the rule lacks, or else the strongest that it needs."""
    deny_id: str | None = None
    passed_over: tuple[Reason, Rule] | None = None
    """If the most specific rule permits the request only at face value, this is why, and that rule."""
    detail: str | None = None
    """This names the header, field or kind of secret that caused a denial, and never holds its value."""


def allowed_by(rule: Rule, capability: str | None = None) -> Decision:
    return Decision(True, Reason.ALLOWED, rule, None, rule.class_, capability)


def refused(reason: Reason, nearest: Rule | None = None, capability: str | None = None) -> Decision:
    return Decision(False, reason, None, nearest, nearest.class_ if nearest else "unknown", capability)


def denied_by(entry: Deny, capability: str | None = None) -> Decision:
    return Decision(False, Reason.HOST_DENIED, None, None, entry.class_ or "unknown", capability, entry.id)


def decide(policy: Policy, request: RequestFacts, now: float) -> Decision:
    """Judge everything that a request's head shows. `decide_content` adds the matchers' checks."""
    needs = _needs(request)
    if entry := denial(policy, request.host):
        return denied_by(entry, _strongest(needs))
    decision = _decide_among(policy, policy.index, request, needs, now)
    if rule := decision.rule:
        if reason := _indirect_refusal(policy, rule, request, now):
            others, capability = candidates(policy, request, now), decision.capability
            decision = (
                allowed_instead(others[0], request, decision) if others else refused(reason, rule, capability)
            )
            return decision._replace(passed_over=(reason, rule))
    elif policy.dropped:
        before = _decide_among(policy, policy.dropped_index, request, needs, now)
        if before.allowed or (before.nearest_rule and not decision.nearest_rule):
            return refused(Reason.RULE_DROPPED, before.rule or before.nearest_rule, before.capability)
    return decision


def decide_content(
    policy: Policy, request: RequestFacts, refusal: Callable[[Rule], Reason | None], now: float
) -> Decision:
    """Allow by the first candidate whose `refusal`, which checks the request's content, gives None.

    A denial gives the reason of the most specific rule.
    """
    decision = decide(policy, request, now)
    first_refusal = decision.passed_over
    for rule in candidates(policy, request, now):
        reason = refusal(rule)
        if reason is None:
            return allowed_instead(rule, request, decision)
        first_refusal = first_refusal or (reason, rule)
    return refused(*first_refusal, decision.capability) if first_refusal else decision


def allowed_instead(rule: Rule, request: RequestFacts, decision: Decision) -> Decision:
    """Give a decision to another candidate. A matcher has its own view of what a request needs."""
    if rule.operations:
        return allowed_by(rule, _strongest(_needs_of_operations(rule, rule.operations, request)))
    had_matcher = decision.rule and decision.rule.operations
    return allowed_by(rule, _strongest(_needs(request)) if had_matcher else decision.capability)


def matcher_for(policy: Policy, request: RequestFacts) -> OperationMatcher | None:
    """Return the matcher that can read a request: that of the most specific rule whose protocol it speaks."""
    segments = paths.split(request.path or "/")
    entries, _ = _entries(policy.index, request, segments)
    return next((entry.rule.operations for entry in entries if _speaks(entry, request, segments)), None)


def candidates(policy: Policy, request: RequestFacts, now: float) -> list[Rule]:
    """Return every rule that permits the request as far as its head shows, the most specific first."""
    rules = face_value_candidates(policy, request, now)
    return [rule for rule in rules if not _indirect_refusal(policy, rule, request, now)]


def face_value_candidates(policy: Policy, request: RequestFacts, now: float) -> list[Rule]:
    """Return the candidates before override headers, WebSocket frames and a claimed class are considered."""
    if denial(policy, request.host):
        return []
    needs, segments = _needs(request), paths.split(request.path or "/")
    entries, _ = _entries(policy.index, request, segments)
    passed = (e.rule for e in entries if not _objection(policy, e, request, segments, needs, now))
    return list({rule.id: rule for rule in passed}.values())


def denial(policy: Policy, host: str) -> Deny | None:
    """Return the `deny` entry for a name or an address, even if a NAT64 or 6to4 address wraps it."""
    if policy.deny and ":" in host:
        return next(filter(None, (policy.denial(str(form)) for form in guard.readings(host))), None)
    return policy.denial(host)


def _decide_among(
    policy: Policy, index: RuleIndex, request: RequestFacts, needs: frozenset[str], now: float
) -> Decision:
    segments = paths.split(request.path or "/")
    entries, miss = _entries(index, request, segments)
    objections = []
    for entry in entries:
        reason = _objection(policy, entry, request, segments, needs, now)
        if reason is None:
            return allowed_by(entry.rule, _strongest(_needs_at(entry, request, needs)))
        objections.append((reason, entry))
    if not objections:
        return refused(miss[0], miss[1] and miss[1].rule, _strongest(needs))
    reason, entry = max(objections, key=lambda objection: _CHECK_ORDER.index(objection[0]))
    needs = _needs_at(entry, request, needs)
    if reason is Reason.OPERATION_NOT_ALLOWED:
        detail = _refused_operation(entry, request, segments)
        return refused(reason, entry.rule, _strongest(needs))._replace(detail=detail)
    if reason is Reason.CREDENTIAL_NOT_ALLOWED and (
        own := first_refused(entry.rule.credential, request.credentials)
    ):
        return refused(reason, entry.rule, _strongest(needs))._replace(detail=own.header)
    return refused(reason, entry.rule, _strongest(needs - entry.rule.capabilities or needs))


def _entries(
    index: RuleIndex, request: RequestFacts, segments: paths.Segments
) -> tuple[list[IndexEntry], tuple[Reason, IndexEntry | None]]:
    """Return the entries whose destination matches, in order; if none does, the reason and the nearest."""
    found: list[IndexEntry] = []
    misses: list[tuple[int, IndexEntry, Reason]] = []
    resolved = paths.resolve(segments)
    for host in index.matching_hosts(request.host):
        trees = host.trees_at(request.port)
        if not trees:
            nearest = host.entries[0]
            is_web = request.scheme in ("http", "https") and request.port in (80, 443)
            other_scheme = (
                is_web and nearest.destination.is_web and nearest.destination.scheme != request.scheme
            )
            misses.append(
                (2, nearest, Reason.SCHEME_NOT_ALLOWED if other_scheme else Reason.PORT_NOT_ALLOWED)
            )
            continue
        for tree in trees:
            destination = tree.example.destination
            if not destination.carries(request.scheme):
                is_web = destination.is_web and request.scheme in ("http", "https")
                reason = Reason.SCHEME_NOT_ALLOWED if is_web else Reason.PROTOCOL_NOT_ALLOWED
                misses.append((1, tree.example, reason))
                continue
            entries, (depth, nearest) = tree.walk(resolved)
            found += [entry for entry in entries if entry.destination.names_path(resolved)]
            reason = Reason.PATH_NOT_ALLOWED if request.method else Reason.CAPABILITY_NOT_ALLOWED
            misses.append((-depth, nearest, reason))
    if found or not misses:
        return sorted(found), (Reason.HOST_NOT_ALLOWED, None)
    _, nearest, reason = min(misses)
    return [], (reason, nearest)


def _objection(
    policy: Policy,
    entry: IndexEntry,
    request: RequestFacts,
    segments: paths.Segments,
    needs: frozenset[str],
    now: float,
) -> Reason | None:
    _, rule, destination = entry
    if names.is_address(destination.host):
        address = names.parse_address(request.host)
        if not any(address in network for network in guard.open_networks(destination, rule.networks)):
            return Reason.ADDRESS_GUARD
    if destination.excepted and destination.excepts(segments):
        return Reason.PATH_NOT_ALLOWED
    if (destination.path or destination.exact) and not destination.holds_path(segments):
        return Reason.PATH_AMBIGUOUS
    if request.method is None:
        if rule.inspects(destination):
            return Reason.CAPABILITY_NOT_ALLOWED
    elif not rule.opaque:
        if rule.operations and _refused_operation(entry, request, segments):
            return Reason.OPERATION_NOT_ALLOWED
        if rule.methods is not None and request.method not in rule.methods:
            return Reason.METHOD_NOT_ALLOWED
        if request.method in ("TRACE", "TRACK"):  # The origin would echo an injected credential.
            return Reason.METHOD_NOT_ALLOWED
        if not _needs_at(entry, request, needs) <= rule.capabilities:
            return Reason.CAPABILITY_NOT_ALLOWED
        if reason := rule.payload.head_refusal(request):
            return reason
        credential, presented = rule.credential, request.credentials
        if rule.strips_cookies:
            presented = [one for one in presented if one.header != "cookie"]
        if presented and first_refused(credential, presented):
            return Reason.CREDENTIAL_NOT_ALLOWED
        if credential and credential.unbudgeted(policy.budget.credentials):
            return Reason.CREDENTIAL_NOT_BUDGETED
    return None if rule.live(now) else Reason.RULE_EXPIRED


def _speaks(entry: IndexEntry, request: RequestFacts, segments: paths.Segments) -> bool:
    """Say whether a request belongs to the protocol of an entry's matcher, at the entry's own path."""
    matcher, destination = entry.rule.operations, entry.destination
    tail = matcher.tail_length(request) if matcher and not request.websocket else None
    return tail is not None and (not tail or destination.is_repository(segments[:-tail]))


def _refused_operation(entry: IndexEntry, request: RequestFacts, segments: paths.Segments) -> str | None:
    """Name the first thing in a request that the matcher of an entry's rule does not allow."""
    matcher = entry.rule.operations
    if matcher is None:
        return None
    if not _speaks(entry, request, segments):
        return f"not a {matcher.key} request"
    operations = matcher.in_head(request) or request.operations
    if refused_name := next((name for name in operations or () if not matcher.need(name)), None):
        return loggable([refused_name])[0]
    if operations == () or not _needs(request) <= matcher.http_capabilities:
        return f"not a {matcher.key} request"
    return None


def _needs_of_operations(rule: Rule, matcher: OperationMatcher, request: RequestFacts) -> frozenset[str]:
    operations = matcher.in_head(request) or request.operations
    if operations is None:  # Whatever the body turns out to need is checked once it has been read.
        return frozenset({min(rule.capabilities, key=CAPABILITIES.index)})
    needs = frozenset(filter(None, map(matcher.need, operations)))
    return needs | (_needs(request) & {DOWNLOAD}) if needs else _needs(request)


def _indirect_refusal(policy: Policy, rule: Rule, request: RequestFacts, now: float) -> Reason | None:
    """Check what may make a request do more than it seems to, under a rule that permits it at face value."""
    if request.claimed_payload_class is not None:
        claimed = policy.payload_class(request.claimed_payload_class)
        if not claimed or not claimed.may_be_claimed_under(rule.payload):
            return Reason.PAYLOAD_NOT_ALLOWED
        if reason := claimed.head_refusal(request):
            return reason
    if rule.credential and rule.credential.signs:
        for _, other in s3.named_resources(request, rule.destinations):
            if other is None or rule not in face_value_candidates(policy, other, now):
                return Reason.RESOURCE_NOT_ALLOWED
    if request.websocket and not rule.opaque and rule.payload.name != "any":
        return Reason.PAYLOAD_NOT_ALLOWED  # No matcher sees a WebSocket's frames.
    for name, value in request.headers:
        name = name.replace("_", "-")  # CGI-style servers read the two alike.
        if name not in _OVERRIDES or rule.opaque:
            continue
        if rule.operations:
            return Reason.OPERATION_NOT_ALLOWED
        if name in METHOD_OVERRIDES:
            overridden = request._replace(method=value.strip().upper(), capabilities=frozenset())
            if rule not in face_value_candidates(policy, overridden, now):
                return Reason.METHOD_NOT_ALLOWED
        elif any(destination.limits_paths for destination in rule.destinations):
            return Reason.PATH_AMBIGUOUS
    return None


def _needs(request: RequestFacts) -> frozenset[str]:
    if request.method is None:
        return _OPAQUE
    return request.capabilities or needed_by_request(
        request.method, request.path or "/", has_body=request.has_body, content_type=request.content_type
    )


def _needs_at(entry: IndexEntry, request: RequestFacts, needs: frozenset[str]) -> frozenset[str]:
    """Count git's fetch as a write under a wildcard, where the agent could post it to a host of its own."""
    if entry.rule.operations:
        return _needs_of_operations(entry.rule, entry.rule.operations, request)
    if request.method not in READ_METHODS and READ in needs and "*" in entry.destination.written.host:
        return needs - {READ} | _WRITE
    return needs


@cache
def _strongest(needs: frozenset[str]) -> str:
    return max(needs, key=CAPABILITIES.index)
