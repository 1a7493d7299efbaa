"""Reads YAML as a tree of text with line numbers.

No scalar is given a type here. Each field reads its own text, so `no`, `1:30` and `010` are never turned
into something else on the way.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from ebpf_egress.config.sources import Place, PolicyError, Problem, Source, quoted, refusal

MAX_BYTES = 4 << 20
MAX_DEPTH = 32
# These two limits apply with aliases expanded.
MAX_VALUES = 500_000
MAX_TEXT = 4 * MAX_BYTES

_TOO_DEEP = f"nesting is over the limit of {MAX_DEPTH} levels"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = (None, *(f"tag:yaml.org,2002:{name}" for name in ("str", "timestamp", "map", "seq")))
_LOOKALIKE_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\u2022\u2023\u00b7\u25cf\u25e6\uff0d"
_DASH_HINTS = {
    dash: f'a list item starts with "-", not with {dash} ({unicodedata.name(dash).lower()})'
    for dash in _LOOKALIKE_DASHES
}
_HINTS = (
    *((rf"^\s*{dash}\s", hint) for dash, hint in _DASH_HINTS.items()),
    (r"^\s*\t|^\s*-\t", "YAML cannot be indented with a tab; use spaces"),
    (r"(^|[\s\[,])\*[*.]", 'put a host that starts with "*" in quotes'),
    (r"\[[0-9A-Fa-f:]*:[0-9A-Fa-f:.]*\]", "put a destination with an IPv6 address in quotes"),
    (r"^\s*```", "remove the Markdown code fence"),
    (r"^(<{7}|={7}|>{7})", "this is a merge conflict marker"),
    ("\u00a0", "this line has a no-break space; use ordinary spaces"),
    (r"^[\s-]*\w+: +[^\"'\[{].*: ", 'put text that contains ": " in quotes'),
    (r"^[\s-]*\w+:[^\s/]", "a colon after a key needs a space after it"),
)


@dataclass(slots=True)
class YamlNode:
    line: int
    value: "str | list[YamlNode] | dict[str, YamlNode]"
    plain: bool = False
    """This is true for a scalar without quotes."""
    key_line: int = 0
    cut: str = ""
    """This is a "#123" after an unquoted scalar, which YAML takes for a comment."""

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")


def parse(source: Source, problems: list[Problem]) -> YamlNode:
    """Return a file's one document. Duplicate keys go to `problems`, and other errors raise PolicyError."""
    documents = parse_all(source, problems)
    if not documents:
        raise refusal("the file is empty", source.name, 1)
    if len(documents) > 1:
        raise refusal("a second document starts here; keep one in each file", source.name, documents[1].line)
    return documents[0]


def parse_all(source: Source, problems: list[Problem]) -> list[YamlNode]:
    builder = _TreeBuilder(source.name, decode(source), problems)
    try:
        return [node for node in builder.documents() if not node.is_null]
    except yaml.MarkedYAMLError as error:
        raise builder.syntax_error(error) from None


def decode(source: Source) -> str:
    if len(source.data) > MAX_BYTES:
        raise refusal(f"the file is over the limit of {MAX_BYTES >> 20} MiB", source.name)
    try:
        text = source.data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = source.data.count(b"\n", 0, error.start) + 1
        raise refusal("this is not UTF-8 text; save the file as UTF-8", source.name, line) from None
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, control.start()) + 1
        message = f"the control character {control[0]!r} is not allowed; save the file as plain UTF-8 text"
        raise refusal(message, source.name, line)
    return text


