"""Gives the verdict on a request that a person describes, with the facts that they need to act on it."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from os import fsencode
from typing import Literal, NamedTuple, NotRequired, TypedDict
from urllib.parse import urlsplit

from ebpf_egress.config.sources import quoted, refusal, suggestion
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy import names
from ebpf_egress.policy.capabilities import CAPABILITIES, DOWNLOAD, READ_METHODS, needed_by_request
from ebpf_egress.policy.credentials import presented_in
from ebpf_egress.policy.decide import guard, reach
from ebpf_egress.policy.decide.verdict import Decision, decide_content, matcher_for, refused
from ebpf_egress.policy.destinations import DEFAULT_PORTS, SCHEMES, parse_port
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.matchers.operations import OperationMatcher, read
from ebpf_egress.policy.matchers.protocol import RequestContent, head_bytes
from ebpf_egress.policy.request import HOP_BY_HOP, RequestFacts
from ebpf_egress.policy.review.compare import permits
from ebpf_egress.policy.rules import Rule
from ebpf_egress.policy.shares import describe_shares
from ebpf_egress.policy.stored import timestamp

_BODIES = (
    "application/x-git-upload-pack-request",
    "application/x-www-form-urlencoded",
    "application/octet-stream",
)
_MATCHED_BODIES = (
    "application/json",
    "application/x-git-receive-pack-request",
    "application/vnd.git-lfs+json",
)


class DescribedRequest(NamedTuple):
    url: str
    method: str | None = None
    headers: Sequence[str] = ()
    """Each header is written as "Name: value"."""
    body_size: int | None = None
    download: bool = False
    address: str | None = None
    """This is the address that the host resolves to."""
    operations: Sequence[str] = ()
    """These are what the body asks for, as the log spells it: "push refs/heads/main", or "mutation.close"."""


class Revision(NamedTuple):
    """A run's policy from the moment at which the run started, was narrowed or was widened."""

    since: float
    policy: Policy


class ExplainedDestination(TypedDict):
    scheme: str
    host: str
    port: int


# This is what `explain --json` prints. The optional keys describe the rule or the nearest rule, if any.
Explanation = TypedDict(
    "Explanation",
    {
        "decision": Literal["allow", "deny"],
        "reason": str,
        "class": str,
        "capability": str | None,
        "payload_class": str | None,
        "rule": str | None,
        "nearest_rule": str | None,
        "justification": str | None,
        "agent": str,
        "destination": ExplainedDestination,
        "method": str | None,
        "path": str | None,
        "at": str,
        "enforced_by": Literal["broker", "kernel"] | None,
        "policy_hash": str,
        "rule_destinations": NotRequired[list[str]],
        "rule_permits": NotRequired[str],
        "rule_capabilities": NotRequired[list[str]],
        "shares": NotRequired[list[str]],
        "credential": NotRequired[str | None],
        "purpose": NotRequired[str | None],
        "requested_by": NotRequired[str | None],
        "approved_by": NotRequired[str | None],
        "expires_at": NotRequired[str | None],
        "defined_at": NotRequired[str | None],
        # A verdict for a past run may have these.
        "would_deny": NotRequired[bool],
        "note": NotRequired[str],
    },
)


