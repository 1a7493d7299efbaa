"""Payload classes: what a request may carry. The broker checks the body's bytes; this checks the rest."""

from dataclasses import dataclass, field
from typing import Any

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.capabilities import media_type
from ebpf_egress.policy.credentials import CREDENTIAL_HEADERS
from ebpf_egress.policy.request import Request

# The bounds of `identifier-only` and `none`, in characters as sent. An identifier fits "sha512-" or
# "sha256:" and 64 hex digits.
MAX_IDENTIFIER = 80
MAX_SEGMENTS = 16
MAX_PARAMETERS = 16
MAX_TARGET = 512
MAX_HEADER = 256
MAX_HEADERS = 2048
MAX_CREDENTIALS = 8192

FORBIDDABLE = ("secrets",)


@dataclass(frozen=True)
class PayloadClass:
    name: str
    max_bytes: int | None = None
    content_types: tuple[str, ...] | None = None  # lower case; "text/*" is any text
    json_schema: dict[str, Any] | bool | None = field(default=None, hash=False)
    forbid: tuple[str, ...] = ()

    @property
    def reads_body(self) -> bool:
        """Must the broker see the whole body before it sends any?"""
        return self.json_schema is not None or bool(self.forbid)

    def accepts_type(self, kind: str) -> bool:
        allowed = self.content_types
        return allowed is None or kind in allowed or f"{kind.partition('/')[0]}/*" in allowed

    def refusal(self, request: Request) -> Reason | None:
        if self.name in ("none", "identifier-only"):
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


def _only_identifiers(request: Request) -> bool:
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
