"""Keeps run records on disk. Budgets are not here: they are in the kernel and nowhere else."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from urllib.parse import quote

import msgspec

from ebpf_egress.errors import CannotEnforce, InvalidInput
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs.lifecycle import Phase
from ebpf_egress.runs.records import RunRecord

VERSION = 1
LISTED = 1000
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL, task TEXT,
        open INTEGER NOT NULL, holds_task INTEGER NOT NULL, ended_at REAL, record BLOB NOT NULL
    );
    CREATE TABLE policies (number INTEGER PRIMARY KEY, policy BLOB NOT NULL);
    CREATE TABLE facts (name TEXT PRIMARY KEY, value);
    CREATE INDEX open_runs ON runs (number) WHERE open;
    CREATE INDEX held_tasks ON runs (agent, task) WHERE holds_task;
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_encode, _decode = msgspec.json.encode, msgspec.json.Decoder(RunRecord).decode


class StoreFailure(CannotEnforce):
    """The records could not be read or written."""


class Store:
    def __init__(self, path: str, read_only: bool = False) -> None:
        self._path = path
        with self._failures():
            if not read_only:
                os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
            self._db = sqlite3.connect(f"file:{quote(path)}?mode={'ro' if read_only else 'rw'}", uri=True)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                raise StoreFailure(
                    f"{path} has format {version}, from a later release; this one reads {VERSION}"
                )
            if not read_only:
                self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            if not version:
                self._db.executescript(_SCHEMA)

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
            self._db.execute("DELETE FROM runs WHERE number = ?", (record.number,))
            self._db.execute("DELETE FROM policies WHERE number = ?", (record.number,))

    def find(self, run_id: str) -> RunRecord | None:
        return next(iter(self._select("id = ?", run_id)), None)

    def open_runs(self) -> list[RunRecord]:
        return self._select("open ORDER BY number")

    def latest(self) -> list[RunRecord]:
        return self._select("1 ORDER BY number DESC LIMIT ?", LISTED)[::-1]

    def holding_task(self, agent: str, task: str) -> list[RunRecord]:
        """Find the runs that keep a task from starting again with a fresh budget."""
        return self._select("holds_task AND agent = ? AND task = ? ORDER BY number", agent, task)

    def policy(self, record: RunRecord) -> Policy:
        with self._failures():
            row = self._db.execute(
                "SELECT policy FROM policies WHERE number = ?", (record.number,)
            ).fetchone()
        return Policy.from_json(row[0])

    def forget_before(self, moment: float) -> None:
        old = "SELECT number FROM runs WHERE NOT open AND NOT holds_task AND ended_at < ?"
        with self._failures(), self._db:
            for table in ("policies", "runs"):
                self._db.execute(f"DELETE FROM {table} WHERE number IN ({old})", (moment,))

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
        if policy:
            self._db.execute(
                "REPLACE INTO policies VALUES (?, ?)", (record.number, _encode(policy.to_stored()))
            )

    def _holds_task(self, record: RunRecord) -> bool:
        """A reauthorization that is withdrawn gives the hold back, however many of them there have been."""
        life = record.lifecycle()
        if life.successor or life.phase is Phase.PENDING:
            return not life.successor
        while life.withdrawn and record.parent and (parent := self.find(record.parent)):
            if parent.successor != record.id:
                break  # The id is that of a run on another node, or has been used again after retention.
            record, life = parent, parent.lifecycle()
        return life.state == "budget_exhausted"

    def _select(self, where: str, *values: object) -> list[RunRecord]:
        with self._failures():
            rows = self._db.execute(f"SELECT record FROM runs WHERE {where}", values).fetchall()
            return [_decode(row[0]) for row in rows]

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            raise StoreFailure(f"cannot use the run records in {self._path}: {error}") from error
