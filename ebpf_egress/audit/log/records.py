"""One event as one line of the log, sealed to the line before it.

A line is a JSON object in ASCII that ends with `"prev":"...","hash":"..."}`. `hash` is the SHA-256 of the
line's bytes before `,"hash"`, so checking it needs no canonical form of JSON.
"""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson

Event = dict[str, Any]

VERSION = 1
_SEAL_BYTES = len(b',"hash":""}\n') + 64


class Head(NamedTuple):
    """The last record of a chain."""

    seq: int
    hash: str

    def __str__(self) -> str:
        return f"{self.seq}:{self.hash}"


GENESIS = Head(0, "0" * 64)


def timestamp(seconds: float) -> str:
    """Fixed width, so that timestamps sort as text."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def encode(event: Event) -> bytes:
    """JSON in ASCII, so that not even `cat` hands an agent's control characters to a terminal."""
    try:
        data = orjson.dumps(event)
        if data.isascii():
            return data
    except orjson.JSONEncodeError:
        pass
    return json.dumps(_well_formed(event), separators=(",", ":"), default=str).encode()


def _well_formed(value: Any) -> Any:
    """Spell out the lone surrogates that undecodable bytes leave in a str: JSON readers refuse them."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed(item) for item in value]
    return value


def seal(event: Event, after: Head, node: str, now: str) -> tuple[Event, bytes]:
    """Give the record that follows `after`, and its line."""
    record = {"v": VERSION, "seq": 0, "ts": now, "node": node, **event}
    record.pop("hash", None)
    record["seq"] = after.seq + 1
    record["prev"] = after.hash
    body = encode(record)[:-1]
    record["hash"] = digest = hashlib.sha256(body).hexdigest()
    return record, b'%b,"hash":"%b"}\n' % (body, digest.encode())


def is_intact(line: bytes) -> bool:
    digest = hashlib.sha256(line[:-_SEAL_BYTES]).hexdigest()
    return line[-_SEAL_BYTES:] == b',"hash":"%b"}\n' % digest.encode()


def parse(line: bytes) -> Event | None:
    """The record on this line, or None if there is none."""
    try:
        record = orjson.loads(line)
        well_formed = type(record["seq"]) is int and type(record["ts"]) is str and type(record["hash"]) is str
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return None
    return record if well_formed else None


def is_denial(event: Event) -> bool:
    """Denied, or let through only because its run is observed."""
    return event.get("decision") == "deny" or bool(event.get("would_deny"))
