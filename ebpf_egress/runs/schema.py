"""The tables of `runs.db`. Its `user_version` rises only if an earlier release could not use it."""

import hashlib
import sqlite3

# The file has this version only while `later_runs` has a row, so that a rollback works at any other time.
VERSION = 2

_FIRST = """
    BEGIN;
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL, task TEXT,
        open INTEGER NOT NULL, holds_task INTEGER NOT NULL, ended_at REAL, record BLOB NOT NULL
    );
    CREATE TABLE policies (number INTEGER PRIMARY KEY, policy BLOB NOT NULL);
    CREATE TABLE facts (name TEXT PRIMARY KEY, value);
    CREATE INDEX open_runs ON runs (number) WHERE open;
    CREATE INDEX held_tasks ON runs (agent, task) WHERE holds_task;
    PRAGMA user_version = 1;
    COMMIT;
"""

# Each policy is stored once, under the SHA-256 of its text. The first release reads and writes `policies`, so
# that name stays as a view. What it writes is stored under the run's number, as it cannot take a digest.
_SHARED_POLICIES = """
    BEGIN;
    CREATE TABLE policy_texts (digest TEXT PRIMARY KEY, policy BLOB NOT NULL);
    CREATE TABLE run_policies (number INTEGER PRIMARY KEY, digest TEXT NOT NULL);
    CREATE INDEX policy_users ON run_policies (digest);
    INSERT INTO run_policies SELECT number, digest_of(CAST(policy AS BLOB)) FROM policies;
    INSERT OR IGNORE INTO policy_texts SELECT digest, policy FROM policies JOIN run_policies USING (number);
    DROP TABLE policies;
    CREATE VIEW policies AS SELECT number, policy FROM run_policies JOIN policy_texts USING (digest);
    CREATE TRIGGER add_policy INSTEAD OF INSERT ON policies BEGIN
        REPLACE INTO policy_texts VALUES ('run-' || NEW.number, NEW.policy);
        REPLACE INTO run_policies VALUES (NEW.number, 'run-' || NEW.number);
    END;
    CREATE TRIGGER remove_policy INSTEAD OF DELETE ON policies BEGIN
        DELETE FROM run_policies WHERE number = OLD.number;
    END;
    CREATE TABLE spare_records (number INTEGER PRIMARY KEY, record BLOB NOT NULL);
    COMMIT;
"""


# A task's number is that of its ledger, so it starts above every run's. The first release ignores this table.
_TASKS = """
    BEGIN;
    CREATE TABLE tasks (
        number INTEGER PRIMARY KEY AUTOINCREMENT, agent TEXT NOT NULL, identity TEXT NOT NULL, task TEXT NOT
        NULL, in_kernel INTEGER NOT NULL, held INTEGER NOT NULL, record BLOB NOT NULL, UNIQUE (agent,
        identity, task) ); INSERT INTO sqlite_sequence VALUES ('tasks', 0x80000000); CREATE INDEX
        runs_of_tasks ON runs (agent, task) WHERE task IS NOT NULL; COMMIT;
"""


def digest_of(policy: bytes) -> str:
    return hashlib.sha256(policy).hexdigest()


def is_current(database: sqlite3.Connection) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = 'policy_texts'").fetchall())


def migrate(database: sqlite3.Connection, version: int) -> None:
    """Each step is one transaction, so a daemon that dies in it changes nothing."""
    if not version:
        database.executescript(_FIRST)
    if not is_current(database):
        database.create_function("digest_of", 1, digest_of, deterministic=True)
        database.executescript(_SHARED_POLICIES)
    database.execute("CREATE TABLE IF NOT EXISTS later_runs (number INTEGER PRIMARY KEY)")
    database.execute(
        "CREATE TABLE IF NOT EXISTS task_drops "
        "(agent, identity, task, name, PRIMARY KEY (agent, identity, task, name))"
    )
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'tasks'").fetchall():
        database.executescript(_TASKS)


def mark_later(database: sqlite3.Connection, number: int, is_later: bool) -> None:
    """Note whether a run is open under a policy that the first release cannot read.

    While any is, that release's daemon refuses the file, and so changes nothing.
    """
    change = (
        "INSERT OR IGNORE INTO later_runs VALUES (?)"
        if is_later
        else "DELETE FROM later_runs WHERE number = ?"
    )
    if database.execute(change, (number,)).rowcount:
        has_any = database.execute("SELECT 1 FROM later_runs LIMIT 1").fetchall()
        database.execute(f"PRAGMA user_version = {VERSION if has_any else 1}")
