"""The matchers that limit a rule to some operations of one protocol: `git`, `graphql` and `mcp`.

An operation is a short text, such as "push refs/heads/main", "mutation.addComment" or "tools/call search".
No text belongs to two protocols. Every matcher has these members:

- `methods` and `capabilities` are what it gives its rule. `http_capabilities` are what a rule with no
  matcher would need for the same requests.
- `tail_length` counts the segments that follow the rule's path, or gives None for a request that is no part
  of the protocol.
- `in_head` gives a request's operations if its request line settles them, and `read` gives them otherwise.
- `need` gives the capability that an operation needs, or None if the matcher does not allow it.
- `covers` says whether it allows all that another matcher does.
- `fitted_to` gives the matcher to propose for some operations, or None if none is of its protocol.
"""

from collections.abc import Collection, Sequence

from ebpf_egress.policy.matchers.git import GitAccess
from ebpf_egress.policy.matchers.graphql import GraphqlAccess
from ebpf_egress.policy.matchers.mcp import McpAccess
from ebpf_egress.policy.matchers.messages import UnreadableMessage, header_values
from ebpf_egress.policy.matchers.secrets import redacted
from ebpf_egress.policy.request import RequestFacts

OperationMatcher = GitAccess | GraphqlAccess | McpAccess
MAX_LOGGED = 32
MAX_LOGGED_CHARACTERS = 256
_EMPTY = (GitAccess(), GraphqlAccess(), McpAccess())


def unreadable(cause: object) -> tuple[str, ...]:
    """Return the operations of a message that cannot be read. No matcher allows them."""
    return (f"unreadable: {cause}",)


def read(matcher: OperationMatcher, request: RequestFacts, body: bytes) -> tuple[str, ...]:
    try:
        return matcher.in_head(request) or matcher.read(request, body)
    except UnreadableMessage as error:
        return unreadable(error)


def loggable(operations: Sequence[str]) -> tuple[str, ...]:
    """Bound the operations for the log, and mask their secrets. A name that was cut ends in "*"."""
    names = (
        redacted(name.encode(errors="replace"), ()).decode(errors="replace")
        for name in operations[:MAX_LOGGED]
    )
    shown = [
        name if len(name) <= MAX_LOGGED_CHARACTERS else f"{name[:MAX_LOGGED_CHARACTERS]}*" for name in names
    ]
    return (
        (*shown, f"and {len(operations) - MAX_LOGGED} more") if len(operations) > MAX_LOGGED else tuple(shown)
    )


def allowing(operations: Collection[str]) -> OperationMatcher | None:
    """Return the narrowest matcher for these operations, or None if no matcher can allow them all."""
    for empty in _EMPTY:
        if (fitted := empty.fitted_to(operations)) and all(map(fitted.need, operations)):
            return fitted
    return None


def proposed(operations: Collection[str]) -> OperationMatcher | None:
    """Return a matcher for as many of these operations as one can allow."""
    return next(filter(None, (empty.fitted_to(operations) for empty in _EMPTY)), None)


def recognised(request: RequestFacts) -> OperationMatcher | None:
    """Guess a request's protocol from its head, so that observe mode can log its operations."""
    git, graphql, mcp = _EMPTY
    guess: OperationMatcher = git
    accepts_events = any("text/event-stream" in value for value in header_values(request, "accept"))
    if (request.path or "").rstrip("/").endswith("graphql"):
        guess = graphql
    elif header_values(request, "mcp-protocol-version") or (accepts_events and "mcp" in (request.path or "")):
        guess = mcp
    return None if guess.tail_length(request) is None else guess
