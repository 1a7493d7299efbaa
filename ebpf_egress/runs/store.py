"""Keeps the records of runs and tasks, and their policies, on disk. A live budget is only in the kernel."""

import contextlib
import os
import re
import sqlite3
import zlib
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from ebpf_egress.errors import CannotEnforce, InvalidInput
from ebpf_egress.policy import first_release, stored
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs import schema
from ebpf_egress.runs.lifecycle import RECORD_DAMAGED, End, Phase
from ebpf_egress.runs.records import RunRecord
from ebpf_egress.runs.task_records import TaskKey, TaskRecord

LISTED = 1000
# A record ends with the CRC-32 of what comes before. The first release wrote none.
_CHECKSUM = re.compile(rb',"crc":"([0-9a-f]{8})"}')
_CHECKSUM_BYTES = len(b',"crc":"00000000"}')
_DECODER = msgspec.json.Decoder(RunRecord)


class StoreFailure(CannotEnforce):
    """The records could not be read or written."""


class DamagedRecord(NamedTuple):
    """This is what the store still knows of a run whose record cannot be read."""

    number: int
    id: str
    agent: str
    task: str | None
    holds_task: bool
    ended_at: float | None
    spare: RunRecord | None  # An open run has a second copy, without its counts.


StoredRun = RunRecord | DamagedRecord


