"""Reads one node's log, or a copy of it, as evidence: the chain is checked over whatever is read."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar, Unpack

from ebpf_egress.audit.log import index, query, records, segments
from ebpf_egress.audit.log.records import RecordHeader
from ebpf_egress.audit.log.verify import Verification, verify
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.model.events import AnyEvent
from ebpf_egress.model.evidence import ChainCheck

# A log of up to this size is checked from end to end, and read without trusting its index.
WHOLE_BYTES = 32 << 20
_HASH_END = len(b'"}\n')
_Read = TypeVar("_Read")


class LogCopy:
    def __init__(self, folder: str, trusted: frozenset[str] = frozenset(), whole: bool = False) -> None:
        """With keys, or with `whole`, the log is checked from end to end whatever its size."""
        self.folder = folder
        self._trusted = trusted
        self.fault: str | None = None
        self.skipped = False
        """A query has passed over a line that is no record."""
        self._read = 0
        self._verified: Verification | None = None
        try:
            files = segments.listed(folder)
            size = sum(_size(segments.path(folder, segment)) for segment in files)
            self.first, self.last = self._check_joins(files)
        except OSError as error:
            raise segments.unreadable(folder, error) from error
        if whole or trusted or size <= WHOLE_BYTES:
            self._verified = verify(folder, None, trusted)
            self.fault = self._verified.fault.message if self._verified.fault else None
        self.node = str(self.last.node) if self.last else ""

    def events(self, keys: index.Keys | None = None, **wanted: Unpack[query.LogQuery]) -> Iterator[AnyEvent]:
        """Records that are filed under none of `keys` may be left out. So is one that cannot be read."""
        return self.read(wanted, self._event, keys)

    def read(
        self,
        wanted: query.LogQuery,
        decode: Callable[[bytes, RecordHeader], _Read | None],
        keys: index.Keys | None = None,
    ) -> Iterator[_Read]:
        checked = self._verified is not None and not wanted.get("follow")
        watcher = query.ReadWatcher(
            None if checked else self._check_record, self._skip, use_index=not checked
        )
        return query.read(self.folder, wanted, decode, watcher, keys)

    def check(self, run: str) -> None:
        """Check the chain over a run's records, for an answer that something else has read them for."""
        if not self._verified:
            deque(self.read({"run": run}, lambda line, header: None), 0)

    def chain(self) -> ChainCheck:
        """Say what has been checked so far, and with what result."""
        whole, fault = self._verified, self.fault
        signed = bool(whole.checkpoints) if whole else self._has_checkpoint()
        if fault:
            message = f"THE CHAIN IS BROKEN: {fault}"
        elif whole:
            message = f"the chain verifies over all {whole.records:,} records; {signatures(whole)}"
        else:
            message = (
                f"the chain verifies at the {self._read:,} records that were read and where files join"
                f"{'' if signed else '; the log is unsigned'}; `log verify` or --key checks all of it"
            )
        return ChainCheck(
            folder=self.folder,
            node=self.node,
            ok=not fault,
            checked="all" if whole else "read",
            signatures="unsigned"
            if not signed
            else "verified"
            if self._trusted and not fault
            else "unchecked",
            first=self.first.ts if self.first else None,
            last=self.last.ts if self.last else None,
            message=message,
        )

    def _has_checkpoint(self) -> bool:
        return any(self.events(event="checkpoint"))

    def _event(self, line: bytes, header: RecordHeader) -> AnyEvent | None:
        try:
            return records.parse_event(line, header)
        except records.UnreadableRecord:
            if records.is_intact(line):
                raise
            self._damaged(f"record {header.seq} was edited: it does not match its hash")
            return None

    def _skip(self, message: str) -> None:
        self.skipped = True
        self._damaged(message)

    def _damaged(self, message: str) -> None:
        self.fault = self.fault or message

    def _check_joins(self, files: list[int]) -> tuple[RecordHeader | None, RecordHeader | None]:
        """Check that each file follows from the one before, and give the log's first and last records."""
        first = last = None
        for segment in files:
            with (
                contextlib.suppress(FileNotFoundError),
                open(segments.path(self.folder, segment), "rb") as file,
            ):
                if start := records.parse_header(file.readline()):
                    if last and (start.seq, start.prev) != (last.seq + 1, last.hash):
                        self._damaged(f"record {start.seq} does not follow from record {last.seq}")
                    first = first or start
                lines = (
                    line for line in segments.lines_backwards(self.folder, segment) if line[-1:] == b"\n"
                )
                last = next(filter(None, map(records.parse_header, lines)), last)
        return first, last

    def _check_record(self, line: bytes, header: RecordHeader, segment: int, offset: int) -> None:
        """Check a record against its own hash, and against the records before and after it."""
        self._read += 1
        if self.fault:
            return
        if not records.is_intact(line):
            self._damaged(f"record {header.seq} was edited: it does not match its hash")
            return
        with contextlib.suppress(FileNotFoundError), open(segments.path(self.folder, segment), "rb") as file:
            before = os.pread(file.fileno(), 64, max(offset - 64 - _HASH_END, 0))
            if offset and before != header.prev.encode():
                self._damaged(f"record {header.seq} does not follow from the record before it")
            file.seek(offset + len(line))
            if (after := file.readline()).endswith(b"\n") and header.hash.encode() not in after[-160:]:
                self._damaged(f"the record after record {header.seq} does not follow from it")


def signatures(found: Verification) -> str:
    """Say in words how far a log that verifies is signed."""
    if not found.checkpoints:
        return "the log is unsigned"
    if not found.signed_through:
        return "its signatures were not checked, which takes --key"
    rest = found.head.seq - found.signed_through
    return f"it is signed up to record {found.signed_through}" + (
        f", and {rest} later are not yet" if rest else ""
    )


class NoLog(EgressError):
    pass


def log_folders(named: Iterable[str]) -> list[str]:
    """Give the logs in these folders. Each is a log, a `state_dir`, or a folder of several of those."""
    found: dict[str, str] = {}
    for folder in named:
        if not os.path.isdir(folder):
            raise InvalidInput(f"{folder}: no such folder")
        try:
            logs = list(_logs_in(folder, depth=2))
        except OSError as error:
            raise segments.unreadable(error.filename or folder, error) from error
        if not logs:
            raise NoLog(f"{folder} holds no audit log")
        found |= {os.path.realpath(log): log for log in logs}
    return list(found.values())


def _logs_in(folder: str, depth: int) -> Iterator[str]:
    if segments.listed(folder):
        yield folder
    elif os.path.isdir(audit := os.path.join(folder, "audit")):
        yield from _logs_in(audit, 0)
    elif depth:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.is_dir():
                yield from _logs_in(entry.path, depth - 1)


def _size(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):  # Retention may remove it at any moment.
        return os.path.getsize(path)
    return 0
