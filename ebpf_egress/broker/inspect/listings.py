"""Removes the tools, resources and prompts that a rule does not allow from an MCP server's responses."""

import json
import re
from collections.abc import Sequence

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import ResponseHead
from ebpf_egress.policy.matchers.mcp import McpAccess
from ebpf_egress.policy.matchers.messages import UnreadableMessage, parse_json

# Each row has a list in a result, the kind of thing in it, and the key that names each one.
_LISTS = (
    ("tools", "tools", "name"),
    ("prompts", "prompts", "name"),
    ("resources", "resources", "uri"),
    ("resourceTemplates", "resources", "uriTemplate"),
)
_LINE_END = re.compile(rb"\r\n?")
_BOM = b"\xef\xbb\xbf"


class ListingFilter:
    """Filters one response, which is a JSON document or a stream of server-sent events.

    Each method gives False or None for a response that cannot be read, which must then be refused.
    """

    def __init__(self, matchers: Sequence[McpAccess]) -> None:
        self.endpoint = b""
        """Under the older transport, the client posts its calls to this URL and this stream answers them."""
        self._matchers = matchers
        self._held = bytearray()
        self._is_active = self._is_stream = self._after_cr = False

    def head(self, response: ResponseHead) -> bool:
        """Take the length out of a response's head, since its body may get shorter."""
        self._is_active = not response.bodyless and 200 <= response.status < 300
        if not self._is_active:
            return True
        if response.fields.get(b"content-encoding", b"identity").strip().lower() != b"identity":
            return False
        self._is_stream = response.fields.get(b"content-type", b"").lower().startswith(b"text/event-stream")
        response.fields.pop(b"content-length", None)
        response.headers = [header for header in response.headers if header[0].lower() != b"content-length"]
        return True

    def feed(self, piece: bytes) -> bytes | None:
        """Return what may be sent now. An event is sent as soon as it is whole."""
        if not self._is_active or not piece:
            return piece
        if self._is_stream:
            rest = piece.removeprefix(b"\n") if self._after_cr else piece
            self._after_cr, piece = piece.endswith(b"\r"), _LINE_END.sub(b"\n", rest)
        searched = max(0, len(self._held) - 1)
        self._held += piece
        if len(self._held) > limits.HELD_BODY_BYTES:
            return None
        end = self._held.rfind(b"\n\n", searched) if self._is_stream else -1
        if end < 0:
            return b""
        events = bytes(self._held[:end]).split(b"\n\n")
        del self._held[: end + 2]
        try:
            return b"".join(self._event(event) + b"\n\n" for event in events)
        except UnreadableMessage:
            return None

    def end(self) -> bytes | None:
        rest, self._held = bytes(self._held), bytearray()
        try:
            return self._event(rest) if self._is_stream else self._document(rest)
        except UnreadableMessage:
            return None

    def _event(self, event: bytes) -> bytes:
        lines = event.removeprefix(_BOM).split(b"\n")
        data = b"\n".join(line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:"))
        if b"event: endpoint" in lines or b"event:endpoint" in lines:
            self.endpoint = data[: limits.HEAD_BYTES]
        filtered = self._document(data)
        if filtered is data:
            return event
        return b"\n".join([*(line for line in lines if not line.startswith(b"data:")), b"data: " + filtered])

    def _document(self, text: bytes) -> bytes:
        """Return the same object if there is nothing to remove."""
        if not text.removeprefix(_BOM).lstrip().startswith((b"{", b"[")):
            return text  # The older transport's first event is a URL.
        document = parse_json(text)
        removed = sum(map(self._filter, document if isinstance(document, list) else [document]))
        return json.dumps(document, separators=(",", ":")).encode() if removed else text

    def _filter(self, message: object) -> int:
        result = message.get("result") if isinstance(message, dict) else None
        removed = 0
        for key, kind, name in _LISTS:
            if isinstance(result, dict) and isinstance(listed := result.get(key), list):
                result[key] = [
                    item for item in listed if isinstance(item, dict) and self._shows(kind, item.get(name))
                ]
                removed += len(listed) - len(result[key])
        return removed

    def _shows(self, kind: str, name: object) -> bool:
        return isinstance(name, str) and any(matcher.permits(kind, name) for matcher in self._matchers)
