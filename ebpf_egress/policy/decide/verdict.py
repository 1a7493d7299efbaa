"""The verdict on one request. `explain`, the resolver and the broker all come here."""

from typing import Any, NamedTuple

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy import names, paths
from ebpf_egress.policy.capabilities import CAPABILITIES, READ, READ_METHODS, TUNNEL, WRITE, needed_by_request
from ebpf_egress.policy.decide import guard
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import Entry, RuleIndex
from ebpf_egress.policy.request import Request
from ebpf_egress.policy.rules import Deny, Rule

__all__ = ["Decision", "Request", "allowed_by", "candidates", "decide", "denied_by", "refused"]

_OPAQUE = frozenset({TUNNEL})
_WRITE = frozenset({WRITE})

# The order of the checks. The nearest rule is the one that got furthest.
_PROGRESS = (
    Reason.ADDRESS_GUARD,
    Reason.PATH_AMBIGUOUS,
    Reason.METHOD_NOT_ALLOWED,
    Reason.CAPABILITY_NOT_ALLOWED,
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
    capability: str | None = None  # of those needed: one that is lacking, else the strongest
    deny_id: str | None = None

    def fields(self) -> dict[str, Any]:
        """Its part of an audit event. A named `deny` entry stands as the rule of its denial."""
        about = self.rule or self.nearest_rule
        return {
            "decision": "allow" if self.allowed else "deny",
            "reason": self.reason.slug,
            "class": self.class_,
            "capability": self.capability,
            "payload_class": about.payload_class if about else None,
            "rule": self.rule.id if self.rule else self.deny_id,
            "nearest_rule": self.nearest_rule.id if self.nearest_rule else None,
            "justification": about.justification if about else None,
        }


def allowed_by(rule: Rule, capability: str | None = None) -> Decision:
    return Decision(True, Reason.ALLOWED, rule, None, rule.class_, capability)


def refused(reason: Reason, nearest: Rule | None = None, capability: str | None = None) -> Decision:
    return Decision(False, reason, None, nearest, nearest.class_ if nearest else "unknown", capability)


def denied_by(entry: Deny, capability: str | None = None) -> Decision:
    return Decision(False, Reason.HOST_DENIED, None, None, entry.class_ or "unknown", capability, entry.id)


def decide(policy: Policy, request: Request, now: float) -> Decision:
    needs = _needs(request)
    if entry := denial(policy, request.host):
        return denied_by(entry, _strongest(needs))
    decision = _judge(policy, policy.index, request, needs, now)
    if not decision.allowed and policy.dropped:
        before = _judge(policy, policy.dropped_index, request, needs, now)
        if before.allowed or (before.nearest_rule and not decision.nearest_rule):
            return refused(Reason.RULE_DROPPED, before.rule or before.nearest_rule, before.capability)
    return decision


def candidates(policy: Policy, request: Request, now: float) -> list[Rule]:
    """Every rule that permits the request as far as its head shows, the most specific first."""
    if denial(policy, request.host):
        return []
    needs, segments = _needs(request), paths.split(request.path or "/")
    entries, _ = _entries(policy.index, request, segments)
    passed = (e.rule for e in entries if not _objection(policy, e, request, segments, needs, now))
    return list({rule.id: rule for rule in passed}.values())


def denial(policy: Policy, host: str) -> Deny | None:
    """The `deny` entry for a name or an address, in whatever form the address comes."""
    if policy.deny and ":" in host:
        return next(filter(None, (policy.denial(str(form)) for form in guard.readings(host))), None)
    return policy.denial(host)


def _judge(policy: Policy, index: RuleIndex, request: Request, needs: frozenset[str], now: float) -> Decision:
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
    reason, entry = max(objections, key=lambda objection: _PROGRESS.index(objection[0]))
    needs = _needs_at(entry, request, needs)
    return refused(reason, entry.rule, _strongest(needs - entry.rule.capabilities or needs))


def _entries(
    index: RuleIndex, request: Request, segments: paths.Segments
) -> tuple[list[Entry], tuple[Reason, Entry | None]]:
    """The entries whose destination matches, in order. If none does: why, and the nearest."""
    found: list[Entry] = []
    misses: list[tuple[int, Entry, Reason]] = []
    resolved = paths.resolve(segments)
    for site in index.sites(request.host):
        trees = site.ports.get(request.port)
        if not trees:
            nearest = site.entries[0]
            is_web = request.scheme in ("http", "https") and request.port in (80, 443)
            other_scheme = (
                is_web and nearest.destination.is_web and nearest.destination.scheme != request.scheme
            )
            misses.append(
                (2, nearest, Reason.SCHEME_NOT_ALLOWED if other_scheme else Reason.PORT_NOT_ALLOWED)
            )
            continue
        for tree in trees.values():
            destination = tree.example.destination
            if not destination.carries(request.scheme):
                is_web = destination.is_web and request.scheme in ("http", "https")
                reason = Reason.SCHEME_NOT_ALLOWED if is_web else Reason.PROTOCOL_NOT_ALLOWED
                misses.append((1, tree.example, reason))
                continue
            entries, (depth, nearest) = tree.walk(resolved)
            found += entries
            reason = Reason.PATH_NOT_ALLOWED if request.method else Reason.CAPABILITY_NOT_ALLOWED
            misses.append((-depth, nearest, reason))
    if found or not misses:
        return sorted(found), (Reason.HOST_NOT_ALLOWED, None)
    _, nearest, reason = min(misses)
    return [], (reason, nearest)


def _objection(
    policy: Policy,
    entry: Entry,
    request: Request,
    segments: paths.Segments,
    needs: frozenset[str],
    now: float,
) -> Reason | None:
    _, rule, destination = entry
    if names.is_address(destination.host):
        address = names.parse_address(request.host)
        if not any(address in network for network in guard.open_networks(destination, rule.networks)):
            return Reason.ADDRESS_GUARD
    if destination.path and not paths.stays_within(segments, destination.path):
        return Reason.PATH_AMBIGUOUS
    if request.method is None:
        if rule.inspects(destination):
            return Reason.CAPABILITY_NOT_ALLOWED
    elif not rule.opaque:
        if rule.methods is not None and request.method not in rule.methods:
            return Reason.METHOD_NOT_ALLOWED
        if request.method in ("TRACE", "TRACK"):  # the origin would echo an injected credential
            return Reason.METHOD_NOT_ALLOWED
        if not _needs_at(entry, request, needs) <= rule.capabilities:
            return Reason.CAPABILITY_NOT_ALLOWED
        if reason := rule.payload.refusal(request):
            return reason
        credential = rule.credential
        if request.credentials and not (credential and all(map(credential.accepts, request.credentials))):
            return Reason.CREDENTIAL_NOT_ALLOWED
        if credential and credential.name and credential.name not in policy.budget.credentials:
            return Reason.CREDENTIAL_NOT_BUDGETED
    return None if rule.live(now) else Reason.RULE_EXPIRED


def _needs(request: Request) -> frozenset[str]:
    if request.method is None:
        return _OPAQUE
    return request.capabilities or needed_by_request(
        request.method, request.path or "/", has_body=request.has_body, content_type=request.content_type
    )


def _needs_at(entry: Entry, request: Request, needs: frozenset[str]) -> frozenset[str]:
    """git's fetch posts a body. Under a wildcard the agent could pick a host that keeps it: a write."""
    if request.method not in READ_METHODS and READ in needs and "*" in entry.destination.written.host:
        return needs - {READ} | _WRITE
    return needs


def _strongest(needs: frozenset[str]) -> str:
    return max(needs, key=CAPABILITIES.index)