def explain(policy: Policy, described: DescribedRequest, now: float) -> Explanation:
    try:
        described = _with_declared_size(described)
        request, head = _read(described)
    except ValueError as error:
        raise refusal(f"{quoted(described.url)}: {error}") from None
    possible = _possible_requests(request, described, _MATCHED_BODIES if policy.has_matchers else ())
    matchers = [matcher_for(policy, facts) for facts in possible]
    decisions = [
        _decide(policy, _with_operations(facts, matcher, described), head, now)
        for facts, matcher in sorted(zip(possible, matchers, strict=True), key=lambda pair: not pair[1])
    ]
    decision = next((decision for decision in decisions if decision.allowed), decisions[0])
    if decision.rule and described.address:
        decision = _at_address(policy, decision, request, described.address, now)
    if decision.reason is Reason.HOST_NOT_ALLOWED:
        decision = decision._replace(nearest_rule=_lookalike(policy, request.host))
    rule = decision.rule or decision.nearest_rule
    answer: Explanation = {
        "decision": "allow" if decision.allowed else "deny",
        "reason": decision.reason.slug,
        "class": decision.class_,
        "capability": decision.capability,
        "payload_class": rule.payload_class if rule else None,
        "rule": decision.rule.id if decision.rule else decision.deny_id,
        "nearest_rule": decision.nearest_rule.id if decision.nearest_rule else None,
        "justification": rule.justification if rule else None,
        "agent": policy.agent,
        "destination": {"scheme": request.scheme, "host": request.host, "port": request.port},
        "method": request.method,
        "path": request.path,
        "at": timestamp(round(now, 3)),
        "enforced_by": _enforcer(policy, request, now) if decision.allowed else None,
        "policy_hash": policy.hash,
    }
    if rule:
        answer["rule_destinations"] = list(map(str, rule.destinations))
        answer["rule_permits"] = permits(rule)
        answer["rule_capabilities"] = [name for name in CAPABILITIES if name in rule.capabilities]
        answer["credential"] = str(rule.credential) if rule.credential else None
        if shares := list(describe_shares(policy.budget, rule)):
            answer["shares"] = shares
        answer["purpose"] = rule.purpose
        answer["requested_by"] = rule.requested_by
        answer["approved_by"] = rule.approved_by
        answer["expires_at"] = None if rule.expires_at is None else timestamp(rule.expires_at)
        answer["defined_at"] = str(rule.place) or None
    return answer


def explain_run(history: Sequence[Revision], described: DescribedRequest, at: float | None) -> Explanation:
    """Answer for one moment of a run. With no moment, say whether the run could have done it at any time."""
    if at is not None:
        in_force = [revision for revision in history if revision.since <= at] or history[:1]
        return explain(in_force[-1].policy, described, at)
    answers = [explain(policy, described, since) for since, policy in history]
    return next((answer for answer in answers if answer["decision"] == "allow"), answers[-1])


def _decide(policy: Policy, request: RequestFacts, head: bytes, now: float) -> Decision:
    """Decide as the broker does. The matchers see the head alone, since the body's bytes are unknown."""

    def refusal_of(rule: Rule) -> Reason | None:
        sent = head
        if rule.payload.redact and not rule.operations:  # The broker masks all but the path.
            sent = fsencode(request.path or "")
        return rule.payload.content_refusal(RequestContent(request, b"", sent))

    return decide_content(policy, request, refusal_of, now)


def _with_operations(
    request: RequestFacts, matcher: OperationMatcher | None, described: DescribedRequest
) -> RequestFacts:
    """A body whose operations are not described stands for one that the rule allows."""
    if matcher is None or described.operations:
        return request._replace(operations=tuple(described.operations))
    is_in_head = request.method == "GET" or described.body_size == 0
    return request._replace(operations=read(matcher, request, b"") if is_in_head else None)


def _possible_requests(
    request: RequestFacts, described: DescribedRequest, more_types: Sequence[str]
) -> list[RequestFacts]:
    """Return the requests to try. A write whose body is not described stands for one with any body."""
    if request.method is None:
        return [request]
    requests = [request]
    if (
        request.method not in READ_METHODS
        and not request.has_body
        and request.content_type is None
        and described.body_size is None
    ):
        requests += [request._replace(body_size=1, content_type=kind) for kind in (*_BODIES, *more_types)]
    return [
        one._replace(
            capabilities=needed_by_request(
                request.method,
                one.path or "/",
                has_body=one.has_body,
                content_type=one.content_type,
                upgrade=one.websocket,
            )
            | ({DOWNLOAD} if described.download else set())
        )
        for one in requests
    ]


