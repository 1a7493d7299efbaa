"""Changes a request as its rule asks: `redact` masks its secrets, and `cookies: strip` removes cookies."""

from collections.abc import Sequence
from typing import NamedTuple

from ebpf_egress.broker.http.messages import Headers, RequestHead
from ebpf_egress.policy.matchers.masking import masked
from ebpf_egress.policy.matchers.protocol import ALREADY_JUDGED
from ebpf_egress.policy.request import RequestFacts
from ebpf_egress.policy.rules import Rule

# These hold a digest of the body as it came.
_DIGESTS = (b"content-encoding", b"content-md5", b"content-digest", b"repr-digest", b"digest")


class Redaction(NamedTuple):
    """What is sent in place of a request's target, headers and body. A body of None is unchanged."""

    target: bytes
    headers: Headers
    body: bytes | None
    secrets: int

    def apply_to(self, request: RequestHead) -> None:
        request.target, request.headers = self.target, self.headers
        if self.body is not None:
            request.length = None if request.length is None else len(self.body)
            request.fields.pop(b"content-encoding", None)


def redact(
    request: RequestHead, plain: bytes, values: Sequence[bytes], *, head_too: bool
) -> Redaction | None:
    """Mask the decoded body, and perhaps the query and the headers. Return None if they hold no secret.

    The path is never changed, since the verdict rests on it.
    """
    body, in_body = masked(plain, values)
    target, headers, in_head = request.target, [], 0
    if head_too:
        path, mark, query = target.partition(b"?")
        query, in_head = masked(query, values)
        target = path + mark + query
    for name, value in request.headers:
        if head_too and name.lower() not in ALREADY_JUDGED:
            value, count = masked(value, values)
            in_head += count
        if not (in_body and name.lower() in _DIGESTS):
            headers.append((name, value))
    return (
        Redaction(target, headers, body if in_body else None, in_body + in_head)
        if in_body or in_head
        else None
    )


def without_foreign_cookies(request: RequestHead, facts: RequestFacts, rule: Rule) -> RequestHead:
    """Remove the cookies that the origin did not set, unless the rule's credential accepts them."""
    foreign = {
        cookie.value.encode("ascii", "surrogateescape")
        for cookie in facts.credentials
        if cookie.header == "cookie" and not (rule.credential and rule.credential.accepts(cookie))
    }
    if not foreign:
        return request
    pairs = map(bytes.strip, request.fields[b"cookie"].split(b";"))
    kept = b"; ".join(pair for pair in pairs if pair and pair not in foreign)
    return with_header(request, b"Cookie", kept)


def with_header(request: RequestHead, name: bytes, value: bytes) -> RequestHead:
    """Return a copy in which a header has this one value. An empty value removes it."""
    new, key = request.copy(), name.lower()
    new.headers = [header for header in request.headers if header[0].lower() != key]
    new.fields = {other: text for other, text in request.fields.items() if other != key}
    if value:
        new.headers.append((name, value))
        new.fields[key] = value
    return new
