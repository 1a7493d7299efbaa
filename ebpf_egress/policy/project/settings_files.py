"""Reads the settings and lock files of package clients. One that cannot be read counts as empty."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from ebpf_egress.policy.project.survey import Survey

Table = dict[str, object]


def toml(survey: Survey, path: Path) -> Table:
    try:
        return tomllib.loads(survey.text(path))
    except (ValueError, RecursionError) as error:
        line = re.search(r"\(at (line [0-9]+)", str(error))
        survey.unreadable(path, f"it is not valid TOML{f' at {line[1]}' if line else ''}")
        return {}


def json_file(survey: Survey, path: Path) -> Table:
    try:
        return table(json.loads(survey.text(path) or "{}"))
    except (ValueError, RecursionError) as error:
        survey.unreadable(path, f"it is not valid JSON at line {getattr(error, 'lineno', 1)}")
        return {}


def table(value: object, *keys: str) -> Table:
    """Return the table under these keys, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def strings_under(value: object, key: str) -> Iterator[str]:
    """Yield the text, or each text of a list, that this key has at any depth."""
    pending = [(value, False)]
    while pending:
        item, is_wanted = pending.pop()
        if isinstance(item, dict):
            pending += ((child, name == key) for name, child in reversed(item.items()))
        elif isinstance(item, list):
            pending += ((child, is_wanted) for child in reversed(item))
        elif is_wanted and isinstance(item, str):
            yield item
