"""Reads the log. No daemon is needed: what the index does not cover yet is read from the files."""

import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby, islice
from typing import Generic, TypedDict, TypeVar, Unpack

import msgspec

from ebpf_egress.audit.log import index, segments
from ebpf_egress.audit.log.records import (
    NOT_JSON,
    VERSION,
    RecordHeader,
    parse,
    parse_event,
    parse_header,
    timestamp,
)
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.model.audit_record import AuditRecord
from ebpf_egress.model.events import AnyEvent

_POLL_SECONDS = 0.1
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PLAIN = re.compile(r"[\w.:/@-]+", re.ASCII)
_Read = TypeVar("_Read")


class LogQuery(TypedDict, total=False):
    """A record must match every filter that is given and is not None."""

    run: str | None
    agent: str | None
    decision: str | None
    event: str | None
    since: str | float | datetime | None
    after_seq: int | None
    host: str | None
    class_: str | None
    rule: str | None
    reason: str | None
    last: int | None  # Only this many of the newest matches are kept.
    follow: bool  # The query never ends, and gives new records as they are written.


def events(folder: str, **query: Unpack[LogQuery]) -> Iterator[AnyEvent]:
    """Give the events that match, oldest first. Kinds and fields that a later release added are left out.

    An unknown field of a policy may be a limit, so it raises UnreadableRecord, as a wrong type does.
    """
    return read(folder, query, parse_event)


def records(folder: str, **query: Unpack[LogQuery]) -> Iterator[AuditRecord]:
    """Give the records that match, oldest first, each whole and as it is stored."""
    return read(folder, query, lambda line, _: parse(line))


def read(
    folder: str, query: LogQuery, decode: Callable[[bytes, RecordHeader], _Read | None]
) -> Iterator[_Read]:
    """Give what `decode` makes of each line that matches, unless that is None."""
    key = index.key_for(query.get("run"), query.get("agent"), query.get("event"), query.get("decision"))
    reader = _LogReader(folder, _RecordFilter(query), decode)
    return reader.read(key, query.get("last"), query.get("follow", False))


def _normal_host(host: str) -> str:
    from ebpf_egress.policy.names import normal_host

    try:
        return normal_host(host)
    except ValueError:
        return host.lower()  # A denied name need not be a valid one.


def _moment(since: str | float | datetime) -> str:
    """Make a timestamp from an age, Unix seconds or an ISO date. With no zone it is UTC, as in the log."""
    try:
        if isinstance(since, str):
            text = since.strip().lower()
            if re.fullmatch(r"(\d+(\.\d+)? ?[smhdw] ?)+", text):
                parts = re.findall(r"([\d.]+) ?(\w)", text)
                since = time.time() - sum(float(count) * _UNITS[unit] for count, unit in parts)
            elif re.fullmatch(r"\d{9,}(\.\d+)?", text):
                since = float(text)
            else:
                since = datetime.fromisoformat(text.upper())
        if isinstance(since, datetime):
            since = since.replace(tzinfo=since.tzinfo or UTC).timestamp()
        return timestamp(since)
    except (ValueError, OverflowError, OSError):
        raise InvalidInput(
            f'since: cannot read "{since}"; give an age such as 90m or 2d, or a time: 2027-01-31T09:00Z'
        ) from None


class _RecordFilter:
    def __init__(self, query: LogQuery) -> None:
        host, since = query.get("host"), query.get("since")
        self.since = "" if since is None else _moment(since)
        self.after_seq = query.get("after_seq") or 0
        self._host = None if host is None else _normal_host(host)
        self._rule = query.get("rule")
        exact = {
            "run_id": query.get("run"),
            "agent": query.get("agent"),
            "decision": query.get("decision"),
            "name": query.get("event"),
            "class_": query.get("class_"),
            "reason": query.get("reason"),
        }
        self._exact = [(field, value) for field, value in exact.items() if value is not None]
        plain = [
            value for value in (self._host, self._rule, *exact.values()) if _PLAIN.fullmatch(value or "")
        ]
        # Looking for one value's bytes rules most lines out at a fraction of the cost of parsing them.
        self.needle = f'"{plain[0]}"'.encode() if plain else b""

    def matches(self, record: RecordHeader) -> bool:
        if record.seq <= self.after_seq or record.ts < self.since:
            return False
        for field, value in self._exact:
            if getattr(record, field) != value:
                return False
        if self._rule is not None and self._rule not in (record.rule, record.nearest_rule):
            return False
        if self._host is None:
            return True
        to = msgspec.json.decode(record.destination)
        return isinstance(to, dict) and self._host in (to.get("host"), to.get("ip"))


class _LogReader(Generic[_Read]):
    def __init__(
        self, folder: str, wanted: _RecordFilter, decode: Callable[[bytes, RecordHeader], _Read | None]
    ) -> None:
        self._folder, self._wanted, self._decode = folder, wanted, decode
        self._position = segments.START

    def read(self, key: str | None, last: int | None, follow: bool) -> Iterator[_Read]:
        try:
            spans, self._position = index.find(self._folder, key, self._wanted.after_seq, self._wanted.since)
            if last is None:
                yield from self._indexed(spans, step=1)
                yield from self._scan()
            else:
                newest = deque(self._scan(), last)
                newest.extendleft(islice(self._indexed(spans, step=-1), last - len(newest)))
                yield from newest
            while follow:
                time.sleep(_POLL_SECONDS)
                yield from self._scan()
        except OSError as error:
            raise unreadable(self._folder, error) from error

    def _indexed(self, spans: list[tuple[int, bytes]], step: int) -> Iterator[_Read]:
        for segment, rows in groupby(spans[::step], key=lambda row: row[0]):
            places = (place for _, packed in rows for place in index.unpack(packed)[::step])
            yield from self._at(segment, places)

    def _at(self, segment: int, places: Iterable[tuple[int, int]]) -> Iterator[_Read]:
        try:
            file = os.open(segments.path(self._folder, segment), os.O_RDONLY)
        except FileNotFoundError:
            return  # Retention has removed it.
        try:
            for offset, length in places:
                if record := self._match(os.pread(file, length, offset), segment, offset):
                    yield record
        finally:
            os.close(file)

    def _scan(self) -> Iterator[_Read]:
        needle = self._wanted.needle
        line = None
        for segment, offset, line in segments.lines(self._folder, self._position):
            if needle in line and (record := self._match(line, segment, offset)):
                yield record
        if line is not None:
            self._position = segments.Position(segment, offset + len(line))

    def _match(self, line: bytes, segment: int, offset: int) -> _Read | None:
        header = parse_header(line)
        if header is None:
            raise self._damage(segment, offset)
        if header.v != VERSION:
            raise EgressError(f"record {header.seq} has format {header.v}; upgrade to read it")
        try:
            return self._decode(line, header) if self._wanted.matches(header) else None
        except NOT_JSON:  # Parsing the header does not check the text of the fields that it skips.
            raise self._damage(segment, offset) from None

    def _damage(self, segment: int, offset: int) -> EgressError:
        return EgressError(
            f"{segments.path(self._folder, segment)}: byte {offset}: not a record. `ebpf-egress log verify`"
            " names the damage, and `ebpf-egress log reindex` lets queries by run or agent read around it"
        )


def unreadable(folder: str, error: OSError) -> EgressError:
    hint = "; run as root or as a member of control_group" if isinstance(error, PermissionError) else ""
    return EgressError(f"cannot read the audit log in {folder}: {error.strerror}{hint}")