class Store:
    def __init__(self, path: str, read_only: bool = False) -> None:
        self._path = path
        with self._failures():
            if not read_only:
                os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
            self._db = sqlite3.connect(f"file:{quote(path)}?mode={'ro' if read_only else 'rw'}", uri=True)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > schema.VERSION:
                raise StoreFailure(
                    f"{path} has format {version}, from a later release; this one reads {schema.VERSION}"
                )
            if not read_only:
                self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
                schema.migrate(self._db, version)
            self._migrated = schema.is_current(self._db)

    def close(self) -> None:
        self._db.close()

    def add(self, record: RunRecord, policy: Policy, parent: RunRecord | None = None) -> int:
        """Store a new record and give its number. Its parent changes in the same transaction."""
        with self._failures(), self._db:
            if self.find(record.id):
                raise InvalidInput(f'the run id "{record.id}" has been used; each is used once')
            row = (record.id, record.agent, record.task)
            added = self._db.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, 0, 0, NULL, '')", row)
            record.number = added.lastrowid or 0
            if record.attach_point and not record.attach_point.number:
                record.attach_point.number = record.number
            self._write(record, policy)
            if parent:
                self._write(parent, None)
        return record.number

    def save(self, record: RunRecord, policy: Policy | None = None) -> None:
        with self._failures(), self._db:
            self._write(record, policy)

    def remove(self, record: RunRecord) -> None:
        with self._failures(), self._db:
            for table in ("runs", "run_policies", "spare_records"):
                self._db.execute(f"DELETE FROM {table} WHERE number = ?", (record.number,))
            schema.mark_later(self._db, record.number, False)

    def find(self, run_id: str) -> StoredRun | None:
        return next(iter(self._select("id = ?", run_id)), None)

    def open_runs(self) -> list[StoredRun]:
        return self._select("open ORDER BY number")

    def count_open(self) -> int:
        with self._failures():
            return int(self._db.execute("SELECT count(*) FROM runs WHERE open").fetchone()[0])

    def latest_ids(self) -> list[str]:
        with self._failures():
            rows = self._db.execute("SELECT id FROM runs ORDER BY number DESC LIMIT ?", (LISTED,)).fetchall()
        return [run_id for (run_id,) in reversed(rows)]

    def holding_task(self, agent: str, task: str) -> list[StoredRun]:
        """Find the runs that keep a task from starting again with a fresh budget."""
        return self._select("holds_task AND agent = ? AND task = ? ORDER BY number", agent, task)

    def latest_of_task(self, key: TaskKey) -> str | None:
        """Give the id of the last run that drew on a task's budget, or may have."""
        query = "SELECT number, id FROM runs WHERE agent = ? AND task = ? ORDER BY number DESC"
        with self._failures():
            for number, run_id in self._db.execute(query, (key.agent, key.task)).fetchall():
                record = _decode(self._blob("record", "runs", number))
                if not record or (record.task_ledger and (record.identity or "") == key.identity):
                    return str(run_id)
        return None

    def drops(self, key: TaskKey) -> list[str]:
        """Give what `then_drop` has taken from a task."""
        query = "SELECT name FROM task_drops WHERE agent = ? AND identity = ? AND task = ? ORDER BY name"
        with self._failures():
            return [name for (name,) in self._db.execute(query, key)]

    def add_drops(self, key: TaskKey, drops: list[str]) -> None:
        with self._failures(), self._db:
            self._db.executemany(
                "INSERT OR IGNORE INTO task_drops VALUES (?, ?, ?, ?)", [(*key, d) for d in drops]
            )

    def find_task(self, key: TaskKey) -> TaskRecord | None:
        return next(iter(self._select_tasks("agent = ? AND identity = ? AND task = ?", *key)), None)

    def tasks_in_kernel(self) -> list[TaskRecord]:
        return self._select_tasks("in_kernel")

    def put_task(self, record: TaskRecord) -> None:
        """Store a task in place of any with its key. A power cut must not undo this, so it is synced."""
        with self._failures():
            self._db.execute("PRAGMA synchronous = FULL")
            try:
                with self._db:
                    held = bool(record.end and record.end.state != "expired")
                    row = (record.number or None, *record.key, record.in_kernel, held, _encode(record))
                    added = self._db.execute("REPLACE INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?)", row)
                record.number = added.lastrowid or 0
            finally:
                self._db.execute("PRAGMA synchronous = NORMAL")

    def policy_text(self, number: int) -> bytes | None:
        """Give a run's policy as JSON, or None if that is missing or does not match its digest."""
        with self._failures():
            text = self._blob("policy", "policies", number)
            digest = self._blob("digest", "run_policies", number) if self._migrated else None
        if text and digest and not digest.startswith(b"run-") and digest != schema.digest_of(text).encode():
            return None
        return text

    def forget_before(self, moment: float) -> None:
        old = "SELECT number FROM runs WHERE NOT open AND NOT holds_task AND ended_at < ?"
        of_task = "agent = runs.agent AND task = runs.task"
        old += f" AND NOT EXISTS (SELECT 1 FROM tasks WHERE {of_task} AND (held OR in_kernel))"
        with self._failures(), self._db:
            for table in ("run_policies", "spare_records", "runs"):
                self._db.execute(f"DELETE FROM {table} WHERE number IN ({old})", (moment,))
            self._db.execute(
                "DELETE FROM tasks WHERE NOT in_kernel AND NOT EXISTS "
                "(SELECT 1 FROM runs WHERE agent = tasks.agent AND task = tasks.task)"
            )
            self._db.execute(
                "DELETE FROM task_drops WHERE (agent, task) NOT IN "
                "(SELECT agent, task FROM runs WHERE task NOT NULL)"
            )
            self._db.execute("DELETE FROM policy_texts WHERE digest NOT IN (SELECT digest FROM run_policies)")

    def fact(self, name: str) -> str | int | float | None:
        with self._failures():
            row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    def set_fact(self, name: str, value: str | float) -> None:
        with self._failures(), self._db:
            self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, value))

    def _write(self, record: RunRecord, policy: Policy | None) -> None:
        holds_task = bool(record.task) and self._holds_task(record)
        self._db.execute(
            "UPDATE runs SET open = ?, holds_task = ?, ended_at = ?, record = ? WHERE number = ?",
            (record.open, holds_task, record.ended_at, _encode(record), record.number),
        )
        if record.open:
            self._put("spare_records", "record", record.number, _encode(record.without_counts()))
        else:
            self._db.execute("DELETE FROM spare_records WHERE number = ?", (record.number,))
        if policy or not record.open:
            is_later = policy is not None and policy.to_stored().version > first_release.VERSION
            schema.mark_later(self._db, record.number, is_later and record.open)
        if policy:
            text = msgspec.json.encode(policy.to_stored())
            digest = schema.digest_of(text)
            self._put("policy_texts", "policy", digest, text)
            self._put("run_policies", "digest", record.number, digest)

    def _put(self, table: str, column: str, key: int | str, value: bytes | str) -> None:
        """Write a row, unless the table has exactly that one."""
        change = f"SET {column} = excluded.{column} WHERE {column} IS NOT excluded.{column}"
        self._db.execute(f"INSERT INTO {table} VALUES (?, ?) ON CONFLICT DO UPDATE {change}", (key, value))

    def _holds_task(self, record: RunRecord) -> bool:
        """A reauthorization that is withdrawn gives the hold back, however many of them there have been."""
        life = record.lifecycle()
        if life.successor or life.phase is Phase.PENDING:
            return not life.successor
        if record.task_ledger or record.ended_by:
            return False  # The budget that ran out was not its own.
        while life.withdrawn and record.parent and (parent := self.find(record.parent)):
            if isinstance(parent, DamagedRecord):
                return True  # It may have been exhausted.
            if parent.successor != record.id:
                break  # The id is that of a run on another node, or has been used again after retention.
            record, life = parent, parent.lifecycle()
        return life.state == "budget_exhausted"

    def _select(self, where: str, *values: object) -> list[StoredRun]:
        columns = "number, id, agent, task, holds_task, ended_at"
        with self._failures():
            rows = self._db.execute(f"SELECT {columns} FROM runs WHERE {where}", values).fetchall()
            return [self._read(DamagedRecord._make((*row, None))) for row in rows]

    def _select_tasks(self, where: str, *values: object) -> list[TaskRecord]:
        """A task whose record is damaged has lost its count, so it is held."""
        query = f"SELECT number, agent, identity, task, CAST(record AS BLOB) FROM tasks WHERE {where}"
        with self._failures():
            rows = self._db.execute(query, values).fetchall()
        found = []
        for number, *key, data in rows:
            record = TaskRecord(TaskKey(*key), None, None, end=End("revoked", RECORD_DAMAGED, 0))
            if _checksum_holds(data):
                try:
                    record = msgspec.json.decode(data, type=TaskRecord)
                except msgspec.DecodeError as error:
                    raise stored.unreadable(error) from None
            record.number = number
            found.append(record)
        return found

    def _read(self, row: DamagedRecord) -> StoredRun:
        record = _decode(self._blob("record", "runs", row.number))
        if record and (record.number, record.id) == (row.number, row.id):
            return record
        return row._replace(
            spare=_decode(self._blob("record", "spare_records", row.number)) if self._migrated else None
        )

    def _blob(self, column: str, table: str, number: int) -> bytes | None:
        """Give None if the value is missing, or lies on a page that SQLite finds corrupt."""
        try:
            query = f"SELECT CAST({column} AS BLOB) FROM {table} WHERE number = ?"
            row = self._db.execute(query, (number,)).fetchone()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT:
                raise
            return None
        return row[0] if row else None

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreFailure(f"cannot use the run records in {self._path}: {error}") from error


def _encode(record: RunRecord | TaskRecord) -> bytes:
    body = msgspec.json.encode(record)[:-1]
    return b'%b,"crc":"%08x"}' % (body, zlib.crc32(body))


def _checksum_holds(data: bytes) -> bool:
    stated = _CHECKSUM.fullmatch(data[-_CHECKSUM_BYTES:])
    return stated is not None and int(stated[1], 16) == zlib.crc32(data[:-_CHECKSUM_BYTES])


def _decode(data: bytes | None) -> RunRecord | None:
    if not data:
        return None
    stated = _CHECKSUM.fullmatch(data[-_CHECKSUM_BYTES:])
    if stated and not _checksum_holds(data):
        return None
    try:
        record = _DECODER.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    # Only a record of the first release, which has no policy_hash, may lack the checksum.
    return record if stated or not record.policy_hash else None
