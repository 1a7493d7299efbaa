"""Checks the hash chain, from the files alone."""

import contextlib
import re
from typing import NamedTuple

from ebpf_egress.audit.log import records, segments
from ebpf_egress.audit.log.query import unreadable
from ebpf_egress.audit.log.records import ChainHead, RecordHeader
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.events import LogPruned


class ChainFault(NamedTuple):
    kind: str  # It is edited, removed, reordered, inserted, truncated, rewritten or head-pruned
    seq: int
    message: str
    file: str | None = None
    line: int | None = None


class Verification(NamedTuple):
    """`records` counts those that were sound, up to `head`."""

    records: int
    head: ChainHead
    fault: ChainFault | None


def parse_head(text: str) -> ChainHead:
    match = re.fullmatch(r"([0-9]{1,20}):([0-9a-f]{12,64})", text.strip().lower())
    if match is None:
        raise InvalidInput(f'head: "{text}" is not SEQ:HASH, with at least 12 hex digits of the hash')
    return ChainHead(int(match[1]), match[2])


def verify(folder: str, exported: ChainHead | None = None) -> Verification:
    """Find the first fault. Only a head kept elsewhere can show a cut tail or a chain sealed afresh."""
    try:
        return _walk(folder, exported)
    except OSError as error:
        raise unreadable(folder, error) from error


def _walk(folder: str, exported: ChainHead | None) -> Verification:
    head, count, number = records.GENESIS, 0, 0
    for segment, offset, line in segments.lines(folder):
        number = number + 1 if offset else 1
        record = records.parse_header(line) if records.is_intact(line) else None
        if not count and segment > 1:
            pruned = min(_pruned_through(folder), segment - 1)
            head = ChainHead(pruned, record.prev if record else "")
        fault = _check(folder, record, head, segments.Position(segment, offset))
        if fault is None and record is not None:
            head, count = ChainHead(record.seq, record.hash), count + 1
            if exported and exported.seq == head.seq and not head.hash.startswith(exported.hash):
                message = f"record {head.seq} is not the one exported: the log was rewritten at or before it"
                fault = ChainFault("rewritten", head.seq, message)
        if fault:
            return Verification(count, head, fault._replace(file=segments.path(folder, segment), line=number))
    return Verification(count, head, exported and _check_span(exported, head.seq - count + 1, head.seq))


def _check(
    folder: str, record: RecordHeader | None, head: ChainHead, position: segments.Position
) -> ChainFault | None:
    due = head.seq + 1
    if record is None:
        return ChainFault("edited", due, f"record {due} was edited: it does not match its hash")
    seq = record.seq
    if seq < due:
        return ChainFault("inserted", seq, f"record {seq} is repeated after record {head.seq}")
    if seq > due and _occurs(folder, position, due):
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


def _pruned_through(folder: str) -> int:
    """Give the last record that retention removed, as the log itself says."""
    for segment in reversed(segments.listed(folder)):
        for line in segments.lines_backwards(folder, segment):
            if b'"log_pruned"' in line and (header := records.parse_header(line)):
                with contextlib.suppress(records.UnreadableRecord, *records.NOT_JSON):
                    if isinstance(event := records.parse_event(line, header), LogPruned):
                        return event.through_seq
    return 0
