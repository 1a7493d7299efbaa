"""The verdict on a request that a person describes, with enough around it to act on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from difflib import get_close_matches
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ebpf_egress.config.sources import quoted, refusal, suggestion
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy import names
from ebpf_egress.policy.capabilities import CAPABILITIES, DOWNLOAD, READ_METHODS, needed_by_request
from ebpf_egress.policy.credentials import presented_in
from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.verdict import Decision, Request, decide, refused
from ebpf_egress.policy.destinations import DEFAULT_PORTS, SCHEMES, parse_port
from ebpf_egress.policy.effective import Policy, Rule
from ebpf_egress.policy.review.compare import permits
from ebpf_egress.policy.stored import timestamp

_BODIES = (
    "application/x-git-upload-pack-request",
    "application/x-www-form-urlencoded",
    "application/octet-stream",
)


class Question(NamedTuple):
    url: str
    method: str | None = None
    headers: Sequence[str] = ()  # "Name: value"
    body_size: int | None = None
    download: bool = False
    address: str | None = None  # what the host resolves to


class Revision(NamedTuple):
    since: float
    policy: Policy


def explain(policy: Policy, question: Question, now: float) -> dict[str, Any]:
    try:
        requests = _requests(question)
    except ValueError as error:
        raise refusal(f"{quoted(question.url)}: {error}") from None
    decisions = [decide(policy, request, now) for request in requests]
    decision = next((decision for decision in decisions if decision.allowed), decisions[0])
    request = requests[0]
    if decision.rule and question.address:
        decision = _at_address(policy, decision, request, question.address, now)
    if decision.reason is Reason.HOST_NOT_ALLOWED:
        decision = decision._replace(nearest_rule=_lookalike(policy, request.host))
    about = decision.rule or decision.nearest_rule
    return decision.fields() | {
        "agent": policy.agent,
        "destination": {"scheme": request.scheme, "host": request.host, "port": request.port},
        "method": request.method,
        "path": request.path,
        "at": timestamp(round(now, 3)),
        "enforced_by": _enforcer(policy, request, now) if decision.allowed else None,
        "policy_hash": policy.hash,
        **_details(about),
    }


def explain_run(history: Sequence[Revision], question: Question, at: float | None) -> dict[str, Any]:
    """At one moment of a run; or, with none, whether the run could have done it at any time."""
    if at is not None:
        in_force = [revision for revision in history if revision.since <= at] or history[:1]
        return explain(in_force[-1].policy, question, at)
    answers = [explain(policy, question, since) for since, policy in history]
    return next((answer for answer in answers if answer["decision"] == "allow"), answers[-1])


def revisions(events: Iterable[Mapping[str, Any]]) -> list[Revision]:
    """A run's policy at its start and after each narrowing and widening, from its audit events."""
    return [
        Revision(datetime.fromisoformat(event["ts"]).timestamp(), Policy.from_json(event["policy"]))
        for event in events
        if event.get("policy")
    ]


def _requests(question: Question) -> list[Request]:
    """A write whose body is not described stands for a write with any kind of body."""
    request = _request(question)
    if request.method is None:
        return [request]
    requests = [request]
    if request.method not in READ_METHODS and request.content_type is None and question.body_size is None:
        requests += [request._replace(body_size=1, content_type=kind) for kind in _BODIES]
    upgrade = "upgrade" in dict(request.headers)
    return [
        one._replace(
            capabilities=needed_by_request(
                request.method,
                one.path or "/",
                has_body=one.has_body,
                content_type=one.content_type,
                upgrade=upgrade,
            )
            | ({DOWNLOAD} if question.download else set())
        )
        for one in requests
    ]


def _request(question: Question) -> Request:
    text = question.url.strip()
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
    method = (question.method or "GET").upper()
    if scheme not in DEFAULT_PORTS or method == "CONNECT":
        if question.method and method != "CONNECT":
            raise ValueError(f"{scheme}:// has no methods")
        return Request(scheme, host, port)
    if not re.fullmatch("[A-Z-]{1,32}", method):
        raise ValueError(f"{quoted(method)} is not a method; the order is METHOD URL")
    headers = [_header(line) for line in question.headers]
    headers += [("authorization", f"Basic {user}")] if user else []
    headers += [("upgrade", "websocket")] if scheme != url.scheme else []
    content_type = dict(headers).get("content-type")
    size = int(content_type is not None) if question.body_size is None else question.body_size
    cookies = [cookie.strip() for name, value in headers if name == "cookie" for cookie in value.split(";")]
    return Request(
        scheme,
        host,
        port,
        method,
        url.path or "/",
        url.query,
        body_size=size,
        content_type=content_type,
        headers=headers,
        credentials=presented_in(headers, cookies),
    )


def _header(line: str) -> tuple[str, str]:
    name, colon, value = line.partition(":")
    if not colon:
        raise ValueError('write a header as "Name: value"')
    return name.strip().lower(), value.strip()


def _at_address(policy: Policy, decision: Decision, request: Request, address: str, now: float) -> Decision:
    verdict = reach.address_decision(policy, request.host, address, now)
    if not verdict.allowed:
        return verdict
    is_admitted = decision.rule and (names.is_address(request.host) or reach.admits(decision.rule, address))
    return decision if is_admitted else refused(Reason.ADDRESS_GUARD, decision.rule, decision.capability)


def _lookalike(policy: Policy, host: str) -> Rule | None:
    """The rule for the most similar host: its apex or subdomains, a sibling or a near spelling."""
    if names.is_address(host):
        return None
    hosts = {e.destination.host.lstrip("*."): e.rule for e in reversed(policy.index.entries)}
    related = [other for other in hosts if other.split(".")[-2:] == host.split(".")[-2:]]
    close = get_close_matches(host, related or hosts, n=1, cutoff=0 if related else 0.85)
    return hosts[close[0]] if close else None


def _enforcer(policy: Policy, request: Request, now: float) -> str:
    is_brokered = request.scheme != "udp" and reach.is_inspected(policy, request.host, request.port, now)
    return "broker" if is_brokered else "kernel"


def _details(rule: Rule | None) -> dict[str, Any]:
    if rule is None:
        return {}
    return {
        "rule_destinations": list(map(str, rule.destinations)),
        "rule_permits": permits(rule),
        "rule_capabilities": [capability for capability in CAPABILITIES if capability in rule.capabilities],
        "credential": str(rule.credential) if rule.credential else None,
        "purpose": rule.purpose,
        "requested_by": rule.requested_by,
        "expires_at": None if rule.expires_at is None else timestamp(rule.expires_at),
        "defined_at": str(rule.place) or None,
    }
