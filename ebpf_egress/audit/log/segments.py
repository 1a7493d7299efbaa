"""The log is kept in files called segments. Each is named after the `seq` of its first record."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ebpf_egress.errors import EgressError

_NAME = re.compile(r"([0-9]{16})\.jsonl")


class Position(NamedTuple):
    segment: int
    offset: int


START = Position(0, 0)


def path(folder: str, segment: int) -> str:
    return os.path.join(folder, f"{segment:016d}.jsonl")


def listed(folder: str) -> list[int]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return sorted(int(match[1]) for name in names if (match := _NAME.fullmatch(name)))


def unreadable(folder: str, error: OSError) -> EgressError:
    hint = "; run as root or as a member of control_group" if isinstance(error, PermissionError) else ""
    return EgressError(f"cannot read the audit log in {folder}: {error.strerror}{hint}")


def lines(folder: str, start: Position = START) -> Iterator[tuple[int, int, bytes]]:
    """Give each whole line from `start` on, as (segment, offset, line).

    A last line with no newline is being written, or is torn and will be repaired, so it is left out. In an
    earlier segment it is damage, which the caller must see.
    """
    segments = [segment for segment in listed(folder) if segment >= start.segment]
    for segment in segments:
        offset = start.offset if segment == start.segment else 0
        try:
            with open(path(folder, segment), "rb", buffering=1 << 16) as file:
                file.seek(offset)
                for line in file:
                    if segment == segments[-1] and not line.endswith(b"\n"):
                        return
                    yield segment, offset, line
                    offset += len(line)
        except FileNotFoundError:
            continue  # Retention removed it after we listed it.


def lines_backwards(folder: str, segment: int) -> Iterator[bytes]:
    """Give a segment's lines, last first. The first one given may lack its newline."""
    with open(path(folder, segment), "rb") as file:
        unread = file.seek(0, os.SEEK_END)
        held = b""
        while unread:
            step = min(unread, max(1 << 16, len(held)))
            unread -= step
            held = os.pread(file.fileno(), step, unread) + held
            end = len(held)
            while cut := held.rfind(b"\n", 0, end - 1) + 1:
                yield held[cut:end]
                end = cut
            held = held[:end]
        if held:
            yield held
