"""Works out the narrowest rule that would allow an attempt, and whether a person may be asked for it."""

from dataclasses import replace
from typing import NamedTuple

import msgspec

from ebpf_egress.model.holds import Attempt
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy import names, paths
from ebpf_egress.policy.capabilities import EVERYTHING, READ, given_by
from ebpf_egress.policy.decide import guard, reach, synthetic
from ebpf_egress.policy.decide.verdict import Decision, decide
from ebpf_egress.policy.destinations import Destination, parse_destination
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.rule import METHODS
from ebpf_egress.policy.request import RequestFacts
from ebpf_egress.policy.rules import Rule
from ebpf_egress.policy.stored import encode_rule

# These say that a host, port, path or method is unlisted. No other denial is ever held.
HELD_REASONS = frozenset(
    {
        Reason.HOST_NOT_ALLOWED,
        Reason.PORT_NOT_ALLOWED,
        Reason.PROTOCOL_NOT_ALLOWED,
        Reason.SCHEME_NOT_ALLOWED,
        Reason.PATH_NOT_ALLOWED,
        Reason.METHOD_NOT_ALLOWED,
    }
)
APPROVED_REASONS = HELD_REASONS | {Reason.CAPABILITY_NOT_ALLOWED, Reason.RULE_EXPIRED}
RULE_STEM = "approved"
_NOT_SHOWN = ("id", "payload", "expires_at", "purpose", "requested_by", "approved_by", "justification")


class Remedy(NamedTuple):
    denial: Decision
    rule: Rule

    @property
    def may_be_held(self) -> bool:
        """A rule that names an address passes the address guard, so an agent cannot ask for a new one."""
        host = self.rule.destinations[0].host
        is_new_address = self.denial.reason is Reason.HOST_NOT_ALLOWED and names.is_address(host)
        return self.denial.reason in HELD_REASONS and not is_new_address


def attempt_at(
    scheme: str, host: str, port: int, method: str | None, path: str | None, lacking: str | None = None
) -> Attempt:
    """`lacking` is a capability that the request was denied for."""
    if method == "POST" and path and path.endswith("/git-upload-pack"):
        lacking = READ
    return Attempt(scheme, host, port, method, path, lacking)


def remedy(policy: Policy, attempt: Attempt, now: float) -> Remedy | None:
    """Give the denial of an attempt and the narrowest rule for it, or None if no approval would allow it."""
    facts, destination = _facts(attempt), _destination(attempt)
    denial = decide(policy, facts, now)
    if denial.reason not in APPROVED_REASONS or destination is None or _is_fenced(policy, attempt, now):
        return None
    rule = _rule(attempt, destination, denial.nearest_rule)
    return Remedy(denial, rule) if permits(policy, rule, facts, now) else None


def permits(policy: Policy, rule: Rule, facts: RequestFacts, now: float) -> bool:
    """Say whether this rule by itself would allow a request of the policy's run."""
    return decide(replace(policy, rules=(rule,), dropped=()), facts, now).allowed


def is_allowed(policy: Policy, attempt: Attempt, now: float) -> bool:
    return decide(policy, _facts(attempt), now).allowed


def rule_document(rule: Rule) -> dict[str, object]:
    """Give a rule as a contract would state it, less its id and who asked for it."""
    fields: dict[str, object] = msgspec.to_builtins(encode_rule(rule))
    fields["destination"] = str(rule.destinations[0])
    implied = {"class": "unknown", "payload_class": "any"}
    if rule.capabilities == (EVERYTHING if rule.methods is None else given_by(rule.methods)):
        del fields["capabilities"]
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in fields.items()
        if key not in _NOT_SHOWN and value != implied.get(key)
    }


def _facts(attempt: Attempt) -> RequestFacts:
    needs = frozenset(filter(None, [attempt.capability]))
    return RequestFacts(attempt.scheme, attempt.host, attempt.port, attempt.method, attempt.path, "", needs)


def _destination(attempt: Attempt) -> Destination | None:
    """An agent chose the host and the path, so neither may be read as a pattern."""
    host, path = attempt.host, attempt.path or ""
    if "*" in host + path or (attempt.method and attempt.method not in METHODS):
        return None
    try:
        origin = parse_destination(
            f"{attempt.scheme}://{f'[{host}]' if ':' in host else host}:{attempt.port}"
        )
        return replace(origin, path=paths.parse_prefix(path), exact=True) if attempt.method else origin
    except ValueError:
        return None


def _is_fenced(policy: Policy, attempt: Attempt, now: float) -> bool:
    """Say whether the contract or the address guard keeps the run from this on purpose."""
    host, segments = attempt.host, paths.split(attempt.path or "/")
    is_private = names.is_address(host) and (guard.is_guarded(host) or synthetic.is_synthetic(host))
    if is_private and not reach.routes(policy, host, host, now):
        return True
    on_port = [entry for entry in policy.index.for_host(host) if entry.destination.port == attempt.port]
    if attempt.method is None:  # A connection must not go round a rule that inspects the port.
        return attempt.scheme != "udp" and any(entry.rule.inspects(entry.destination) for entry in on_port)
    resolved = paths.resolve(segments)
    return any(
        to.excepts(segments) or (rule.operations and to.names_path(resolved)) for _, rule, to in on_port
    )


def _rule(attempt: Attempt, destination: Destination, nearest: Rule | None) -> Rule:
    rule = Rule(RULE_STEM, (destination,))
    if nearest:
        rule = replace(rule, class_=nearest.class_, bytes_out=nearest.bytes_out, networks=nearest.networks)
    if attempt.method is None:
        return rule
    capabilities = given_by([attempt.method])
    if nearest:
        capabilities = capabilities & nearest.capabilities or capabilities
        rule = replace(
            rule,
            requests=nearest.requests,
            then_drop=nearest.then_drop,
            strips_cookies=nearest.strips_cookies,
        )
        # A credential goes only to the scheme, host and port that the contract gave it to.
        # One that was given for some operations alone goes nowhere else.
        origin = attempt.scheme, attempt.host, attempt.port
        is_same_origin = any((to.scheme, to.host, to.port) == origin for to in nearest.destinations)
        rule = replace(
            rule,
            payload=nearest.payload,
            credential=nearest.credential if is_same_origin and not nearest.operations else None,
        )
    return replace(
        rule, methods=frozenset({attempt.method}), capabilities=capabilities | _facts(attempt).capabilities
    )
