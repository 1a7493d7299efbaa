"""Reads the log. No daemon is needed: what the index does not cover yet is read from the files."""

import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby, islice
from typing import Generic, NamedTuple, TypedDict, TypeVar, Unpack

import msgspec

from ebpf_egress.audit.log import index, segments
from ebpf_egress.audit.log.hosts import WantedDestination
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
from ebpf_egress.model.events import AnyEvent, EventDestination

FOR_EVER = "~"
_POLL_SECONDS = 0.1
_TOTALS = ("summary", "run_ended")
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
    until: str | float | datetime | None  # Records of this very moment are left out.
    after_seq: int | None
    host: str | None  # It may be a wildcard, `host:port` or a URL.
    totals: bool  # `host` also keeps the summaries and ends that have a figure for it.
    class_: str | None
    rule: str | None
    reason: str | None
    last: int | None  # Only this many of the newest matches are kept.
    follow: bool  # The query never ends, and gives new records as they are written.


class ReadWatcher(NamedTuple):
    """This is shown each record that a query gives, and is told of damage, which the query then passes."""

    record: Callable[[bytes, RecordHeader, int, int], None] | None
    damage: Callable[[str], None]
    use_index: bool


def events(folder: str, **query: Unpack[LogQuery]) -> Iterator[AnyEvent]:
    """Give the events that match, oldest first. Kinds and fields that a later release added are left out.

    An unknown field of a policy may be a limit, so it raises UnreadableRecord, as a wrong type does.
    """
    return read(folder, query, parse_event)


def records(folder: str, **query: Unpack[LogQuery]) -> Iterator[AuditRecord]:
    """Give the records that match, oldest first, each whole and as it is stored."""
    return read(folder, query, lambda line, _: parse(line))


def read(
    folder: str,
    query: LogQuery,
    decode: Callable[[bytes, RecordHeader], _Read | None],
    watcher: ReadWatcher | None = None,
    keys: index.Keys | None = None,
) -> Iterator[_Read]:
    """Give what `decode` makes of each line that matches, unless that is None. `keys` narrow it further."""
    key = index.key_for(query.get("run"), query.get("agent"), query.get("event"), query.get("decision"))
    reader = _LogReader(folder, _RecordFilter(query), decode, watcher)
    if keys:
        return reader.read_any(keys)
    return reader.read(key, query.get("last"), query.get("follow", False))


def wanted_host(host: str) -> WantedDestination:
    try:
        return WantedDestination.parse(host)
    except InvalidInput:
        if re.search("[*/:]", host):
            raise
        return WantedDestination(host.lower())  # A denied name need not be a valid one.


def period(since: str | float | datetime | None, until: str | float | datetime | None) -> tuple[str, str]:
    """Give two timestamps. Where one is missing, it is text that sorts before or after any other."""
    first = "" if since is None else _moment(since, "since")
    last = FOR_EVER if until is None else _moment(until, "until")
    if last <= first:
        raise InvalidInput(f"until: {last} is not after since, {first}. A date means the start of that day")
    return first, last


def _moment(since: str | float | datetime, flag: str) -> str:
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
            f'{flag}: cannot read "{since}"; give an age such as 90m or 2d, or a time: 2027-01-31T09:00Z'
        ) from None


class _Places(msgspec.Struct):
    destination: EventDestination | None = None
    path: str | None = None
    destinations: list[EventDestination] = []
    denied: list[EventDestination] = []


class _RecordFilter:
    def __init__(self, query: LogQuery) -> None:
        host = query.get("host")
        self.since, self._until = period(query.get("since"), query.get("until"))
        self._totals = query.get("totals", False)
        self.after_seq = query.get("after_seq") or 0
        self._host = None if host is None else wanted_host(host)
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
        name = self._host.host if self._host and "/" not in self._host.host else None
        plain = [value for value in (name, self._rule, *exact.values()) if _PLAIN.fullmatch(value or "")]
        # Looking for one value's bytes rules most lines out at a fraction of the cost of parsing them.
        self.needle = f'"{plain[0]}"'.encode() if plain else b""

    def matches(self, record: RecordHeader, line: bytes) -> bool:
        if record.seq <= self.after_seq or not self.since <= record.ts < self._until:
            return False
        for field, value in self._exact:
            if getattr(record, field) != value:
                return False
        if self._rule is not None and self._rule not in (record.rule, record.nearest_rule):
            return False
        if self._host is None:
            return True
        try:
            places = msgspec.json.decode(line, type=_Places)
        except msgspec.ValidationError:
            return False
        rows = [*places.destinations, *places.denied] if self._totals and record.name in _TOTALS else []
        found = [places.destination] if places.destination else rows
        return any(self._host.matches(to.host, to.ip, to.port) for to in found) and self._host.matches_path(
            places.path
        )


class _LogReader(Generic[_Read]):
    def __init__(
        self,
        folder: str,
        wanted: _RecordFilter,
        decode: Callable[[bytes, RecordHeader], _Read | None],
        watcher: ReadWatcher | None,
    ) -> None:
        self._watcher = watcher
        self._use_index = watcher is None or watcher.use_index
        self._keys: index.Keys | None = None
        self._folder, self._wanted, self._decode = folder, wanted, decode
        self._position = segments.START

    def read(self, key: str | None, last: int | None, follow: bool) -> Iterator[_Read]:
        try:
            spans: list[tuple[int, bytes]] = []
            if self._use_index:
                spans, self._position = index.find(
                    self._folder, key, self._wanted.after_seq, self._wanted.since
                )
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
            raise segments.unreadable(self._folder, error) from error

    def read_any(self, keys: index.Keys) -> Iterator[_Read]:
        try:
            if self._use_index:
                spans, self._position = index.find_any(self._folder, keys)
                self._keys = keys if keys.of_hosts else None  # The index may give more than those.
                for segment, packed in spans:
                    yield from self._at(segment, index.unpack(packed))
            self._keys = keys
            yield from self._scan()
        except OSError as error:
            raise segments.unreadable(self._folder, error) from error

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
            self._damage(segment, offset)
            return None
        if header.v != VERSION:
            raise EgressError(f"record {header.seq} has format {header.v}; upgrade to read it")
        try:
            if not self._wanted.matches(header, line):
                return None
            if self._keys and not self._keys.include(index.keys_of(line, header)):
                return None
            if self._watcher and self._watcher.record:
                self._watcher.record(line, header, segment, offset)
            return self._decode(line, header)
        except NOT_JSON:  # Parsing the header does not check the text of the fields that it skips.
            self._damage(segment, offset)
            return None

    def _damage(self, segment: int, offset: int) -> None:
        if self._watcher:
            self._watcher.damage(f"{segments.path(self._folder, segment)}: byte {offset}: not a record")
            return
        raise EgressError(
            f"{segments.path(self._folder, segment)}: byte {offset}: not a record. `ebpf-egress log verify`"
            " names the damage, and `ebpf-egress log reindex` lets queries by run or agent read around it"
        )
