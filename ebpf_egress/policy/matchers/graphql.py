"""The matcher for a rule's `graphql`. It finds the root fields of each operation that a server would run."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import parse_qsl

from ebpf_egress.policy.capabilities import READ, WRITE
from ebpf_egress.policy.matchers import messages
from ebpf_egress.policy.matchers.messages import UnreadableMessage
from ebpf_egress.policy.request import RequestFacts

if TYPE_CHECKING:
    from graphql.language import DocumentNode

TYPES = ("query", "mutation", "subscription")
ENTRY = re.compile(rf"({'|'.join(TYPES)})(\.[A-Za-z_][A-Za-z0-9_]*)?")
# These bound all the documents of one request together.
MAX_DOCUMENT_CHARACTERS = 1 << 20
MAX_TOKENS = 50_000

_KEYS = ("query", "operationName", "variables", "extensions")
# Parsers differ on which of these end a comment, so what follows one could hide from us.
_LINE_END_IN_COMMENT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\x85\u2028\u2029]")


@dataclass(frozen=True)
class GraphqlAccess:
    """Each entry of `allowed` is an operation type, or one root field of it as in mutation.addComment."""

    allowed: tuple[str, ...] = ()
    key: ClassVar[str] = "graphql"

    def __str__(self) -> str:
        return f"graphql {', '.join(self.allowed)}"

    @property
    def methods(self) -> frozenset[str]:
        return frozenset({"GET", "POST"})

    @property
    def capabilities(self) -> frozenset[str]:
        return frozenset(map(_capability, self.allowed))

    @property
    def http_capabilities(self) -> frozenset[str]:
        return frozenset({READ, WRITE})

    def tail_length(self, request: RequestFacts) -> int | None:
        if request.method == "GET":
            return None if request.has_body else 0
        # Some servers prefer a parameter of the URL to the same one in the body.
        is_post = request.method == "POST" and not request.query
        return (
            0 if is_post and messages.has_type(request, ("application/json", "application/graphql")) else None
        )

    def in_head(self, request: RequestFacts) -> tuple[str, ...] | None:
        return None

    def read(self, request: RequestFacts, body: bytes) -> tuple[str, ...]:
        try:
            calls = [_document_and_name(call) for call in _calls(request, body)]
        except UnicodeError:
            raise UnreadableMessage("it is not UTF-8") from None
        if sum(len(document) for document, _ in calls) > MAX_DOCUMENT_CHARACTERS:
            raise UnreadableMessage("the document is too long")
        found: dict[str, None] = {}
        tokens = MAX_TOKENS
        for text, name in calls:
            document = _parse(text, tokens)
            tokens -= _checked_tokens(document)
            found.update(dict.fromkeys(_root_fields(document, name)))
        return tuple(found)

    def need(self, operation: str) -> str | None:
        kind, _, field = operation.partition(".")
        is_allowed = kind in self.allowed or operation in self.allowed
        if field == "__typename":  # Clients add this by themselves, and it runs no resolver.
            is_allowed = any(entry.partition(".")[0] == kind for entry in self.allowed)
        return _capability(operation) if is_allowed else None

    def covers(self, other: object) -> bool:
        return isinstance(other, GraphqlAccess) and all(map(self.need, other.allowed))

    def fitted_to(self, operations: Collection[str]) -> "GraphqlAccess | None":
        used = {name for name in operations if ENTRY.fullmatch(name)}
        if "query" in self.allowed or not self.allowed:
            used = {"query" if name.startswith("query.") else name for name in used}
        return GraphqlAccess(tuple(sorted(used))) if used else None


def _capability(operation: str) -> str:
    return WRITE if operation.startswith("mutation") else READ


def _calls(request: RequestFacts, body: bytes) -> list[object]:
    if request.method == "GET":
        if ";" in request.query or not request.query.isascii():
            raise UnreadableMessage("the URL's query is not percent-encoded")
        pairs = parse_qsl(request.query, keep_blank_values=True, errors="strict")
        call: dict[str, object] = dict(pairs)
        if len(call) < len(pairs):
            raise UnreadableMessage("a parameter is repeated")
        if extensions := call.get("extensions"):
            call["extensions"] = messages.parse_json(str(extensions))
        return [call]
    if messages.has_type(request, ["application/graphql"]):
        return [{"query": body.decode()}]
    return messages.batch(messages.parse_utf8_json(body))


def _document_and_name(call: object) -> tuple[str, str | None]:
    parameters = messages.members(call, _KEYS)
    extensions = messages.members(parameters.get("extensions") or {}, ["persistedQuery"])
    # A server may run the stored document that an id or a hash names, in place of the one that we read.
    if "persistedQuery" in extensions or not parameters.keys() <= set(_KEYS):
        raise UnreadableMessage("it has an unknown parameter, or names a persisted query")
    document, name = parameters.get("query"), parameters.get("operationName")
    if not isinstance(document, str) or not isinstance(name, str | None):
        raise UnreadableMessage("query and operationName must be strings")
    return document, name or None


def _parse(text: str, max_tokens: int) -> "DocumentNode":
    from graphql import GraphQLError, parse  # It is slow to import, and few contracts need it.

    if re.search(r"\r(?!\n)", text):
        raise UnreadableMessage("the document has a lone carriage return")
    try:
        return parse(text, max_tokens=max_tokens)
    except (GraphQLError, RecursionError):
        raise UnreadableMessage("the document does not parse, or has too many tokens") from None


def _checked_tokens(document: "DocumentNode") -> int:
    """Count a document's tokens, and refuse a comment that another parser could end sooner."""
    from graphql.language import TokenKind

    count, token = 0, document.loc.start_token if document.loc else None
    while token:
        if token.kind is TokenKind.COMMENT and _LINE_END_IN_COMMENT.search(token.value or ""):
            raise UnreadableMessage("a comment has a control character")
        count, token = count + 1, token.next
    return count


def _root_fields(document: "DocumentNode", name: str | None) -> Iterator[str]:
    """Yield the chosen operation's root fields by their true names, whatever directives they have."""
    from graphql.language import ast

    operations = {
        node.name.value if node.name else None: node
        for node in document.definitions
        if isinstance(node, ast.OperationDefinitionNode)
    }
    fragments = {
        node.name.value: node for node in document.definitions if isinstance(node, ast.FragmentDefinitionNode)
    }
    if len(operations) + len(fragments) < len(document.definitions):
        raise UnreadableMessage("a definition is repeated, or is not executable")
    if len(operations) > 1 and None in operations:
        raise UnreadableMessage("an anonymous operation is not alone")
    chosen = (
        next(iter(operations.values())) if name is None and len(operations) == 1 else operations.get(name)
    )
    if chosen is None:
        raise UnreadableMessage("operationName chooses no operation")
    pending, spread, fields = list(chosen.selection_set.selections), set(), 0
    for node in pending:
        if isinstance(node, ast.FieldNode):
            fields += 1
            yield f"{chosen.operation.value}.{node.name.value}"
        elif isinstance(node, ast.InlineFragmentNode):
            pending += node.selection_set.selections
        elif isinstance(node, ast.FragmentSpreadNode) and node.name.value not in spread:
            if node.name.value not in fragments:
                raise UnreadableMessage("a fragment is not defined")
            spread.add(node.name.value)
            pending += fragments[node.name.value].selection_set.selections
    if not fields:
        raise UnreadableMessage("the operation has no field")
