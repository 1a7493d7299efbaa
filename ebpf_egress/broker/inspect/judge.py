"""The verdict on a request, whether it came by HTTP/1.1, HTTP/2 or /v1/fetch. No I/O.

`decide()` rules on the head. This gathers its facts, says how much of the body must be seen first, and
tries that against each rule that would permit the request.
"""

from enum import IntEnum
from typing import Any, NamedTuple

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import (
    METHOD_OVERRIDES,
    PATH_OVERRIDES,
    Headers,
    Refused,
    Request,
    Response,
)
from ebpf_egress.broker.inspect.codings import decoded
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.capabilities import (
    DOWNLOAD,
    READ,
    READ_METHODS,
    UPLOAD,
    media_type,
    needed_by_request,
    needed_by_response,
)
from ebpf_egress.policy.credentials import CREDENTIAL_HEADERS, presented_in
from ebpf_egress.policy.decide import verdict as rules
from ebpf_egress.policy.decide.reach import admits
from ebpf_egress.policy.decide.verdict import Decision, allowed_by, refused
from ebpf_egress.policy.effective import PayloadClass, Policy, Rule
from ebpf_egress.policy.matchers.payload import holds_file, objection
from ebpf_egress.policy.names import is_address
from ebpf_egress.policy.payloads import BUILT_IN

_NEVER_OBSERVED = (Reason.HOST_DENIED, Reason.ADDRESS_GUARD)
_BODYLESS_CLASSES = ("none", "identifier-only")


class BufferMode(IntEnum):
    """How much of the body must be held before the verdict is final."""

    NOTHING = 0
    START = 1
    WHOLE = 2


class Verdict(NamedTuple):
    decision: Decision
    facts: rules.Request
    buffering: BufferMode = BufferMode.NOTHING


