"""The index says where in the log the records of each run, agent, host and rare kind of event are.

The index holds nothing that the log does not, so when it is missing, damaged or out of step it is built
again. It has a row for each key in each *batch* of records, not for each record: at full load that is a few
rows a second.
"""

import contextlib
import json
import os
import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote

from ebpf_egress.audit.log import hosts, records, segments
from ebpf_egress.audit.log.records import RecordHeader
from ebpf_egress.audit.log.segments import Position
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import DecisionEvent, Event, RunStarted, TotalsEvent, Widened

FILE = "index.db"
_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE batches (segment INT, start INT, stop INT, last_seq INT, latest_ts TEXT, last_hash TEXT,
                      PRIMARY KEY (segment, start)) WITHOUT ROWID;
CREATE TABLE spans (key TEXT, segment INT, start INT, last_seq INT, latest_ts TEXT, spans BLOB,
                    PRIMARY KEY (key, segment, start)) WITHOUT ROWID;
PRAGMA user_version = {_VERSION};
COMMIT;
"""
# The first release files no hosts, and shares the index after an upgrade or a rollback. This table says how
# many bytes of each segment were filed by a release that does.
_HOSTS_TABLE = "CREATE TABLE IF NOT EXISTS hosts_filed (segment INTEGER PRIMARY KEY, bytes INT)"
_BATCH_RECORDS = 20_000
_IN_LIST = "key IN (SELECT value FROM json_each(?))"
_ABOUT_HOSTS = ("run_started", "widened", "summary", "run_ended")


class IndexLookup(NamedTuple):
    """`spans` holds (segment, packed offsets and lengths). Records from `rest` on must be scanned for."""

    spans: list[tuple[int, bytes]]
    rest: Position


class Keys(NamedTuple):
    """These are some keys, and all others from the first of a pair up to the second."""

    exact: frozenset[str]
    ranges: tuple[tuple[str, str], ...] = ()
    of_hosts: bool = False

    def include(self, keys: Iterable[str]) -> bool:
        return any(key in self.exact or any(low <= key < high for low, high in self.ranges) for key in keys)


def run_keys(runs: Iterable[str]) -> Keys:
    return Keys(frozenset(f"run:{run}" for run in runs))


def host_keys(pattern: str, begun_before: str | None) -> Keys:
    """Give keys under which each run has a record if it may have had, reached or tried a matching host.

    They also cover the runs that began before that time, whose policies the log may no longer hold.
    """
    exact, start = hosts.keys_for(pattern)
    ranges = [(start, start + "~")] if start else []
    ranges += [("began:", f"began:{begun_before}~")] if begun_before else []
    return Keys(frozenset(exact), tuple(ranges), of_hosts=True)


def keys_of(line: bytes, header: RecordHeader) -> Iterable[str]:
    """Give the keys under which the record on a line is filed."""
    if header.name not in _ABOUT_HOSTS and header.decision != "deny":
        return _keys(header)
    try:
        return _keys(records.parse_event(line, header) or header)
    except (records.UnreadableRecord, *records.NOT_JSON):
        return [*_keys(header), hosts.ANYWHERE]


def key_for(run: str | None, agent: str | None, event: str | None, decision: str | None) -> str | None:
    """Give the narrowest key that holds every record with these values."""
    if run is not None:
        return f"run:{run}"
    if event not in (None, "decision"):
        return f"event:{event}"
    if decision == "deny":
        return "denied"
    return None if agent is None else f"agent:{agent}"


def _keys(record: Event | RecordHeader) -> Iterator[str]:
    if record.run_id:
        yield f"run:{record.run_id}"
    if record.agent:
        yield f"agent:{record.agent}"
    if (name := record.name) != "decision":
        yield f"event:{name}"
        if isinstance(record, RunStarted | Widened | TotalsEvent):
            yield from _run_wide_keys(record)
    elif getattr(record, "decision", None) == "deny":
        yield "denied"
        if isinstance(record, DecisionEvent):
            yield from hosts.keys_of([record.destination.host or record.destination.ip or "-"])


def _run_wide_keys(event: RunStarted | Widened | TotalsEvent) -> Iterator[str]:
    if isinstance(event, TotalsEvent):
        yield from hosts.keys_of(
            row["host"] or row["ip"] or "-" for row in (*event.destinations, *event.denied)
        )
        age = event.budget["window"]["used"] if "window" in event.budget else 0
        yield f"began:{records.timestamp(max(records.seconds(event.ts) - age - 1, 0))}"
    elif event.policy.inbound or (isinstance(event, RunStarted) and event.observe):
        yield hosts.ANYWHERE
    else:
        yield from hosts.keys_of(hosts.host_of(to) for rule in event.policy.rules for to in rule.destination)


def _stored(key: str) -> str:
    return key.encode(errors="backslashreplace").decode()


def unpack(spans: bytes) -> list[tuple[int, int]]:
    numbers = array("Q", spans)
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def find(folder: str, key: str | None, after_seq: int, since: str) -> IndexLookup:
    """Narrow a query down. With no usable index, the answer is to read the whole log."""
    try:
        with _read_only(folder) as db:
            db.execute("BEGIN")
            end = _checked_end(db, folder)
            if key is None:
                first = db.execute(
                    "SELECT segment, start FROM batches WHERE last_seq > ? AND latest_ts >= ?"
                    " ORDER BY segment, start LIMIT 1",
                    (after_seq, since),
                ).fetchone()
                return IndexLookup([], Position(*first) if first else end)
            rows = db.execute(
                "SELECT segment, spans FROM spans WHERE key = ? AND last_seq > ? AND latest_ts >= ?"
                " ORDER BY segment, start",
                (_stored(key), after_seq, since),
            )
            return IndexLookup(rows.fetchall(), end)
    except sqlite3.Error:
        return IndexLookup([], segments.START)


def find_any(folder: str, keys: Keys) -> tuple[Iterator[tuple[int, bytes]], Position]:
    """Do as `find` does for several keys. The spans are fetched one segment at a time, as they are used."""
    by_segment: defaultdict[int, list[str]] = defaultdict(list)
    try:
        with _read_only(folder) as db:
            db.execute("BEGIN")
            end = _checked_end(db, folder)
            exact = json.dumps(list(map(_stored, keys.exact)))
            for condition, values in [
                (_IN_LIST, (exact,)),
                *(("key >= ? AND key < ?", r) for r in keys.ranges),
            ]:
                for key, segment in db.execute(
                    f"SELECT DISTINCT key, segment FROM spans WHERE {condition}", values
                ):
                    by_segment[segment].append(key)
            for segment in _without_hosts(db, folder) if keys.of_hosts else ():
                by_segment[segment] += ["denied", *(f"event:{name}" for name in _ABOUT_HOSTS)]
    except sqlite3.Error:
        return iter(()), segments.START
    return ((s, _spans_in(folder, s, by_segment[s], end)) for s in sorted(by_segment)), end


def _without_hosts(db: sqlite3.Connection, folder: str) -> Iterator[int]:
    has_table = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'hosts_filed'").fetchone()
    filed = dict(db.execute("SELECT segment, bytes FROM hosts_filed")) if has_table else {}
    for segment in segments.listed(folder):
        last = db.execute(
            "SELECT stop FROM batches WHERE segment = ? ORDER BY start DESC LIMIT 1", (segment,)
        ).fetchone()
        if last and last[0] != filed.get(segment):
            yield segment


def _spans_in(folder: str, segment: int, keys: list[str], end: Position) -> bytes:
    try:
        with _read_only(folder, wait=10) as db:
            rows = db.execute(
                f"SELECT spans FROM spans WHERE {_IN_LIST} AND segment = ?", (json.dumps(keys), segment)
            )
            places = {place for (spans,) in rows for place in unpack(spans) if (segment, place[0]) < end}
            is_filed = db.execute("SELECT 1 FROM batches WHERE segment = ? LIMIT 1", (segment,)).fetchone()
            if not is_filed and os.path.exists(segments.path(folder, segment)):
                raise sqlite3.DatabaseError("it is being built again")
    except sqlite3.Error as error:
        raise EgressError(f"the index in {folder} changed while it was read ({error}); try again") from None
    return array("Q", (number for place in sorted(places) for number in place)).tobytes()


def _read_only(folder: str, wait: float = 1) -> contextlib.closing[sqlite3.Connection]:
    address = f"file:{quote(os.path.abspath(os.path.join(folder, FILE)))}?mode=ro"
    return contextlib.closing(sqlite3.connect(address, uri=True, timeout=wait))


def _checked_end(db: sqlite3.Connection, folder: str) -> Position:
    """Give where the index stops, provided that the log has the record there that the index saw."""
    if db.execute("PRAGMA user_version").fetchone()[0] != _VERSION:
        raise sqlite3.DatabaseError("another version")
    row = db.execute(
        "SELECT segment, stop, last_hash FROM batches ORDER BY segment DESC, start DESC LIMIT 1"
    ).fetchone()
    if row is None:
        return segments.START
    segment, stop, last_hash = row
    ending = f'{last_hash}"}}\n'.encode()
    with contextlib.suppress(OSError), open(segments.path(folder, segment), "rb") as file:
        if os.pread(file.fileno(), len(ending), stop - len(ending)) == ending:
            return Position(segment, stop)
    raise sqlite3.DatabaseError("out of step with the log")


class _IndexBatch:
    def __init__(self, segment: int, start: int) -> None:
        self.segment, self.start, self.stop = segment, start, start
        self.count = self.last_seq = 0
        self.latest_ts = self.last_hash = ""
        self.spans: defaultdict[str, array[int]] = defaultdict(lambda: array("Q"))


class Indexer:
    """Keeps the index up with the log. Its failures cost queries time and never cost a record."""

    def __init__(self, folder: str, name: str = FILE) -> None:
        self._folder = folder
        self.path = os.path.join(folder, name)
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._batches: list[_IndexBatch] = []
        self._end = segments.START

    def note(self, record: Event, segment: int, offset: int, length: int) -> None:
        """Take a record as it is written, to save reading it back. It is ignored if the index lags."""
        if self._end == (segment, offset):
            self._add(record, _keys(record), segment, offset, length)

    def update(self, limit: int) -> bool:
        """Store what was noted and up to `limit` records more. Give True if none is left."""
        try:
            db = self._open()
            caught_up = self._read_on(limit)
            self._store(db)
        except (sqlite3.OperationalError, OSError):
            self.close()  # A reader has the lock, or the disk is full. The next call reads these again.
            return False
        except sqlite3.DatabaseError:
            self.close()
            _remove(self.path)
            return False
        return caught_up

    def build(self) -> None:
        db, caught_up = self._open(), False
        while not caught_up:
            caught_up = self._read_on(_BATCH_RECORDS)
            self._store(db)

    def forget_before(self, segment: int) -> None:
        if self._db is not None:
            with contextlib.suppress(sqlite3.Error), self._db as db:
                db.execute("DELETE FROM batches WHERE segment < ?", (segment,))
                db.execute("DELETE FROM spans WHERE segment < ?", (segment,))
                db.execute("DELETE FROM hosts_filed WHERE segment < ?", (segment,))

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
        self._db = None
        self._batches.clear()
        self._end = segments.START

    def _open(self) -> sqlite3.Connection:
        if self._db is not None:
            with contextlib.suppress(FileNotFoundError):
                if os.stat(self.path).st_ino == self._inode:
                    return self._db
            self.close()
        if not os.path.exists(self.path):
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o640))
        os.chown(self.path, -1, os.stat(self._folder).st_gid)
        os.chmod(self.path, 0o640)
        status = os.stat(self.path)
        self._inode = status.st_ino
        self._db = db = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
        db.execute("PRAGMA synchronous = OFF")
        if status.st_size == 0:
            db.executescript(_SCHEMA)
        self._end = _checked_end(db, self._folder)
        db.execute(_HOSTS_TABLE)
        return db

    def _read_on(self, limit: int) -> bool:
        for segment, offset, line in segments.lines(self._folder, self._end):
            if not limit:
                return False
            if record := records.parse_header(line):
                limit -= 1
                self._add(record, keys_of(line, record), segment, offset, len(line))
        return True

    def _add(
        self, record: Event | RecordHeader, keys: Iterable[str], segment: int, offset: int, length: int
    ) -> None:
        batch = self._batches[-1] if self._batches else None
        if batch is None or batch.segment != segment or batch.count == _BATCH_RECORDS:
            batch = _IndexBatch(segment, offset)
            self._batches.append(batch)
        batch.count += 1
        batch.stop = offset + length
        batch.last_seq, batch.last_hash = record.seq, record.hash
        batch.latest_ts = max(batch.latest_ts, record.ts)
        for key in keys:
            batch.spans[key].extend((offset, length))
        self._end = Position(segment, batch.stop)

    def _store(self, db: sqlite3.Connection) -> None:
        with db:
            for b in self._batches:
                db.execute(
                    "INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)",
                    (b.segment, b.start, b.stop, b.last_seq, b.latest_ts, b.last_hash),
                )
                db.execute(
                    "INSERT INTO hosts_filed VALUES (?, ?)"
                    " ON CONFLICT (segment) DO UPDATE SET bytes = bytes + excluded.bytes",
                    (b.segment, b.stop - b.start),
                )
                db.executemany(
                    "INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?)",
                    (
                        (_stored(key), b.segment, b.start, b.last_seq, b.latest_ts, spans.tobytes())
                        for key, spans in b.spans.items()
                    ),
                )
        self._batches.clear()


def rebuild(folder: str) -> None:
    """Build the index again. A running daemon notices the new file, and reads on from where it stops."""
    draft = Indexer(folder, name=f"index-{os.getpid()}.db")
    try:
        draft.build()
        _remove(os.path.join(folder, FILE))
        os.replace(draft.path, os.path.join(folder, FILE))
    except (OSError, sqlite3.Error) as error:
        raise EgressError(f"cannot build the index in {folder}: {error}") from error
    finally:
        draft.close()
        _remove(draft.path)


def _remove(path: str) -> None:
    for name in (path + "-journal", path):
        with contextlib.suppress(OSError):
            os.unlink(name)