def _read(described: DescribedRequest) -> tuple[RequestFacts, bytes]:
    """Return the facts that the broker would gather from this head, and the bytes that it would search."""
    text = described.url.strip()
    if re.match(r"(https?|wss?|tcp|udp)(:/(?!/)|:\\|:[^/0-9]|//|://[a-z]+:/)", text, re.IGNORECASE):
        raise ValueError("a scheme comes once, with a colon and two slashes, as in https://a.test")
    url = urlsplit(text if re.match(r"[A-Za-z]+://", text) else f"https://{text}")
    scheme = {"ws": "http", "wss": "https"}.get(url.scheme, url.scheme)
    if scheme not in SCHEMES:
        raise ValueError(f"unknown scheme{suggestion(scheme, SCHEMES)}")
    user, _, authority = url.netloc.rpartition("@")
    match = re.fullmatch(r"(\[.*\]|[^:]*)(?::([^:]*))?", authority)
    if not match or "\\" in user:
        raise ValueError("write SCHEME://HOST[:PORT][/PATH], and an IPv6 address in brackets")
    host = names.normal_host(match[1])
    port = parse_port(match[2]) if match[2] else DEFAULT_PORTS.get(scheme)
    if port is None:
        raise ValueError(f"the port is missing; write {scheme}://HOST:PORT")
    method = (described.method or "GET").upper()
    if scheme not in DEFAULT_PORTS or method == "CONNECT":
        if described.method and method != "CONNECT":
            raise ValueError(f"{scheme}:// has no methods")
        return RequestFacts(scheme, host, port), b""
    if not re.fullmatch("[A-Z-]{1,32}", method):
        raise ValueError(f"{quoted(method)} is not a method; the order is METHOD URL")
    sent = [_header(line) for line in described.headers]
    sent += [("Authorization", f"Basic {user}")] if user else []
    is_chunked = bool(_tokens(sent, "transfer-encoding"))
    connection, protocols = _tokens(sent, "connection"), _tokens(sent, "upgrade")
    # The broker removes hop-by-hop headers, and those that Connection names, before it judges a request.
    removed = {*HOP_BY_HOP, "host", "content-length", *connection}
    sent = [(name, value) for name, value in sent if name.lower() not in removed]
    headers = [(name.lower(), value) for name, value in sent]
    content_type = dict(headers).get("content-type")
    implies_body = content_type is not None or is_chunked
    size = int(implies_body) if described.body_size is None else described.body_size
    upgrades = method == "GET" and not size and "upgrade" in connection
    cookies = [cookie.strip() for name, value in headers if name == "cookie" for cookie in value.split(";")]
    path = url.path or "/"
    request = RequestFacts(
        scheme,
        host,
        port,
        method,
        path,
        url.query,
        body_size=size,
        content_type=content_type,
        headers=headers,
        credentials=presented_in(headers, cookies),
        websocket=scheme != url.scheme or (upgrades and "websocket" in protocols),
    )
    target = f"{path}?{url.query}" if url.query else path
    return request, head_bytes(fsencode(target), [(fsencode(name), fsencode(value)) for name, value in sent])


def _header(line: str) -> tuple[str, str]:
    name, colon, value = line.partition(":")
    if not colon:
        raise ValueError('write a header as "Name: value"')
    return name.strip(), value.strip()


def _tokens(headers: list[tuple[str, str]], wanted: str) -> set[str]:
    values = (value.lower() for name, value in headers if name.lower() == wanted)
    return {token.strip() for value in values for token in value.split(",")}


def _with_declared_size(described: DescribedRequest) -> DescribedRequest:
    """Take the body's size from Content-Length, unless it was given."""
    lengths = _tokens([_header(line) for line in described.headers], "content-length")
    if described.body_size is not None or not lengths:
        return described
    if not re.fullmatch("[0-9]{1,18}", length := ",".join(lengths)):
        raise ValueError("write Content-Length as one number of bytes")
    return described._replace(body_size=int(length))


def _at_address(
    policy: Policy, decision: Decision, request: RequestFacts, address: str, now: float
) -> Decision:
    verdict = reach.address_decision(policy, request.host, address, now)
    if not verdict.allowed:
        return verdict
    is_admitted = decision.rule and guard.may_connect(decision.rule, request.host, address, own=())
    return decision if is_admitted else refused(Reason.ADDRESS_GUARD, decision.rule, decision.capability)


def _lookalike(policy: Policy, host: str) -> Rule | None:
    """Find the rule for the most similar host: its apex or subdomains, a sibling or a near spelling."""
    if names.is_address(host):
        return None
    hosts = {e.destination.host.lstrip("*."): e.rule for e in reversed(policy.index.entries)}
    related = [other for other in hosts if other.split(".")[-2:] == host.split(".")[-2:]]
    close = get_close_matches(host, related or hosts, n=1, cutoff=0 if related else 0.85)
    return hosts[close[0]] if close else None


def _enforcer(policy: Policy, request: RequestFacts, now: float) -> Literal["broker", "kernel"]:
    is_brokered = request.scheme != "udp" and reach.is_inspected(policy, request.host, request.port, now)
    return "broker" if is_brokered else "kernel"