class Judge:
    def __init__(self, policy: Policy, observe: bool) -> None:
        self.policy = policy
        self._observe = observe
        self._repeated: dict[tuple[object, ...], Verdict] = {}

    def passes(self, decision: Decision) -> bool:
        return decision.allowed or (self._observe and decision.reason not in _NEVER_OBSERVED)

    def fields(self, decision: Decision) -> dict[str, Any]:
        fields = decision.fields()
        if not decision.allowed and self.passes(decision):
            fields.update(decision="allow", would_deny=True)
        return fields

    def head(self, request: Request, foreign_cookies: list[str], now: float) -> Verdict:
        """A bodyless request that is repeated, as in polling, keeps its verdict while its rule lives."""
        if request.length != 0 or request.websocket or request.payload_class is not None or foreign_cookies:
            return self._head(request, foreign_cookies, now)
        key = (request.scheme, request.host, request.port, request.method, request.target, *request.headers)
        verdict = self._repeated.get(key)
        if verdict and verdict.decision.rule and verdict.decision.rule.live(now):
            return verdict
        verdict = self._head(request, foreign_cookies, now)
        if verdict.decision.allowed and len(request.headers) <= limits.REPEATED_HEADERS:
            if len(self._repeated) >= limits.REPEATED_VERDICTS:
                self._repeated.clear()
            self._repeated[key] = verdict
        return verdict

    def _head(self, request: Request, foreign_cookies: list[str], now: float) -> Verdict:
        facts = _facts(request, foreign_cookies)
        verdict = self._rule_on(request, facts, now)
        if request.length == 0 or verdict.buffering is BufferMode.WHOLE:
            return verdict
        rule = verdict.decision.rule
        if rule:
            look = request.is_multipart or (UPLOAD not in rule.capabilities and not _is_framed(facts))
        else:
            # The body may yet turn out to be a file, or to be empty.
            look = (request.length is None and request.method in READ_METHODS) or (
                rules.decide(self.policy, _with_file(request, facts), now).allowed
            )
        return verdict._replace(buffering=BufferMode.START) if look else verdict

    def start(self, request: Request, facts: rules.Request, start: bytes, now: float) -> Verdict:
        if b"content-encoding" not in request.fields and holds_file(start, multipart=request.is_multipart):
            facts = _with_file(request, facts)
        return self._rule_on(request, facts, now)

    def ceiling(self, facts: rules.Request, now: float) -> int:
        """The most of a body that it is worth holding."""
        sizes = [rule.payload.max_bytes for rule in rules.candidates(self.policy, facts, now)]
        most = max((limits.HELD_BODY_BYTES if size is None else size for size in sizes), default=0)
        return min(most, limits.HELD_BODY_BYTES)

    def whole(
        self,
        request: Request,
        first: Verdict,
        body: bytes | None,
        trailers: Headers,
        values: list[bytes],
        now: float,
    ) -> Verdict:
        """`body` is None if it outgrew the ceiling. `values` are the run's credentials."""
        facts = first.facts
        plain, trouble = b"", Reason.PAYLOAD_TOO_LARGE if body is None else None
        if body is not None:
            try:
                plain = _decoded(request, body, self.ceiling(facts, now))
            except Refused as unreadable:
                trouble = unreadable.reason
            if not _is_framed(facts) and holds_file(plain, multipart=request.is_multipart):
                facts = _with_file(request, facts)
        decision = rules.decide(self.policy, facts, now)
        denial = None
        for rule in rules.candidates(self.policy, facts, now):
            reason = self._objection(rule, request, facts, now)
            if not reason and _needs_whole(rule, request, facts):
                beside = _beside(request, trailers) + (body if body and body is not plain else b"")
                classes = [rule.payload, *self._claimed(request)]
                reason = trouble or next(
                    filter(None, (objection(c, plain, beside, values) for c in classes)), None
                )
            if not reason:
                return Verdict(allowed_by(rule, decision.capability), facts)
            denial = denial or refused(reason, rule, decision.capability)
        return Verdict(denial or decision, facts)

    def response(self, verdict: Verdict, response: Response, now: float) -> Decision | None:
        """None unless the response is a file transfer."""
        kind, disposition = response.fields.get(b"content-type"), response.fields.get(b"content-disposition")
        if response.bodyless or not needed_by_response(_text(kind), _text(disposition)):
            return None
        rule = verdict.decision.rule
        if rule is None or DOWNLOAD in rule.capabilities:
            return verdict.decision
        others = rules.candidates(self.policy, verdict.facts, now)
        if any(DOWNLOAD in other.capabilities and _as_good(other, rule) for other in others):
            return verdict.decision
        return refused(Reason.CAPABILITY_NOT_ALLOWED, rule, DOWNLOAD)

    def choices(self, request: Request, verdict: Verdict, now: float) -> list[Decision]:
        """The decision, then those of wider rules that need no closer look. They admit other addresses."""
        decision, facts = verdict.decision, verdict.facts
        wider = [
            allowed_by(other, decision.capability)
            for other in rules.candidates(self.policy, facts, now)
            if decision.rule
            and other.networks != decision.rule.networks
            and not self._objection(other, request, facts, now)
            and (other.payload.name == decision.rule.payload.name or not _needs_whole(other, request, facts))
            and (
                request.length == 0
                or UPLOAD in other.capabilities
                or UPLOAD not in decision.rule.capabilities
            )
        ]
        return [decision, *wider]

    def again(self, verdict: Verdict, downloads: bool, now: float) -> Decision:
        """For a request under way, after the policy has changed or a rule has expired."""
        rule = verdict.decision.rule
        if rule is None:
            return verdict.decision
        others = rules.candidates(self.policy, verdict.facts, now)
        for other in sorted(others, key=lambda other: other.id != rule.id):
            if _as_good(other, rule) and (DOWNLOAD in other.capabilities or not downloads):
                return allowed_by(other, verdict.decision.capability)
        reason = Reason.RULE_DROPPED if rule.live(now) else Reason.RULE_EXPIRED
        return refused(reason, rule, verdict.decision.capability)

    def _rule_on(self, request: Request, facts: rules.Request, now: float) -> Verdict:
        decision = rules.decide(self.policy, facts, now)
        rule = decision.rule
        if rule and (_needs_whole(rule, request, facts) or self._objection(rule, request, facts, now)):
            return Verdict(decision, facts, BufferMode.WHOLE)
        return Verdict(decision, facts)

    def _objection(self, rule: Rule, request: Request, facts: rules.Request, now: float) -> Reason | None:
        """What `decide()` cannot know from a head."""
        if request.payload_class is not None:
            claimed = self._claimed(request)
            if not claimed or not _within(claimed[0], rule.payload):
                return Reason.PAYLOAD_NOT_ALLOWED
            if reason := claimed[0].refusal(facts):
                return reason
        if rule.opaque:
            return None
        if request.websocket and rule.payload.name != "any":
            return Reason.PAYLOAD_NOT_ALLOWED
        if request.method == "TRACE" and rule.credential and rule.credential.name:
            return Reason.METHOD_NOT_ALLOWED  # The answer would hand the credential to the agent.
        for name, value in facts.headers:
            name = name.replace("_", "-")
            if name in PATH_OVERRIDES and any(destination.path for destination in rule.destinations):
                return Reason.PATH_AMBIGUOUS
            if name in METHOD_OVERRIDES:
                overridden = facts._replace(method=value.strip().upper(), capabilities=frozenset())
                if rule not in rules.candidates(self.policy, overridden, now):
                    return Reason.METHOD_NOT_ALLOWED
        return None

    def _claimed(self, request: Request) -> list[PayloadClass]:
        name = request.payload_class or ""
        claimed = BUILT_IN.get(name) or self.policy.payload_classes.get(name)
        return [claimed] if claimed else []


