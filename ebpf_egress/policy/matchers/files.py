"""Recognises files and compressed data by their bytes."""

import re

_COMPRESSED = (
    rb"\x1f\x8b\x08|PK\x03\x04|\x28\xb5\x2f\xfd|\xfd7zXZ|7z\xbc\xaf|BZh[1-9]1AY|Rar!\x1a|\x04\x22\x4d\x18"
    rb"|\x78[\x01\x9c\xda]"
)
_COMPRESSED_START = re.compile(_COMPRESSED)
_COMPRESSED_PART = re.compile(rb"\r\n\r\n(?:" + _COMPRESSED + rb")")
_FILE_START = re.compile(_COMPRESSED + rb"|\x7fELF|%PDF-|\x89PNG|\xff\xd8\xff")
# A browser sends `filename=""` for a file field that was left empty.
_FILE_PART = re.compile(rb';\s{0,64}filename[*0-9]{0,4}\s{0,64}=(?!""\r\n)', re.IGNORECASE)


def holds_file(body: bytes, *, multipart: bool) -> bool:
    """Say whether a body, or its start, is binary, an archive, or multipart with a file in it."""
    return b"\0" in body or bool(_FILE_START.match(body) or (multipart and _FILE_PART.search(body)))


def is_compressed(body: bytes) -> bool:
    """Say whether a body, or a part of a multipart body, starts as an archive or a compressed stream does."""
    return bool(_COMPRESSED_START.match(body) or _COMPRESSED_PART.search(body))
