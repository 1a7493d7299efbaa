"""Run records on disk. Budgets are not here: they are in the kernel and nowhere else."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import orjson

from ebpf_egress.errors import CannotEnforce, InvalidInput
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs.records import EXHAUSTED, Record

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

    def add(self, record: Record, policy: Policy, parent: Record | None = None) -> None:
        """Give the record its number. Its parent changes in the same step, or neither does."""
        with self._failures(), self._db:
            if self.find(record.id):
                raise InvalidInput(f'the run id "{record.id}" has been used; each is used once')
            row = (record.id, record.agent, record.task)
            added = self._db.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, 0, 0, NULL, '')", row)
            record.number = added.lastrowid or 0
            if record.site and not record.site.number:
                record.site.number = record.number  # a sandbox has the number of its first run
            self._write(record, policy)
            if parent:
                self._write(parent, None)

    def save(self, record: Record, policy: Policy | None = None) -> None:
        with self._failures(), self._db:
            self._write(record, policy)

    def remove(self, record: Record) -> None:
        with self._failures(), self._db:
            self._db.execute("DELETE FROM runs WHERE number = ?", (record.number,))
            self._db.execute("DELETE FROM policies WHERE number = ?", (record.number,))

    def find(self, run_id: str) -> Record | None:
        return next(iter(self._select("id = ?", run_id)), None)

    def open_runs(self) -> list[Record]:
        return self._select("open ORDER BY number")

    def latest(self) -> list[Record]:
        return self._select("1 ORDER BY number DESC LIMIT ?", LISTED)[::-1]

    def holding_task(self, agent: str, task: str) -> list[Record]:
        """A task's exhausted runs that nobody has reauthorized, and its grants that nobody has claimed."""
        return self._select("holds_task AND agent = ? AND task = ? ORDER BY number", agent, task)

    def policy(self, record: Record) -> Policy:
        with self._failures():
            row = self._db.execute(
                "SELECT policy FROM policies WHERE number = ?", (record.number,)
            ).fetchone()
        return Policy.from_json(orjson.loads(row[0]))

    def forget_before(self, moment: float) -> None:
        old = "SELECT number FROM runs WHERE NOT open AND NOT holds_task AND ended_at < ?"
        with self._failures(), self._db:
            for table in ("policies", "runs"):
                self._db.execute(f"DELETE FROM {table} WHERE number IN ({old})", (moment,))

    def fact(self, name: str) -> Any:
        with self._failures():
            row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row and row[0]

    def set_fact(self, name: str, value: str | float) -> None:
        with self._failures(), self._db:
            self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, value))

    def _write(self, record: Record, policy: Policy | None) -> None:
        holds_task = record.unclaimed or (record.state == EXHAUSTED and not record.successor)
        self._db.execute(
            "UPDATE runs SET open = ?, holds_task = ?, ended_at = ?, record = ? WHERE number = ?",
            (record.open, holds_task and bool(record.task), record.ended_at, _dump(record), record.number),
        )
        if policy:
            self._db.execute("REPLACE INTO policies VALUES (?, ?)", (record.number, _dump(policy)))

    def _select(self, where: str, *values: object) -> list[Record]:
        with self._failures():
            rows = self._db.execute(f"SELECT record FROM runs WHERE {where}", values).fetchall()
        return [Record.from_json(orjson.loads(row[0])) for row in rows]

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreFailure(f"cannot use the run records in {self._path}: {error}") from error


def _dump(value: Record | Policy) -> bytes:
    return orjson.dumps(value.to_json())
