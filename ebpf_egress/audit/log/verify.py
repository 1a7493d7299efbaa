"""Checks the hash chain, its signatures and its pruning, from the files alone."""

import contextlib
import re
import time
from typing import NamedTuple

from ebpf_egress.audit.log import checkpoints, keys, records, segments
from ebpf_egress.audit.log.records import ChainHead, RecordHeader
from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.events import Checkpoint, LogPruned, RunEnded

# The daemon signs far sooner, so records that stay unsigned for this long have lost their checkpoints.
UNSIGNED_SECONDS = 300
_CLOCK_SKEW_SECONDS = 5


class ChainFault(NamedTuple):
    kind: str  # docs/audit.md lists the kinds.
    seq: int
    message: str
    file: str | None = None
    line: int | None = None


class Verification(NamedTuple):
    """`records` counts those that were sound, up to `head`."""

    records: int
    head: ChainHead
    fault: ChainFault | None
    checkpoints: int = 0
    signed_through: int = 0  # This is the last checkpoint that one of the given keys signed.
    removed_for_size: int = 0  # The size cap removed the records up to this one, inside retention or not.


def parse_head(text: str) -> ChainHead:
    match = re.fullmatch(r"([0-9]{1,20}):([0-9a-f]{12,64})", text.strip().lower())
    if match is None:
        raise InvalidInput(f'head: "{text}" is not SEQ:HASH, with at least 12 hex digits of the hash')
    return ChainHead(int(match[1]), match[2])


def verify(
    folder: str, exported: ChainHead | None = None, trusted: frozenset[str] = frozenset()
) -> Verification:
    """Find the first fault. Only a head kept elsewhere can show a cut tail, or a log that root rewrote."""
    try:
        return _ChainWalk(folder, exported, trusted).result()
    except OSError as error:
        raise segments.unreadable(folder, error) from error


class _ChainWalk:
    def __init__(self, folder: str, exported: ChainHead | None, trusted: frozenset[str]) -> None:
        self._folder, self._exported, self._trusted = folder, exported, trusted
        self._head, self._count = records.GENESIS, 0
        self._checkpoints = self._signed_through = 0
        self._latest_ts = self._unsigned_since = self._first_ts = ""
        self._unsigned_end = 0
        self._stranger: Checkpoint | None = None
        self._opener: Checkpoint | None = None
        self._limits: Checkpoint | None = None  # This is the last checkpoint that a forger could not write.
        self._pruning: LogPruned | None = None

    def result(self) -> Verification:
        fault = self._walk()
        first = self._head.seq - self._count + 1
        fault = fault or (self._exported and _check_span(self._exported, first, self._head.seq))
        fault = fault or self._check_pruning(first) or self._check_signed()
        for_size = first - 1 if self._pruning and self._pruning.cause == "size" else 0
        return Verification(self._count, self._head, fault, self._checkpoints, self._signed_through, for_size)

    def _walk(self) -> ChainFault | None:
        folder, exported, number = self._folder, self._exported, 0
        for segment, offset, line in segments.lines(folder):
            number = number + 1 if offset else 1
            record = records.parse_header(line) if records.is_intact(line) else None
            if not self._count:
                self._first_ts = record.ts if record else ""
                if segment > 1:
                    self._pruning = _pruning_before(folder, segment)
                    pruned = min(self._pruning.through_seq, segment - 1) if self._pruning else 0
                    self._head = ChainHead(pruned, record.prev if record else "")
            fault = _check(folder, record, self._head, segment, offset)
            if fault is None and record is not None:
                self._head, self._count = ChainHead(record.seq, record.hash), self._count + 1
                if exported and exported.seq == record.seq and not record.hash.startswith(exported.hash):
                    message = (
                        f"record {record.seq} is not the one exported: the log was rewritten at or before it"
                    )
                    fault = ChainFault("rewritten", record.seq, message)
                elif record.name == Checkpoint.name:
                    fault = self._checkpoint(line, record)
                elif self._trusted:
                    self._note_unsigned(record)
            if fault:
                return fault._replace(file=segments.path(folder, segment), line=number)
        return None

    def _checkpoint(self, line: bytes, record: RecordHeader) -> ChainFault | None:
        checkpoint = _event(line, record)
        if not isinstance(checkpoint, Checkpoint) or (
            self._trusted and not checkpoints.is_genuine(checkpoint)
        ):
            message = (
                f"checkpoint {record.seq} does not match its signature: it or an earlier record was changed"
            )
            return ChainFault("bad-signature", record.seq, message)
        self._checkpoints += 1
        if self._count == 1 and checkpoint.last_file_ended:
            self._opener = checkpoint
        if self._trusted:
            self._trusted = keys.endorsed(self._trusted, checkpoint.endorsements)
            if checkpoint.key not in self._trusted:
                self._stranger = self._stranger or checkpoint  # A later, trusted one may still vouch for it.
                return None
            self._signed_through, self._stranger = record.seq, None
            self._unsigned_since, self._unsigned_end = "", 0
            self._latest_ts = record.ts
        if not self._exported or record.seq <= self._exported.seq:
            self._limits = checkpoint
        return None

    def _note_unsigned(self, record: RecordHeader) -> None:
        self._latest_ts = max(self._latest_ts, record.ts)
        self._unsigned_since = self._unsigned_since or self._latest_ts
        if record.name == RunEnded.name:
            self._unsigned_end = self._unsigned_end or record.seq

    def _check_signed(self) -> ChainFault | None:
        if not self._trusted:
            return None
        if stranger := self._stranger:
            message = (
                f"checkpoint {stranger.seq} is signed by a key that was not given and that none endorses"
            )
            return ChainFault("unknown-key", stranger.seq, message)
        first = self._signed_through + 1
        if not self._signed_through:
            return ChainFault(
                "unsigned", first, "the log is unsigned: it has no checkpoint to check a key against"
            )
        overdue = (
            self._unsigned_since
            and _seconds_between(self._unsigned_since, self._latest_ts) > UNSIGNED_SECONDS
        )
        if overdue or self._unsigned_end:
            message = f"the log is unsigned from record {first} on, though a checkpoint was due"
            return ChainFault("unsigned", first, message)
        return None

    def _check_pruning(self, first: int) -> ChainFault | None:
        """Anyone can append `log_pruned`, so it must agree with records that they could not have written."""
        pruning, limits = self._pruning, self._limits
        if pruning is None or not self._count:
            return None
        if self._exported:
            vouched = pruning.seq <= self._exported.seq
        else:
            vouched = not self._trusted or pruning.seq <= self._signed_through
        if pruning.cause == "size":
            sound = vouched and bool(limits and limits.max_bytes)
        elif self._opener and self._opener.last_file_ended and limits:
            sound = _is_past(self._opener.last_file_ended, limits.retention)
        else:
            # The first release starts a file with no checkpoint. What it removed is older than what it kept.
            sound = vouched or _is_past(self._first_ts, limits.retention if limits else Settings.retention)
        if sound:
            return None
        message = f"{_span(pruning.from_seq, first - 1)} removed, and nothing shows them to be past retention"
        if self._exported and not vouched:
            message += f"; if record {pruning.seq} is the node's own, a head from after it will pass"
        return ChainFault("pruned-early", pruning.from_seq, message)


