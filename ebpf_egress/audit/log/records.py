"""Seals and parses the lines of the log. Each holds one event and is sealed to the line before it.

A line is a JSON object in ASCII that ends with `"prev":"...","hash":"..."}`. `hash` is the SHA-256 of the
line's bytes before `,"hash"`, so checking it needs no canonical form of JSON.
"""

import functools
import hashlib
import json
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from ebpf_egress.errors import EgressError
from ebpf_egress.model.audit_record import AuditRecord
from ebpf_egress.model.dimensions import BYTES_OUT, DESTINATIONS
from ebpf_egress.model.events import EVENT_TYPES, AnyEvent, Event, TotalsEvent

VERSION = 1
# msgspec raises the last two for bytes that are not UTF-8, and for JSON that is nested too deeply.
NOT_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_SEAL_BYTES = len(b',"hash":""}\n') + 64


class ChainHead(NamedTuple):
    """Identifies the last record of a chain."""

    seq: int
    hash: str

    def __str__(self) -> str:
        return f"{self.seq}:{self.hash}"


GENESIS = ChainHead(0, "0" * 64)


class RecordHeader(msgspec.Struct, gc=False):
    """Holds the fields by which a record of any kind is verified, indexed and filtered.

    A kind of event that a later release adds may give other types to those that are typed `object`.
    """

    seq: int
    ts: str
    hash: str
    v: object = None
    prev: str = ""
    node: object = ""
    name: str = msgspec.field(default="", name="event")
    run_id: object = None
    agent: object = None
    decision: object = None
    reason: object = None
    class_: object = msgspec.field(default=None, name="class")
    rule: object = None
    nearest_rule: object = None


class UnreadableRecord(EgressError):
    """A record is of a kind that this release knows, but does not fit that kind's type."""


_encode = msgspec.json.Encoder(enc_hook=str).encode
_decode_header = msgspec.json.Decoder(RecordHeader).decode
_decode_record = msgspec.json.Decoder().decode
_decode_event = msgspec.json.Decoder(AnyEvent).decode


def timestamp(seconds: float) -> str:
    """Give a time in UTC at a fixed width, so that timestamps sort as text."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def encode(value: object) -> bytes:
    """Give JSON in ASCII, so that not even `cat` hands an agent's control characters to a terminal."""
    try:
        data = _encode(value)
    except UnicodeEncodeError:
        data = _encode(_without_surrogates(msgspec.to_builtins(value, enc_hook=str)))
    return data if data.isascii() else json.dumps(json.loads(data), separators=(",", ":")).encode()


_quoted_node = functools.cache(encode)


def _without_surrogates(value: object) -> object:
    """Spell out the lone surrogates that undecodable bytes leave in a str, since JSON readers refuse them."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_surrogates(item) for item in value]
    return value


def opening(seq: int) -> bytes:
    """Give the bytes with which the line of that record starts."""
    return b'{"v":%d,"seq":%d,' % (VERSION, seq)


def seal(event: Event, seq: int, prev: str, node: str, now: str) -> tuple[Event, bytes]:
    """Give a copy of the event as record `seq`, after the record whose hash is `prev`, and its line."""
    # These fields have fixed places in a line. msgspec leaves them out while they have their defaults.
    record = msgspec.structs.replace(event, seq=0, ts="", node="", prev="", hash="")
    fields = encode(record)[1:-1]
    record.seq, record.ts, record.node, record.prev = seq, event.ts or now, node, prev
    parts = (VERSION, seq, _encode(record.ts), _quoted_node(node), fields, _encode(prev))
    body = b'{"v":%d,"seq":%d,"ts":%b,"node":%b,%b,"prev":%b' % parts
    record.hash = digest = hashlib.sha256(body).hexdigest()
    return record, b'%b,"hash":"%b"}\n' % (body, digest.encode())


def is_intact(line: bytes) -> bool:
    digest = hashlib.sha256(line[:-_SEAL_BYTES]).hexdigest()
    return line[-_SEAL_BYTES:] == b',"hash":"%b"}\n' % digest.encode()


def parse_header(line: bytes) -> RecordHeader | None:
    """Give the header of the record on this line, or None if the line holds no record."""
    try:
        return _decode_header(line)
    except NOT_JSON:
        return None


def parse(line: bytes) -> AuditRecord:
    """Give the whole record on a line that has a header, with the fields that this release does not know."""
    record: AuditRecord = _decode_record(line)
    return record


def parse_event(line: bytes, header: RecordHeader) -> AnyEvent | None:
    """Give the event on a line, or None if it is of a kind that a later release added."""
    if header.name not in EVENT_TYPES:
        return None
    try:
        event: AnyEvent = _decode_event(line)
        datetime.fromisoformat(event.ts)
        if isinstance(event, TotalsEvent):
            _check_budget(event)
    except (msgspec.ValidationError, ValueError) as error:
        remedy = (
            "A later release wrote it, and the field may be a limit; upgrade to read it"
            if "unknown field" in str(error)
            else "`ebpf-egress log verify` shows whether it was changed"
        )
        raise UnreadableRecord(
            f"cannot read record {header.seq} ({header.name}) of the audit log: {error}. {remedy}"
        ) from None
    return event


def _check_budget(event: TotalsEvent) -> None:
    """Every release has these dimensions in a run's totals, so readers count on them."""
    for dimension in (BYTES_OUT, DESTINATIONS):
        if dimension.name not in event.budget:
            raise ValueError(f"`budget` lacks `{dimension.name}`")
