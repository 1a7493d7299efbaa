"""Payload classes, which say what a request may carry."""

from dataclasses import dataclass, field
from functools import cached_property

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.capabilities import media_type
from ebpf_egress.policy.credentials import CREDENTIAL_HEADERS
from ebpf_egress.policy.matchers.protocol import BodyMatcher, RequestContent
from ebpf_egress.policy.matchers.schema import JsonSchema, SchemaMatcher
from ebpf_egress.policy.matchers.secrets import SecretsMatcher
from ebpf_egress.policy.matchers.size import SizeMatcher
from ebpf_egress.policy.request import RequestFacts

# These bound `identifier-only` and `none`, in characters as sent. An identifier has room for "sha512-" or
# "sha256:" and 64 hex digits.
MAX_IDENTIFIER = 80
MAX_SEGMENTS = 16
MAX_PARAMETERS = 16
MAX_TARGET = 512
MAX_HEADER = 256
MAX_HEADERS = 2048
MAX_CREDENTIALS = 8192

# Each word that `forbid` accepts has its matcher here.
FORBIDDABLE: dict[str, BodyMatcher] = {"secrets": SecretsMatcher()}
BODYLESS = ("none", "identifier-only")


@dataclass(frozen=True)
class PayloadClass:
    name: str
    max_bytes: int | None = None
    content_types: tuple[str, ...] | None = None
    """The media types are in lower case, and "text/*" stands for any text."""
    json_schema: JsonSchema | None = field(default=None, hash=False)
    forbid: tuple[str, ...] = ()
    redact: tuple[str, ...] = ()
    """The broker masks these before the matchers run. What it could not mask is then refused."""

    @cached_property
    def matchers(self) -> tuple[BodyMatcher, ...]:
        """The checks of a request's content, in the order in which they run."""
        matchers: list[BodyMatcher] = [] if self.max_bytes is None else [SizeMatcher(self.max_bytes)]
        matchers += (FORBIDDABLE[word] for word in {*self.forbid, *self.redact})
        if self.json_schema is not None:
            matchers.append(SchemaMatcher(self.json_schema))
        return tuple(matchers)

    @cached_property
    def reads_head(self) -> bool:
        """This is true if a matcher must also see a request that has no body."""
        return any(matcher.reads_head for matcher in self.matchers)

    @cached_property
    def reads_body(self) -> bool:
        """This is true if the broker must see the whole body before it sends any of it."""
        return any(matcher.reads_body for matcher in self.matchers)

    def accepts_type(self, kind: str) -> bool:
        allowed = self.content_types
        return allowed is None or kind in allowed or f"{kind.partition('/')[0]}/*" in allowed

    def may_be_claimed_under(self, allowed: "PayloadClass") -> bool:
        """Say whether a caller may claim this class for a request whose rule has the class `allowed`."""
        return allowed.name in ("any", self.name) or (self.name in BODYLESS and allowed.name != "none")

    def content_refusal(self, content: RequestContent) -> Reason | None:
        """Return the reason of the first matcher that refuses the request's content."""
        return next(filter(None, (matcher.refusal(content) for matcher in self.matchers)), None)

    def head_refusal(self, request: RequestFacts) -> Reason | None:
        """Check the lengths in the head, and the type and size that it declares for the body."""
        if self.name in BODYLESS:
            too_much = request.has_body or (self.name == "none" and request.query)
            return Reason.PAYLOAD_NOT_ALLOWED if too_much or not _only_identifiers(request) else None
        if request.has_body:
            if not self.accepts_type(media_type(request.content_type)):
                return Reason.CONTENT_TYPE_NOT_ALLOWED
            if self.max_bytes is not None and (request.body_size or 1) > self.max_bytes:
                return Reason.PAYLOAD_TOO_LARGE
        return None


BUILT_IN = {
    "any": PayloadClass("any"),
    "identifier-only": PayloadClass("identifier-only", max_bytes=0),
    "none": PayloadClass("none", max_bytes=0),
}


def _only_identifiers(request: RequestFacts) -> bool:
    path = request.path or "/"
    if len(path) + len(request.query) > MAX_TARGET:
        return False
    segments, parameters = path[1:].split("/"), request.query.split("&")
    if len(segments) > MAX_SEGMENTS or len(parameters) > MAX_PARAMETERS:
        return False
    words = segments + [word for parameter in parameters for word in parameter.split("=", 1)]
    if max(map(len, words)) > MAX_IDENTIFIER:
        return False
    plain = secret = 0
    for name, value in request.headers:
        size = len(name) + len(value)
        if name == "cookie" or name in CREDENTIAL_HEADERS:
            secret += size
        elif size > MAX_HEADER:
            return False
        else:
            plain += size
    return plain <= MAX_HEADERS and secret <= MAX_CREDENTIALS