def _seconds_between(earlier: str, later: str) -> float:
    try:
        return records.seconds(later) - records.seconds(earlier)
    except ValueError:
        return float("nan")


def _is_past(stamp: str, retention: float | None) -> bool:
    age = _seconds_between(stamp, records.timestamp(time.time()))
    return retention is not None and age + _CLOCK_SKEW_SECONDS >= retention


def _check(
    folder: str, record: RecordHeader | None, head: ChainHead, segment: int, offset: int
) -> ChainFault | None:
    due = head.seq + 1
    if record is None:
        return ChainFault("edited", due, f"record {due} was edited: it does not match its hash")
    seq = record.seq
    if seq < due:
        return ChainFault("inserted", seq, f"record {seq} is repeated after record {head.seq}")
    if seq > due and _occurs(folder, segments.Position(segment, offset), due):
        return ChainFault("reordered", due, f"record {due} was moved: record {seq} stands in its place")
    if seq > due:
        return ChainFault("removed", due, f"{_span(due, seq - 1)} removed")
    if record.prev != head.hash:
        message = f"record {head.seq} was edited and sealed again: record {due} does not follow from it"
        return ChainFault("edited", head.seq, message)
    return None


def _check_span(exported: ChainHead, first: int, last: int) -> ChainFault | None:
    if exported.seq > last:
        return ChainFault("truncated", last + 1, f"{_span(last + 1, exported.seq)} cut from the end")
    if 0 < exported.seq < first:
        message = f"record {exported.seq} is past retention, so that head proves nothing; give a later one"
        return ChainFault("head-pruned", exported.seq, message)
    return None


def _span(first: int, last: int) -> str:
    return f"record {first} was" if first == last else f"records {first} to {last} were"


def _occurs(folder: str, start: segments.Position, seq: int) -> bool:
    opening = records.opening(seq)
    return any(line.startswith(opening) for _, _, line in segments.lines(folder, start))


def _event(line: bytes, header: RecordHeader) -> object:
    with contextlib.suppress(records.UnreadableRecord, *records.NOT_JSON):
        return records.parse_event(line, header)
    return None


def _pruning_before(folder: str, first: int) -> LogPruned | None:
    """Give the record that explains why the log starts at `first`, or else the last one about pruning."""
    found = None
    for segment in reversed(segments.listed(folder)):
        for line in segments.lines_backwards(folder, segment):
            header = b'"log_pruned"' in line and records.parse_header(line)
            if header and isinstance(event := _event(line, header), LogPruned):
                if event.through_seq < first:
                    return event if found is None or event.through_seq == first - 1 else found
                found = event  # The daemon logs this first, and may have died before it removed the file.
    return found