class _TreeBuilder:
    """Builds nodes from parser events, so that a file past a limit is refused before the rest is read."""

    def __init__(self, name: str, text: str, problems: list[Problem]) -> None:
        self.name, self.problems = name, problems
        self.lines = text.splitlines()
        self.events: Iterator[Any] = yaml.parse(text, _LOADER)
        # Each anchor's node is kept with its count of values, its length of text and its depth.
        self.anchors: dict[str, tuple[YamlNode, int, int, int]] = {}
        self.values = self.text = self.deepest = 0

    def documents(self) -> Iterator[YamlNode]:
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                yield self._node(event, 0)

    def syntax_error(self, error: yaml.MarkedYAMLError) -> PolicyError:
        lines = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
        # libyaml looks ahead, and may meet its own limit first.
        if "nesting depth" in str(error.problem):
            return refusal(_TOO_DEEP, self.name, lines[0] + 1)
        for line in (*lines, lines[0] - 1):
            for pattern, hint in _HINTS:
                if 0 <= line < len(self.lines) and re.search(pattern, self.lines[line][:300]):
                    return refusal(f"not valid YAML: {hint}", self.name, line + 1)
        begun = f" {error.context} from line {lines[-1] + 1}" if error.context and len(set(lines)) > 1 else ""
        message = f"not valid YAML: {error.problem}{begun}; check the indentation, brackets and quotes"
        return refusal(message, self.name, min(lines[0] + 1, len(self.lines)))

    def _node(self, event: Any, depth: int) -> YamlNode:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                message = f'no anchor is named "{event.anchor}"; put text that starts with "*" in quotes'
                raise refusal(message, self.name, line)
            target, values, text, height = self.anchors[event.anchor]
            self._count(values, text, depth + height, line)
            return YamlNode(line, target.value, target.plain)
        if isinstance(event, yaml.ScalarEvent) and not event.style and event.value[1:2] == " ":
            starts_line = self.lines[line - 1].lstrip().startswith(event.value[:2])
            if starts_line and (hint := _DASH_HINTS.get(event.value[0])):
                raise refusal(f"not valid YAML: {hint}", self.name, line)
        if event.tag not in _PLAIN_TAGS:
            message = (
                f'the tag {quoted(event.tag)} has no meaning here; put text that starts with "!" in quotes'
            )
            raise refusal(message, self.name, line)
        values, text, deepest, self.deepest = self.values, self.text, self.deepest, depth
        if isinstance(event, yaml.ScalarEvent):
            self._count(1, len(event.value), depth, line)
            node = self._scalar(event, line)
        else:
            self._count(1, 0, depth, line)
            children = self._children(depth + 1)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = YamlNode(line, list(children) if is_list else self._mapping(children))
        if event.anchor:
            self.anchors[event.anchor] = (node, self.values - values, self.text - text, self.deepest - depth)
        self.deepest = max(deepest, self.deepest)
        return node

    def _scalar(self, event: Any, line: int) -> YamlNode:
        node = YamlNode(line, event.value, plain=not event.style and event.tag is None)
        end = event.end_mark
        if node.plain and end.line < len(self.lines):
            after = self.lines[end.line][end.column : end.column + 40]
            if "#" in after and (number := re.match(r" (#[0-9]+)", after)):
                node.cut = number[1]
        return node

    def _children(self, depth: int) -> Iterator[YamlNode]:
        for event in self.events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield self._node(event, depth)

    def _mapping(self, children: Iterator[YamlNode]) -> dict[str, YamlNode]:
        entries: dict[str, YamlNode] = {}
        for key in children:
            value = next(children)
            if not isinstance(key.value, str):
                raise refusal("a key must be plain text", self.name, key.line)
            if first := entries.get(key.value):
                message = f"duplicate key {quoted(key.value)}, first on line {first.key_line}; merge the two"
                self.problems.append(Problem(Place(self.name, key.line), message))
                continue
            value.key_line = key.line
            entries[key.value] = value
        if merge := entries.pop("<<", None):
            for base in merge.value if isinstance(merge.value, list) else [merge]:
                if not isinstance(base.value, dict):
                    raise refusal('"<<" merges mappings only', self.name, merge.line)
                entries = base.value | entries
        return entries

    def _count(self, values: int, text: int, depth: int, line: int) -> None:
        self.values += values
        self.text += text
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise refusal(_TOO_DEEP, self.name, line)
        if self.values > MAX_VALUES or self.text > MAX_TEXT:
            limit = f"{MAX_VALUES:,} values or {MAX_TEXT >> 20} MiB"
            raise refusal(f"with aliases expanded, the file is over the limit of {limit}", self.name, line)
