"""What a body matcher is given, and what it must offer.

A matcher is one file in this folder. `PayloadClass.matchers` builds those that a payload class asks for.
"""

from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple, Protocol

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.credentials import CREDENTIAL_HEADERS
from ebpf_egress.policy.request import RequestFacts

ALREADY_JUDGED = frozenset(name.encode() for name in (*CREDENTIAL_HEADERS, "cookie"))


class RequestContent(NamedTuple):
    """Everything that one request would send to its origin."""

    facts: RequestFacts
    body: bytes
    """The whole body, with its Content-Encoding undone."""
    other_bytes: bytes = b""
    """What else is sent: the result of `head_bytes`, then the body as it came if it was compressed."""
    credentials: Sequence[bytes] = ()
    """The values of the credentials that the broker injects for this run."""


class BodyMatcher(Protocol):
    """One check of a request's content. It holds its own settings and keeps no state."""

    reads_head: ClassVar[bool]
    """If this is true, the matcher also checks a request that has no body."""
    reads_body: ClassVar[bool]
    """If this is true, the broker holds back the whole body until the matcher has seen it."""

    def refusal(self, content: RequestContent) -> Reason | None:
        """Return the reason to refuse the request, or None if this matcher permits it."""


def head_bytes(
    target: bytes, headers: Iterable[tuple[bytes, bytes]], trailers: Iterable[tuple[bytes, bytes]] = ()
) -> bytes:
    """Join the target, headers and trailers, less the credentials and cookies, which `decide()` judges."""
    kept = [header for header in headers if header[0].lower() not in ALREADY_JUDGED]
    return b"\n".join([target, *map(b" ".join, (*kept, *trailers)), b""])
