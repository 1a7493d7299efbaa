"""Puts the records that many nodes printed to standard output back into one log for each node.

A log pipeline mixes nodes, repeats lines and changes their order. The records are sorted on disk, so their
number is limited only by the space beside the output.
"""

import contextlib
import itertools
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO
from urllib.parse import quote

import msgspec

from ebpf_egress.audit.log import records, segments
from ebpf_egress.errors import EgressError, InvalidInput

MAX_LINE = 64 << 20
MOST_LOGS_FOR_NODE = 256
MOST_DAMAGE_SHOWN = 10
_RECORD = re.compile(rb'\{"v":\d+,"seq":\d+,')
# A container runtime's own file splits a long line into parts: P is a part, and F is the last.
_CRI = re.compile(rb"\S+ (stdout|stderr) ([PF])\S* ")


class _Wrapped(msgspec.Struct):
    """Fluent Bit, Fluentd and Docker keep a container's line in this field."""

    log: str


@dataclass
class Collection:
    logs: dict[str, int] = field(default_factory=dict)  # This has the number of records in each folder.
    skipped: int = 0  # These lines hold no record, as the daemon's own messages do.
    damaged: int = 0
    damage: list[str] = field(default_factory=list)


@dataclass
class _Log:
    """A node whose disk was replaced starts a new chain under its old name."""

    folder: str
    file: BinaryIO
    seq: int = 0
    ts: str = ""
    hash: str = ""


def collect(sources: Iterable[tuple[str, BinaryIO]], folder: str) -> Collection:
    """Write a folder for each node into `folder`, which must be new or empty. A record is never changed."""
    os.makedirs(folder, exist_ok=True)
    if os.listdir(folder):
        raise InvalidInput(f"{folder} is not empty; name a new folder")
    found = Collection()
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        contextlib.closing(sqlite3.connect(os.path.join(scratch, "records.db"))) as store,
    ):
        try:
            store.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                "CREATE TABLE records (node, seq, ts, hash, prev, line, UNIQUE (node, seq, ts, hash))"
            )
            for name, stream in sources:
                rows = _records_in(name, stream, found)
                store.executemany("INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?, ?, ?)", rows)
            ordered = store.execute("SELECT * FROM records ORDER BY node, seq, ts, hash")
            for node, own in itertools.groupby(ordered, lambda row: row[0]):
                _write_node(os.path.join(folder, quote(node, safe="").lstrip(".")[:200] or "-"), own, found)
        except sqlite3.Error as error:
            raise EgressError(f"cannot sort the records in {folder}: {error}") from error
    return found


def _records_in(name: str, stream: BinaryIO, found: Collection) -> Iterator[tuple[object, ...]]:
    for number, text in _lines(name, stream):
        if not (start := _RECORD.search(text)):
            found.skipped += 1
            continue
        line = text[start.start() :].rstrip() + b"\n"
        header = records.parse_header(line) if records.is_intact(line) else None
        if header and 0 < header.seq < 10**16:
            yield str(header.node), header.seq, header.ts, header.hash, header.prev, line
            continue
        found.damaged += 1
        if found.damaged <= MOST_DAMAGE_SHOWN:
            found.damage.append(f"{name}:{number}: this record was cut or changed, so it is left out")


def _lines(name: str, stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Give each line as the daemon printed it, perhaps after a prefix such as kubectl adds."""
    parts, number = {b"stdout": b"", b"stderr": b""}, 0
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), b""), 1):
        if cri := _CRI.match(line):
            parts[cri[1]] += line[cri.end() :].rstrip(b"\r\n")
            line = parts[cri[1]]
        if len(line) > MAX_LINE:
            raise InvalidInput(f"{name}:{number}: the line is longer than {MAX_LINE >> 20} MiB")
        if cri and cri[2] == b"P":
            continue
        if cri:
            parts[cri[1]] = b""
        elif not _RECORD.search(line):
            with contextlib.suppress(*records.NOT_JSON):
                line = msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"), type=_Wrapped).log.encode()
        yield number, line
    yield from ((number, rest) for rest in parts.values() if rest)


def _write_node(
    folder: str, rows: Iterable[tuple[str, int, str, str, str, bytes]], found: Collection
) -> None:
    logs: list[_Log] = []
    with contextlib.ExitStack() as opened:
        for node, seq, ts, digest, prev, line in rows:
            log = next((log for log in logs if log.hash == prev), None)
            if log is None:  # After a gap, it belongs to the chain that was written last before it.
                earlier = (log for log in logs if log.seq < seq - 1 and log.ts <= ts)
                log = max(earlier, key=lambda log: log.ts, default=None)
            if log is None:
                if len(logs) == MOST_LOGS_FOR_NODE:
                    raise InvalidInput(f'node "{node}" has more than {MOST_LOGS_FOR_NODE} different logs')
                path = f"{folder}+{len(logs) + 1}" if logs else folder
                os.mkdir(path)
                logs.append(log := _Log(path, opened.enter_context(open(segments.path(path, seq), "xb"))))
            log.file.write(line)
            log.seq, log.ts, log.hash = seq, ts, digest
            found.logs[log.folder] = found.logs.get(log.folder, 0) + 1
