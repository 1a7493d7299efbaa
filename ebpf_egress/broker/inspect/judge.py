"""Gives the verdict on a request, whether it came by HTTP/1.1, HTTP/2 or /v1/fetch. It does no I/O.

`decide()` makes every check of the head. This module gathers the facts for it, works out how much of the
body must be seen first, and hands that body to the matchers of each rule that would permit the request.
"""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import Headers, Refused, RequestHead, ResponseHead
from ebpf_egress.broker.inspect.codings import decoded
from ebpf_egress.broker.inspect.listings import ListingFilter
from ebpf_egress.broker.inspect.rewrite import Redaction, redact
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
from ebpf_egress.policy.credentials import presented_in
from ebpf_egress.policy.decide.urls import UrlMatcher
from ebpf_egress.policy.decide.verdict import (
    Decision,
    allowed_instead,
    candidates,
    decide,
    decide_content,
    face_value_candidates,
    matcher_for,
    refused,
)
from ebpf_egress.policy.denial_details import content_detail
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.matchers import git, mcp, operations
from ebpf_egress.policy.matchers.files import holds_file
from ebpf_egress.policy.matchers.protocol import RequestContent, head_bytes
from ebpf_egress.policy.request import RequestFacts
from ebpf_egress.policy.rules import Rule

_ENFORCED_IN_OBSERVE_MODE = (Reason.HOST_DENIED, Reason.ADDRESS_GUARD)
_PATH_FIELD = RequestFacts._fields.index("path")  # The query follows it.


class BufferMode(IntEnum):
    """How much of the body must be held before the verdict is final."""

    NOTHING = 0
    START = 1
    WHOLE = 2
    COMMANDS = 3  # A git push is held only up to its packfile.


class Verdict(NamedTuple):
    decision: Decision
    facts: RequestFacts
    buffering: BufferMode = BufferMode.NOTHING
    matcher: operations.OperationMatcher | None = None
    """This must read the body's operations before the verdict is final."""
    redaction: Redaction | None = None


class _LikeRequests:
    """These requests have no body, and differ only in their paths and queries."""

    def __init__(self, facts: RequestFacts, urls: UrlMatcher) -> None:
        self.urls = urls
        self.verdicts: dict[object, Verdict] = {}
        fields: tuple[object, ...] = facts
        self._before, self._after = fields[:_PATH_FIELD], fields[_PATH_FIELD + 2 :]

    def facts_at(self, target: bytes) -> RequestFacts:
        path, query = _path_and_query(target)
        return tuple.__new__(RequestFacts, (*self._before, path, query, *self._after))


