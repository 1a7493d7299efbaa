"""What the `git`, `graphql` and `mcp` matchers share: strict JSON, and patterns for names."""

import json
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import NoReturn

from ebpf_egress.policy.capabilities import media_type
from ebpf_egress.policy.request import RequestFacts

MAX_BATCH = 100
MAX_NAME = 2048
# Once parsed, a JSON value takes about a hundred bytes however short its text is.
MAX_JSON_VALUES = 1 << 21

_OTHER_CHARSET = re.compile(r'charset(?!\s*=\s*"?utf-?8"?\s*(;|$))', re.IGNORECASE)


class UnreadableMessage(ValueError):
    """The message is malformed, or servers differ on what it means. The text never quotes the message."""


class TooManyValues(UnreadableMessage):
    """The JSON would take too much memory once parsed."""


def parse_json(text: bytes | str) -> object:
    """Parse one JSON document. A repeated key is refused, since parsers differ on which value counts."""
    if isinstance(text, bytes) and _has_too_many_values(text):
        raise TooManyValues("the JSON has too many values")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_no_constant)
    except UnreadableMessage:
        raise
    except (ValueError, RecursionError):
        raise UnreadableMessage("it is not JSON") from None


def parse_utf8_json(body: bytes) -> object:
    if b"\0" in body[:4]:
        raise UnreadableMessage("it is not UTF-8")
    return parse_json(body)


def batch(document: object) -> list[object]:
    messages = document if isinstance(document, list) else [document]
    if not 0 < len(messages) <= MAX_BATCH:
        raise UnreadableMessage(f"a batch has 1 to {MAX_BATCH} messages")
    return messages


def members(value: object, judged: Collection[str]) -> dict[str, object]:
    """Return a JSON object, unless a key could pass for a judged one. Go's parser ignores letter case."""
    if not isinstance(value, dict):
        raise UnreadableMessage("an object was expected")
    lookalikes = set(map(_loosely, judged))
    if any(key not in judged and _loosely(key) in lookalikes for key in value):
        raise UnreadableMessage("a key is spelt in another case")
    return value


def has_type(request: RequestFacts, kinds: Collection[str]) -> bool:
    """Say whether a body is declared as one of these media types, in UTF-8."""
    return media_type(request.content_type) in kinds and not _OTHER_CHARSET.search(request.content_type or "")


def header_values(request: RequestFacts, wanted: str) -> list[str]:
    return [value.strip() for name, value in request.headers if name.replace("_", "-") == wanted]


def matches(patterns: Iterable[str], name: str) -> bool:
    """Match a name, or cover another pattern. `*` is any text, and every other character is itself."""
    return any(fnmatchcase(name, re.sub(r"[?[]", r"[\g<0>]", pattern)) for pattern in patterns)


def all_match(patterns: Collection[str], names: Iterable[str]) -> bool:
    return all(matches(patterns, name) for name in names)


def arguments(operations: Iterable[str], verb: str) -> tuple[str, ...]:
    """Return what follows a verb in these operations. An agent's text never becomes a pattern."""
    found = {name.removeprefix(f"{verb} ") for name in operations if name.startswith(f"{verb} ")}
    return tuple(sorted(name for name in found if "*" not in name and name.isprintable() and name.strip()))


def _has_too_many_values(text: bytes) -> bool:
    if len(text) <= 2 * MAX_JSON_VALUES:
        return False
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    if text.count(b'"') > MAX_JSON_VALUES:
        return True
    outside_strings = b"".join(text.split(b'"')[::2])
    return sum(map(outside_strings.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES


def _loosely(key: str) -> str:
    return key.partition("\0")[0].upper().casefold().replace("_", "").replace("-", "")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise UnreadableMessage("a key is repeated")
    return found


def _no_constant(name: str) -> NoReturn:
    raise UnreadableMessage("it is not JSON")
