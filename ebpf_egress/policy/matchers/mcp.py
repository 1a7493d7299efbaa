"""The matcher for a rule's `mcp`: the Model Context Protocol over streamable HTTP, or the older SSE."""

import base64
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar

from ebpf_egress.policy import paths
from ebpf_egress.policy.capabilities import READ, WRITE
from ebpf_egress.policy.matchers import messages
from ebpf_egress.policy.matchers.messages import UnreadableMessage
from ebpf_egress.policy.request import RequestFacts

KINDS = ("tools", "resources", "prompts")
LISTINGS = ("tools/list", "resources/list", "resources/templates/list", "prompts/list")
# These stand for the requests that carry no method: a GET, a DELETE, and an answer to the server.
STREAM, END, RESPONSE = "event stream", "end session", "response"

_NOTIFICATIONS = ("initialized", "cancelled", "progress", "message", "roots/list_changed", "tasks/status")
_ALWAYS = frozenset(
    (
        *("initialize", "server/discover", "ping", "logging/setLevel", "subscriptions/listen", *LISTINGS),
        *("tasks/get", "tasks/result", "tasks/list", "tasks/update", "tasks/cancel"),
        *(f"notifications/{name}" for name in _NOTIFICATIONS),
    )
)
# Each of these methods uses one thing: its kind, and the parameter that names it.
_USES = {
    "tools/call": ("tools", "name"),
    "prompts/get": ("prompts", "name"),
    "resources/read": ("resources", "uri"),
    "resources/subscribe": ("resources", "uri"),
    "resources/unsubscribe": ("resources", "uri"),
}
_COMPLETED = (("prompts/get", "name"), ("resources/read", "uri"))
_ENCODED_HEADER = re.compile(r"=\?base64\?(.*)\?=")


@dataclass(frozen=True)
class McpAccess:
    """Permits a session, and the use of the tools, resources and prompts that match these patterns."""

    tools: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    key: ClassVar[str] = "mcp"

    def __str__(self) -> str:
        listed = (f"{kind} {', '.join(names)}" for kind in KINDS if (names := getattr(self, kind)))
        return f"mcp {' and '.join(listed) or 'with no tools'}"

    @property
    def methods(self) -> frozenset[str]:
        return frozenset({"GET", "POST", "DELETE"})

    @property
    def capabilities(self) -> frozenset[str]:
        return frozenset({READ, WRITE})

    @property
    def http_capabilities(self) -> frozenset[str]:
        return self.capabilities

    def tail_length(self, request: RequestFacts) -> int | None:
        if request.method == "POST":
            return 0 if messages.has_type(request, ["application/json"]) else None
        names_a_call = any(messages.header_values(request, name) for name in ("mcp-method", "mcp-name"))
        return 0 if request.method in ("GET", "DELETE") and not (request.has_body or names_a_call) else None

    def in_head(self, request: RequestFacts) -> tuple[str, ...] | None:
        return {"GET": (STREAM,), "DELETE": (END,)}.get(request.method or "")

    def read(self, request: RequestFacts, body: bytes) -> tuple[str, ...]:
        batch = messages.batch(messages.parse_utf8_json(body))
        return tuple(dict.fromkeys(name for message in batch for name in _operations(request, message)))

    def need(self, operation: str) -> str | None:
        if operation == STREAM:
            return READ
        method, _, name = operation.partition(" ")
        if method in _USES:
            return WRITE if self.permits(_USES[method][0], name) else None
        return WRITE if operation in _ALWAYS or operation in (END, RESPONSE) else None

    def permits(self, kind: str, name: str) -> bool:
        """A server may resolve ".." in a URI, so no pattern with a fixed start matches one that has it."""
        patterns = getattr(self, kind)
        if kind == "resources" and "*" not in patterns and _may_climb(name):
            return False
        return messages.matches(patterns, name)

    def covers(self, other: object) -> bool:
        return isinstance(other, McpAccess) and all(
            self.permits(kind, pattern) for kind in KINDS for pattern in getattr(other, kind)
        )

    def fitted_to(self, operations: Collection[str]) -> "McpAccess | None":
        if not any(
            name in _ALWAYS or name.partition(" ")[0] in _USES or name == STREAM for name in operations
        ):
            return None
        used: dict[str, set[str]] = {kind: set() for kind in KINDS}
        for method, (kind, _) in _USES.items():
            used[kind].update(messages.arguments(operations, method))
        return McpAccess(*(tuple(sorted(used[kind])) for kind in KINDS))


def _may_climb(uri: str) -> bool:
    # A URL parser drops tabs and line ends, and the spaces at either end.
    return not uri.isprintable() or paths.climbs(paths.split(uri))


def _operations(request: RequestFacts, value: object) -> Iterator[str]:
    message = messages.members(value, ("method", "params"))
    if "method" not in message:
        if "result" not in message and "error" not in message:
            raise UnreadableMessage("it is not JSON-RPC")
        _check_header(request, "mcp-method", None)
        _check_header(request, "mcp-name", None)
        yield RESPONSE
        return
    method = _name(message["method"])
    _check_header(request, "mcp-method", method)
    params = messages.members(message.get("params") or {}, ("name", "uri", "ref", "notifications"))
    if method in _USES:
        name = _name(params.get(_USES[method][1]))
        _check_header(request, "mcp-name", name)
        yield f"{method} {name}"
        return
    _check_header(request, "mcp-name", params.get("taskId"))
    if method == "completion/complete":
        # Completion shows what a prompt or a resource holds, so it counts as reading that.
        about = messages.members(params.get("ref"), ("name", "uri"))
        uses = [f"{verb} {_name(about[key])}" for verb, key in _COMPLETED if key in about]
        yield from uses or [f"unknown {method}"]
        return
    yield method if method in _ALWAYS else f"unknown {method}"
    if method == "subscriptions/listen":
        spellings = ("resourceSubscriptions", "resource_subscriptions")
        wanted = messages.members(params.get("notifications") or {}, spellings)
        for uris in (wanted.get(key) or [] for key in spellings):
            yield from (
                f"resources/subscribe {_name(uri)}" for uri in (uris if isinstance(uris, list) else [uris])
            )


def _name(value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= messages.MAX_NAME or not value.isprintable():
        raise UnreadableMessage("a method or a name is missing, too long or not printable")
    return value


def _check_header(request: RequestFacts, header: str, in_body: object) -> None:
    """A gateway may route by these headers and never read the body."""
    for value in messages.header_values(request, header):
        if header == "mcp-name" and (encoded := _ENCODED_HEADER.fullmatch(value)):
            try:
                value = base64.b64decode(encoded[1], validate=True).decode()
            except ValueError:
                raise UnreadableMessage(f"the header {header} is not base64") from None
        if value != in_body:
            raise UnreadableMessage(f"the header {header} disagrees with the body")