class Judge:
    """Judges the requests of one run under one revision of its policy."""

    def __init__(self, policy: Policy, observe: bool) -> None:
        self.policy = policy
        self._observe = observe
        self._repeated: dict[object, _LikeRequests] = {}
        self._kept = 0

    def passes(self, decision: Decision) -> bool:
        """Say whether the request may go on: it is allowed, or observe mode lets its denial pass."""
        return decision.allowed or (self._observe and decision.reason not in _ENFORCED_IN_OBSERVE_MODE)

    def head(self, request: RequestHead, foreign_cookies: list[str], now: float) -> Verdict:
        """Judge a head. With no body, its verdict is kept for others with these headers and a like URL."""
        has_more = request.length != 0 or request.websocket or request.payload_class is not None
        if has_more or foreign_cookies or len(request.headers) > limits.REPEATED_HEADERS:
            return self._head(request, foreign_cookies, now)
        like = self._like(request)
        facts = like.facts_at(request.target)
        signature = like.urls.signature(facts.path or "", facts)
        key = request.target if signature is None else tuple(signature)
        verdict = like.verdicts.get(key)
        if verdict and (rule := verdict.decision.rule) and rule.live(now):
            return verdict if signature is None else Verdict(verdict.decision, facts, verdict.buffering)
        verdict = self._head(request, foreign_cookies, now)
        if verdict.decision.allowed and not verdict.decision.passed_over:  # That rule might expire first.
            if self._kept >= limits.REPEATED_VERDICTS:
                self._forget()
            like.verdicts[key] = verdict
            self._kept += 1
        return verdict

    def _like(self, request: RequestHead) -> _LikeRequests:
        key = (request.scheme, request.host, request.port, request.method, tuple(request.headers))
        if (like := self._repeated.get(key)) is None:
            if len(self._repeated) >= limits.REPEATED_VERDICTS:
                self._forget()
            urls = UrlMatcher(self.policy.index, request.host, request.port)
            like = self._repeated[key] = _LikeRequests(_facts(request, []), urls)
        return like

    def _forget(self) -> None:
        self._repeated.clear()
        self._kept = 0

    def _head(self, request: RequestHead, foreign_cookies: list[str], now: float) -> Verdict:
        facts = _facts(request, foreign_cookies)
        matcher = matcher_for(self.policy, facts) if self.policy.has_matchers else None
        if self._observe and not matcher and not decide(self.policy, facts, now).allowed:
            matcher = operations.recognised(facts)
        if matcher is None:
            return self._after_operations(request, facts, now)
        if in_head := matcher.in_head(facts):
            return self.with_operations(request, facts, in_head, now)
        unread = facts._replace(operations=None)
        decision = decide(self.policy, unread, now)
        if request.length != 0 and not self.passes(decision):
            return Verdict(decision, facts)
        return Verdict(
            decision, unread, BufferMode.COMMANDS if git.is_push(facts) else BufferMode.WHOLE, matcher
        )

    def with_operations(
        self, request: RequestHead, facts: RequestFacts, found: tuple[str, ...], now: float
    ) -> Verdict:
        """Judge a head again, now that the request's operations are known."""
        return self._after_operations(request, facts._replace(operations=found), now)

    def _after_operations(self, request: RequestHead, facts: RequestFacts, now: float) -> Verdict:
        verdict = self._decide(request, facts, now)
        if request.length == 0 or verdict.buffering is BufferMode.WHOLE:
            return verdict
        rule = verdict.decision.rule
        if rule:
            look = request.is_multipart or (UPLOAD not in rule.capabilities and not _is_framed(facts))
        else:
            # The body may yet turn out to be empty, or to be a file.
            as_file = decide(self.policy, _with_file(request, facts), now)
            may_be_empty = request.length is None and request.method in READ_METHODS
            look = may_be_empty or as_file.allowed or as_file.passed_over is not None
        return verdict._replace(buffering=BufferMode.START) if look else verdict

    def start(self, request: RequestHead, facts: RequestFacts, start: bytes, now: float) -> Verdict:
        """Judge a request again, now that the start of its body shows whether it is a file."""
        if b"content-encoding" not in request.fields and holds_file(start, multipart=request.is_multipart):
            facts = _with_file(request, facts)
        return self._decide(request, facts, now)

    def ceiling(self, facts: RequestFacts, now: float) -> int:
        """Return the size past which no rule could permit a held body."""
        sizes = [rule.payload.max_bytes for rule in face_value_candidates(self.policy, facts, now)]
        most = max((limits.HELD_BODY_BYTES if size is None else size for size in sizes), default=0)
        if facts.operations is None and not sizes:  # Observe mode reads the operations for the log.
            return limits.HELD_BODY_BYTES
        return min(most, limits.HELD_BODY_BYTES)

    def whole(
        self,
        request: RequestHead,
        first: Verdict,
        body: bytes | None,
        trailers: Headers,
        values: list[bytes],
        now: float,
    ) -> Verdict:
        """Judge a whole request. `body` is None if it outgrew the ceiling. `values` are the credentials."""
        facts = first.facts
        plain, unreadable = b"", Reason.PAYLOAD_TOO_LARGE if body is None else None
        if body is not None:
            try:
                plain = _decoded(request, body, self.ceiling(facts, now))
            except Refused as error:
                unreadable = error.reason
            if not _is_framed(facts) and holds_file(plain, multipart=request.is_multipart):
                facts = _with_file(request, facts)
        if first.matcher:
            too_much = operations.unreadable(unreadable.slug) if unreadable else None
            facts = facts._replace(operations=too_much or operations.read(first.matcher, facts, plain))
        claimed = self.policy.payload_class(facts.claimed_payload_class or "any")
        redaction: Redaction | None = None

        def refusal(rule: Rule) -> Reason | None:
            nonlocal redaction
            redaction = None
            if not _needs_whole(rule, request, facts):
                return None
            if unreadable:
                return unreadable
            compressed = body if body and body is not plain else b""
            other_bytes = head_bytes(request.target, request.headers, trailers) + compressed
            content = RequestContent(facts, plain, other_bytes, values)
            reason = content_refusal(rule, content)
            if reason is not Reason.SECRET_IN_PAYLOAD or not rule.payload.redact:
                return reason
            redaction = redact(request, plain, values, head_too=not rule.operations)
            if redaction is None:
                return reason
            other_bytes = head_bytes(redaction.target, redaction.headers, trailers)
            if redaction.body is None:
                return content_refusal(rule, content._replace(other_bytes=other_bytes + compressed))
            if (
                rule.operations
                and operations.read(rule.operations, facts, redaction.body) != facts.operations
            ):
                return reason  # A mask must not change what the message asks for.
            return content_refusal(rule, content._replace(body=redaction.body, other_bytes=other_bytes))

        def content_refusal(rule: Rule, content: RequestContent) -> Reason | None:
            return rule.payload.content_refusal(content) or (
                claimed.content_refusal(content) if claimed else None
            )

        decision = decide_content(self.policy, facts, refusal, now)
        if not decision.allowed and not decision.detail:
            content = RequestContent(facts, plain, b"", values)
            decision = decision._replace(
                detail=content_detail(decision.reason, decision.nearest_rule, content)
            )
        return Verdict(decision, facts, redaction=redaction if decision.allowed else None)

    def listing_filter(self, verdict: Verdict, now: float) -> ListingFilter | None:
        """Return the filter for a response that may list an MCP server's tools, resources or prompts."""
        rule, facts = verdict.decision.rule, verdict.facts
        may_list = any(name in mcp.LISTINGS or name == mcp.STREAM for name in facts.operations or ())
        if not may_list or self._observe or rule is None or rule.operations is None:
            return None
        matchers = (other.operations for other in (rule, *candidates(self.policy, facts, now)))
        return ListingFilter([matcher for matcher in matchers if isinstance(matcher, mcp.McpAccess)])

    def response(self, verdict: Verdict, response: ResponseHead, now: float) -> Decision | None:
        """Judge a response that is a file transfer. Return None for any other."""
        fields = response.fields
        if response.bodyless or not _is_download(
            fields.get(b"content-type"), fields.get(b"content-disposition")
        ):
            return None
        rule = verdict.decision.rule
        if rule is None or DOWNLOAD in rule.capabilities:
            return verdict.decision
        others = candidates(self.policy, verdict.facts, now)
        if any(DOWNLOAD in other.capabilities and _can_replace(other, rule) for other in others):
            return verdict.decision
        return refused(Reason.CAPABILITY_NOT_ALLOWED, rule, DOWNLOAD)

    def choices(self, request: RequestHead, verdict: Verdict, now: float) -> list[Decision]:
        """Return the decision, then one for each rule with other `networks` that needs no further check."""
        decision, facts = verdict.decision, verdict.facts
        wider = [
            allowed_instead(other, facts, decision)
            for other in candidates(self.policy, facts, now)
            if decision.rule
            and other.networks != decision.rule.networks
            and set(other.then_drop) <= set(decision.rule.then_drop)
            and (other.payload.name == decision.rule.payload.name or not _needs_whole(other, request, facts))
            and (
                request.length == 0
                or UPLOAD in other.capabilities
                or UPLOAD not in decision.rule.capabilities
            )
        ]
        return [decision, *wider]

    def again(self, verdict: Verdict, downloads: bool, now: float) -> Decision:
        """Judge a request that is under way again, after the policy has changed or a rule has expired."""
        rule = verdict.decision.rule
        if rule is None:
            return verdict.decision
        others = candidates(self.policy, verdict.facts, now)
        for other in sorted(others, key=lambda other: other.id != rule.id):
            if _can_replace(other, rule) and (DOWNLOAD in other.capabilities or not downloads):
                return allowed_instead(other, verdict.facts, verdict.decision)
        reason = Reason.RULE_DROPPED if rule.live(now) else Reason.RULE_EXPIRED
        return refused(reason, rule, verdict.decision.capability)

    def _decide(self, request: RequestHead, facts: RequestFacts, now: float) -> Verdict:
        decision = decide(self.policy, facts, now)
        rule = decision.rule
        # If a rule was passed over, the body decides too: it may be a file, which other rules permit.
        if decision.passed_over or (rule and _needs_whole(rule, request, facts)):
            return Verdict(decision, facts, BufferMode.WHOLE)
        return Verdict(decision, facts)


