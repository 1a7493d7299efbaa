"""The facts about one request that a verdict rests on."""

from collections.abc import Sequence
from typing import NamedTuple

from ebpf_egress.policy.credentials import Presented

# These headers describe one connection, so the broker neither judges nor forwards them.
HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "te", "http2-settings")
)
# Many frameworks let these headers stand in for the method and the path of the request line.
METHOD_OVERRIDES = frozenset(("x-http-method-override", "x-http-method", "x-method-override"))
PATH_OVERRIDES = frozenset(("x-original-url", "x-rewrite-url"))


class RequestFacts(NamedTuple):
    scheme: str
    """This is https, http, tcp or udp."""
    host: str
    """The host is in the form that `names.normal_host` gives."""
    port: int
    method: str | None = None
    """Traffic that is not read as HTTP has no method."""
    path: str | None = None
    """The path is as the agent sent it, without the query."""
    query: str = ""
    capabilities: frozenset[str] = frozenset()
    """The request needs these. If there are none, `decide()` works them out from the other facts."""
    body_size: int | None = 0
    """This is None while the length of the body is unknown."""
    content_type: str | None = None
    headers: Sequence[tuple[str, str]] = ()
    """These are the end-to-end headers, with names in lower case."""
    credentials: Sequence[Presented] = ()
    websocket: bool = False
    """This is true if the request asks to upgrade the connection to a WebSocket."""
    claimed_payload_class: str | None = None
    """A caller of /v1/fetch may name the payload class that it is sending, and is then held to it."""
    operations: tuple[str, ...] | None = ()
    """The git, GraphQL or MCP operations. None stands for a body yet to be read, which passes for now."""

    @property
    def has_body(self) -> bool:
        return self.body_size != 0
