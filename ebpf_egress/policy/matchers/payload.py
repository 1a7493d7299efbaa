"""Classifies a body's bytes. Pure, so that a big body can be classified in a thread."""

import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from ebpf_egress.broker.limits import SCHEMA_BODY_BYTES
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.effective import PayloadClass
from ebpf_egress.policy.matchers.secrets import holds_secret

_PACKED = (
    rb"\x1f\x8b\x08|PK\x03\x04|\x28\xb5\x2f\xfd|\xfd7zXZ|7z\xbc\xaf|BZh[1-9]1AY|Rar!\x1a|\x04\x22\x4d\x18"
    rb"|\x78[\x01\x9c\xda]"
)
_PACKED_START = re.compile(_PACKED)
_PACKED_PART = re.compile(rb"\r\n\r\n(?:" + _PACKED + rb")")
_FILE_START = re.compile(_PACKED + rb"|\x7fELF|%PDF-|\x89PNG|\xff\xd8\xff")
# A browser sends `filename=""` for a file field that was left empty.
_FILE_PART = re.compile(rb';\s{0,64}filename[*0-9]{0,4}\s{0,64}=(?!""\r\n)', re.IGNORECASE)


def holds_file(body: bytes, *, multipart: bool) -> bool:
    """Is this, or this start of a body, binary, an archive, or multipart with a file?"""
    return b"\0" in body or bool(_FILE_START.match(body) or (multipart and _FILE_PART.search(body)))


def objection(payload: PayloadClass, body: bytes, beside: bytes, values: Sequence[bytes]) -> Reason | None:
    """`body` is decoded. `beside` is all else that is sent, and `values` are the run's credentials."""
    if payload.max_bytes is not None and len(body) > payload.max_bytes:
        return Reason.PAYLOAD_TOO_LARGE
    if "secrets" in payload.forbid:
        if holds_secret(body, values) or holds_secret(beside, values):
            return Reason.SECRET_IN_PAYLOAD
        if _PACKED_START.match(body) or _PACKED_PART.search(body):
            return Reason.PAYLOAD_UNREADABLE
    if payload.json_schema is None or not body:
        return None
    if len(body) > SCHEMA_BODY_BYTES:  # Parsed, it may take thirty times the room.
        return Reason.PAYLOAD_TOO_LARGE
    return None if _fits(payload.json_schema, body) else Reason.SCHEMA_MISMATCH


def _fits(schema: dict[str, Any] | bool, body: bytes) -> bool:
    # Slow to import, and few contracts have a schema.
    from jsonschema import Draft202012Validator
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        document = json.loads(body, object_pairs_hook=_without_repeats, parse_constant=_refuse)
        # With a registry of its own, a validator fetches nothing.
        return Draft202012Validator(schema, registry=Registry()).is_valid(document)
    except (ValueError, RecursionError, OverflowError, Unresolvable):
        return False


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Only one value of a repeated key would be checked, and both would be sent."""
    members = dict(pairs)
    return members if len(members) == len(pairs) else _refuse("a repeated key")


def _refuse(what: str) -> NoReturn:
    raise ValueError(what)