def guard_admits(rule: Rule, host: str, address: str) -> bool:
    """`decide()` has guarded a host that is itself an address."""
    return is_address(host) or admits(rule, address)


def _facts(request: Request, foreign_cookies: list[str]) -> rules.Request:
    path, _, query = request.target.decode("ascii", "surrogateescape").partition("?")
    headers = [
        (name.decode().lower(), value.decode("ascii", "surrogateescape")) for name, value in request.headers
    ]
    content_type = _text(request.fields.get(b"content-type"))
    needs = needed_by_request(
        request.method,
        path,
        has_body=request.length != 0,
        content_type=content_type,
        upgrade=request.websocket,
    )
    return rules.Request(
        request.scheme,
        request.host,
        request.port,
        request.method,
        path,
        query,
        needs,
        request.length,
        content_type,
        headers,
        presented_in(headers, foreign_cookies),
    )


def _with_file(request: Request, facts: rules.Request) -> rules.Request:
    needs = needed_by_request(
        request.method, facts.path or "/", has_body=True, content_type=facts.content_type, has_file=True
    )
    return facts._replace(capabilities=needs)


def _needs_whole(rule: Rule, request: Request, facts: rules.Request) -> bool:
    payload = rule.payload
    if payload.forbid or request.payload_class not in (None, "any"):
        return True
    if request.length == 0:
        return False
    is_packed = b"content-encoding" in request.fields
    if payload.reads_body or (payload.max_bytes is not None and is_packed):
        return True
    if payload.max_bytes is not None and request.length is None and not _is_framed(facts):
        return payload.max_bytes <= limits.HELD_BODY_BYTES
    return UPLOAD not in rule.capabilities and not _is_framed(facts) and (is_packed or request.is_multipart)


def _decoded(request: Request, body: bytes, ceiling: int) -> bytes:
    if request.fields.get(b"grpc-encoding", b"identity") != b"identity":
        raise Refused(Reason.PAYLOAD_UNREADABLE)
    return decoded(body, request.fields.get(b"content-encoding", b""), ceiling)


def _beside(request: Request, trailers: Headers) -> bytes:
    """The head and trailers, less the credentials and cookies, which `decide()` has accepted."""
    headers = [h for h in request.headers if h[0].decode().lower() not in CREDENTIAL_HEADERS | {"cookie"}]
    return b"\n".join([request.target, *map(b" ".join, headers + trailers), b""])


def _is_framed(facts: rules.Request) -> bool:
    """gRPC and git's fetch are binary but are no files, and a gRPC stream may wait for its answers."""
    is_fetch = facts.method == "POST" and facts.capabilities == {READ}
    return is_fetch or media_type(facts.content_type).startswith("application/grpc")


def _within(claimed: PayloadClass, allowed: PayloadClass) -> bool:
    if claimed.name in _BODYLESS_CLASSES and allowed.name != "none":
        return True
    return allowed.name in ("any", claimed.name)


def _as_good(other: Rule, rule: Rule) -> bool:
    """Would `other` have let pass, with the same credential, whatever `rule` did?"""
    injected = [r.credential if r.credential and r.credential.name else None for r in (rule, other)]
    reaches = set(rule.networks) <= set(other.networks)
    return other.payload.name in ("any", rule.payload.name) and injected[0] == injected[1] and reaches


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode("latin-1")
