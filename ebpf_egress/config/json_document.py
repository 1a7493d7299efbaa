"""Reads another tool's file, which may be JSON with comments, as the tree that `document` gives for YAML."""

import json
import re

from ebpf_egress.config import document
from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.sources import Problem, Source, refusal

_JSON = re.compile(r'\s*(//|/\*|[\[{][\[{\s]*("|//|/\*))')
# The search for a value's line gives up after this many characters.
_LOOK_AHEAD = 1 << 12


def is_json(text: str) -> bool:
    return bool(_JSON.match(text))


def parse(source: Source, problems: list[Problem]) -> YamlNode:
    text = document.decode(source)
    return _json(source, text) if is_json(text) else document.parse(source, problems)


def parse_all(source: Source, problems: list[Problem]) -> list[YamlNode]:
    text = document.decode(source)
    return [_json(source, text)] if is_json(text) else document.parse_all(source, problems)


def _json(source: Source, text: str) -> YamlNode:
    import pyjson5

    try:
        return _LineFinder(text).node(pyjson5.decode(text, maxdepth=document.MAX_DEPTH))
    except pyjson5.Json5Exception as error:
        near = re.search(r" near ([0-9]+)", str(error.message))
        line = text.count("\n", 0, int(near[1]) - 1) + 1 if near else 1
        cause = re.sub(r" near [0-9]+", "", str(error.message))
        raise refusal(f"not valid JSON: {cause}", source.name, line) from None


class _LineFinder:
    """The parser keeps no positions, so this finds each key and string in the text, in order."""

    def __init__(self, text: str) -> None:
        self._text, self._at, self._line = text, 0, 1

    def node(self, value: object) -> YamlNode:
        if isinstance(value, str):
            return YamlNode(self._find(json.dumps(value, ensure_ascii=False)), value)
        if isinstance(value, list):
            return YamlNode(self._find("["), [self.node(item) for item in value])
        if not isinstance(value, dict):
            return YamlNode(self._line, json.dumps(value), plain=True)
        line, entries = self._find("{"), {}
        for key, item in value.items():
            key_line = self._find(json.dumps(key, ensure_ascii=False))
            entries[key] = self.node(item)
            entries[key].key_line = key_line
        return YamlNode(line, entries)

    def _find(self, written: str) -> int:
        at = self._text.find(written, self._at, self._at + len(written) + _LOOK_AHEAD)
        if at >= 0:
            self._line += self._text.count("\n", self._at, at)
            self._at = at + len(written)
        return self._line
