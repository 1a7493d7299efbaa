"""Reads typed fields out of a document, noting every problem and carrying on."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.sources import Place, Problem, quoted, suggestion

T = TypeVar("T")


class Fields:
    """One YAML mapping, whose keys must be among `keys` unless that is None.

    `about` starts each message, as in 'rule "records": '.
    """

    def __init__(
        self,
        file: str,
        problems: list[Problem],
        node: YamlNode,
        keys: Collection[str] | None,
        about: str = "",
    ) -> None:
        self.file, self.problems, self.about = file, problems, about
        self.place = Place(file, node.key_line or node.line)
        self.is_mapping = isinstance(node.value, dict)
        self.nodes = node.value if isinstance(node.value, dict) else {}
        self._misspelt = ""
        if not self.is_mapping:
            example = f', such as "{next(iter(keys))}: ..."' if keys else ""
            self.complain(f"expected keys and values{example}, but found {_shape(node)}")
        for key, child in self.nodes.items():
            if keys is not None and key not in keys:
                hint = suggestion(key, keys)
                if ":" in key or "\u00a0" in key:
                    hint = "; use an ordinary space after a colon, and to indent"
                self._misspelt += hint if "did you mean" in hint else ""
                self.complain(f"unknown key {quoted(key)}{hint}", child.key_line)

    def __contains__(self, key: str) -> bool:
        return key in self.nodes

    def at(self, key: str) -> Place:
        return Place(self.file, self.nodes[key].key_line) if key in self.nodes else self.place

    def complain(self, message: str, line: int = 0) -> None:
        self.problems.append(Problem(Place(self.file, line or self.place.line), self.about + message))

    def need(self, *keys: str) -> None:
        for key in keys:
            if self.is_mapping and key not in self.nodes and f'"{key}"' not in self._misspelt:
                self.complain(f'"{key}" is missing')

    def get(self, key: str, parse: Callable[[str], T]) -> T | None:
        """Return the parsed value, or None if it is absent or invalid."""
        return self.read(key, self.nodes[key], parse) if key in self.nodes else None

    def each(self, key: str, parse: Callable[[str], T], *, may_be_empty: bool = False) -> tuple[T, ...]:
        """Read a list, or one value standing for a list of one. Repeats count once."""
        node = self.nodes.get(key)
        if node and not may_be_empty and (node.value == [] or node.is_null):
            self.complain(f"{key} is empty; give a value or remove the key", node.key_line)
        values = (self.read(key, item, parse) for item in self.items(key))
        return tuple(dict.fromkeys(value for value in values if value is not None))

    def items(self, key: str) -> list[YamlNode]:
        node = self.nodes.get(key)
        if node is None or node.is_null:
            return []
        return node.value if isinstance(node.value, list) else [node]

    def within(self, node: YamlNode, keys: Collection[str] | None, about: str) -> "Fields":
        return Fields(self.file, self.problems, node, keys, f"{self.about}{about}: ")

    def section(self, key: str, keys: Collection[str] | None) -> "Fields":
        """Return the mapping under a key, or an empty one if the key is absent."""
        return self.within(self.nodes.get(key) or YamlNode(self.place.line, {}), keys, key)

    def sections(self, keys: Collection[str] | None) -> Iterator[tuple[str, "Fields"]]:
        return ((name, self.within(node, keys, quoted(name))) for name, node in self.nodes.items())

    def read(self, key: str, node: YamlNode, parse: Callable[[str], T]) -> T | None:
        if not isinstance(node.value, str):
            hint = '; if it is text with ": " or "[" in it, put it in quotes'
            self.complain(f"{key}: expected one value, but found {_shape(node)}{hint}", node.line)
        elif node.cut:
            self.complain(
                f"{key}: YAML drops {quoted(node.cut)} as a comment; put the text in quotes", node.line
            )
        elif node.is_null or not node.value.strip():
            self.complain(f"{key} has no value; give one or remove it", node.key_line or node.line)
        elif node.plain and node.value[0] in "\u2018\u2019\u201c\u201d" and " " not in node.value:
            self.complain(f"{key}: {node.value[:100]} has curly quotes; use straight ones", node.line)
        else:
            try:
                return parse(node.value.strip())
            except ValueError as error:
                self.complain(f"{key}: {quoted(node.value)}: {error}", node.line)
        return None


def _shape(node: YamlNode) -> str:
    if isinstance(node.value, str):
        return "nothing" if node.is_null else f"the text {quoted(node.value)}"
    return "a list" if isinstance(node.value, list) else "keys and values"