def _path_and_query(target: bytes) -> tuple[str, str]:
    path, _, query = target.decode("ascii", "surrogateescape").partition("?")
    return path, query


def _facts(request: RequestHead, foreign_cookies: list[str]) -> RequestFacts:
    path, query = _path_and_query(request.target)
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
    return RequestFacts(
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
        request.websocket,
        request.payload_class,
    )


def _with_file(request: RequestHead, facts: RequestFacts) -> RequestFacts:
    needs = needed_by_request(
        request.method, facts.path or "/", has_body=True, content_type=facts.content_type, has_file=True
    )
    return facts._replace(capabilities=needs)


def _needs_whole(rule: Rule, request: RequestHead, facts: RequestFacts) -> bool:
    """Say whether this rule can permit the request only once all of it has been seen."""
    payload = rule.payload
    if payload.reads_head or request.payload_class not in (None, "any"):
        return True
    if request.length == 0:
        return False
    if rule.credential and rule.credential.signs_body and b"x-amz-content-sha256" not in request.fields:
        return True
    is_compressed = b"content-encoding" in request.fields
    if payload.reads_body or (payload.max_bytes is not None and is_compressed):
        return True
    if payload.max_bytes is not None and request.length is None and not _is_framed(facts):
        return payload.max_bytes <= limits.HELD_BODY_BYTES
    return (
        UPLOAD not in rule.capabilities and not _is_framed(facts) and (is_compressed or request.is_multipart)
    )


def _decoded(request: RequestHead, body: bytes, ceiling: int) -> bytes:
    if request.fields.get(b"grpc-encoding", b"identity") != b"identity":
        raise Refused(Reason.PAYLOAD_UNREADABLE)
    return decoded(body, request.fields.get(b"content-encoding", b""), ceiling)


def _is_framed(facts: RequestFacts) -> bool:
    """Recognise gRPC and git's fetch. They are binary but not files, and gRPC may wait for an answer."""
    is_fetch = facts.method == "POST" and facts.capabilities == {READ}
    return is_fetch or media_type(facts.content_type).startswith("application/grpc")


def _can_replace(other: Rule, rule: Rule) -> bool:
    """Say whether `other` permits every body and address that `rule` does, with the same credential."""
    injected = [r.credential if r.credential and r.credential.name else None for r in (rule, other)]
    reaches = set(rule.networks) <= set(other.networks) and set(other.then_drop) <= set(rule.then_drop)
    return other.payload.name in ("any", rule.payload.name) and injected[0] == injected[1] and reaches


@lru_cache(maxsize=32)
def _is_download(content_type: bytes | None, disposition: bytes | None) -> bool:
    return bool(needed_by_response(_text(content_type), _text(disposition)))


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode("latin-1")
