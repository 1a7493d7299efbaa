"""Reading the log. No daemon is needed: what the index does not cover yet is read from the files."""

import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby, islice

from ebpf_egress.audit.log import index, records, segments
from ebpf_egress.audit.log.records import Event
from ebpf_egress.errors import EgressError, InvalidInput

_POLL_SECONDS = 0.1
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PLAIN = re.compile(r"[\w.:/@-]+", re.ASCII)


def events(
    folder: str,
    *,
    run: str | None = None,
    agent: str | None = None,
    decision: str | None = None,
    event: str | None = None,
    since: str | float | datetime | None = None,
    after_seq: int | None = None,
    host: str | None = None,
    class_: str | None = None,
    rule: str | None = None,
    reason: str | None = None,
    last: int | None = None,
    follow: bool = False,
) -> Iterator[Event]:
    """The records that match every filter, oldest first. `last` keeps only that many of the newest."""
    fields = {"run_id": run, "agent": agent, "decision": decision, "event": event}
    fields |= {"class": class_, "reason": reason}
    wanted = _Filter(
        {name: value for name, value in fields.items() if value is not None},
        None if host is None else _normal_host(host),
        rule,
        "" if since is None else _moment(since),
        after_seq or 0,
    )
    return _Reader(folder, wanted).read(index.key_for(run, agent, event, decision), last, follow)


def _normal_host(host: str) -> str:
    from ebpf_egress.policy.names import normal_host

    try:
        return normal_host(host)
    except ValueError:
        return host.lower()  # A denied name need not be a valid one.


def _moment(since: str | float | datetime) -> str:
    """A timestamp from an age, Unix seconds or an ISO date. With no zone it is UTC, as in the log."""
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
        return records.timestamp(since)
    except (ValueError, OverflowError, OSError):
        raise InvalidInput(
            f'since: cannot read "{since}"; give an age such as 90m or 2d, or a time: 2027-01-31T09:00Z'
        ) from None


class _Filter:
    def __init__(
        self, fields: dict[str, str], host: str | None, rule: str | None, since: str, after_seq: int
    ) -> None:
        self.fields, self.host, self.rule, self.since, self.after_seq = fields, host, rule, since, after_seq
        values = [value for value in (host, rule, *fields.values()) if value and _PLAIN.fullmatch(value)]
        # Looking for one value's bytes rules most lines out at a fraction of the cost of parsing them.
        self.needle = f'"{values[0]}"'.encode() if values else b""

    def matches(self, record: Event) -> bool:
        destination = record.get("destination") or {}
        return (
            record["seq"] > self.after_seq
            and record["ts"] >= self.since
            and all(record.get(name) == value for name, value in self.fields.items())
            and (self.host is None or self.host in (destination.get("host"), destination.get("ip")))
            and (self.rule is None or self.rule in (record.get("rule"), record.get("nearest_rule")))
        )


class _Reader:
    def __init__(self, folder: str, wanted: _Filter) -> None:
        self._folder, self._wanted = folder, wanted
        self._position = segments.START

    def read(self, key: str | None, last: int | None, follow: bool) -> Iterator[Event]:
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

    def _indexed(self, spans: list[tuple[int, bytes]], step: int) -> Iterator[Event]:
        for segment, rows in groupby(spans[::step], key=lambda row: row[0]):
            places = (place for _, packed in rows for place in index.unpack(packed)[::step])
            yield from self._at(segment, places)

    def _at(self, segment: int, places: Iterable[tuple[int, int]]) -> Iterator[Event]:
        try:
            file = os.open(segments.path(self._folder, segment), os.O_RDONLY)
        except FileNotFoundError:
            return  # Past retention.
        try:
            for offset, length in places:
                if record := self._match(os.pread(file, length, offset), segment, offset):
                    yield record
        finally:
            os.close(file)

    def _scan(self) -> Iterator[Event]:
        needle = self._wanted.needle
        line = None
        for segment, offset, line in segments.lines(self._folder, self._position):
            if needle in line and (record := self._match(line, segment, offset)):
                yield record
        if line is not None:
            self._position = segments.Position(segment, offset + len(line))

    def _match(self, line: bytes, segment: int, offset: int) -> Event | None:
        record = records.parse(line)
        if record is None:
            where = f"{segments.path(self._folder, segment)}: byte {offset}"
            raise EgressError(
                f"{where}: not a record. `ebpf-egress log verify` names the damage, and"
                " `ebpf-egress log reindex` lets queries by run or agent read around it"
            )
        if record.get("v") != records.VERSION:
            raise EgressError(f"record {record['seq']} has format {record.get('v')}; upgrade to read it")
        return record if self._wanted.matches(record) else None


def unreadable(folder: str, error: OSError) -> EgressError:
    hint = "; run as root or as a member of control_group" if isinstance(error, PermissionError) else ""
    return EgressError(f"cannot read the audit log in {folder}: {error.strerror}{hint}")
