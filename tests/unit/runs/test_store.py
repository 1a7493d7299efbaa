import contextlib
import sqlite3

import msgspec
import pytest

from ebpf_egress.errors import InvalidInput
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs.attach_points import AttachedContainer, AttachedInterface, LaunchedCgroup
from ebpf_egress.runs.records import RunRecord
from ebpf_egress.runs.schema import VERSION
from ebpf_egress.runs.store import DamagedRecord, Store, StoreFailure
from tests.support.policies import ask, policy

POLICY = policy("destination: a.test")
COMPLETED, EXHAUSTED = "completed", "budget_exhausted"

# As the first release wrote it. Never change this: add a later format's beside it.
FORMAT_1 = """
CREATE TABLE runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL, task TEXT,
    open INTEGER NOT NULL, holds_task INTEGER NOT NULL, ended_at REAL, record BLOB NOT NULL
);
CREATE TABLE policies (number INTEGER PRIMARY KEY, policy BLOB NOT NULL);
CREATE TABLE facts (name TEXT PRIMARY KEY, value);
CREATE INDEX open_runs ON runs (number) WHERE open;
CREATE INDEX held_tasks ON runs (agent, task) WHERE holds_task;
PRAGMA user_version = 1;
INSERT INTO runs VALUES (7, 'r-1', 'reader', 't-9', 1, 1, 1798761660.5, CAST('
    {"id": "r-1", "agent": "reader", "on_terminal": "isolate", "rule_ids": ["db", "api"], "number": 7,
    "observe": false, "task": "t-9", "label": null, "request": null, "reauthorize_command": null,
    "parent": null, "successor": null, "aliases": [], "site": {"hook": "container", "number": 7, "cgroup":
    ["/sys/fs/cgroup/box", 4242], "processes": null, "links": [["veth1", 9]], "namespace": null, "owner":
    null}, "attached": true, "announced": true, "reported": true, "log_seq": 0, "started_at":
    1798761600.5, "started_boot": 5000000000, "clock_offset": 1798761595.5, "state": "budget_exhausted",
    "reason": "bytes_out", "ended_at": 1798761660.5, "exit_status": null, "alerted": [], "narrowings": 0,
    "events_lost": 0, "denied": [], "denials": 0, "totals": null}
' AS BLOB));
INSERT INTO policies VALUES (7, CAST('
    {"version": 1, "agent": "reader", "identity": null, "budget": {"destinations": 256, "bytes_out": 1024,
    "window": 86400, "names": 4096, "credentials": []}, "rules": [{"id": "api", "destination":
    ["https://api.test/v1"], "class": "unknown", "capabilities": ["read-only-fetch",
    "file-transfer-inbound"], "methods": ["GET", "HEAD"], "payload_class": "any"}], "deny": [], "inbound":
    [], "payload_classes": {}, "sources": [{"name": "c.yaml", "sha256":
    "3d5526dfb55dd095c1c55e739c88109b2d0c70ab244e34de0c651dfc6c04a355"}], "dropped": [{"id": "db",
    "destination": ["tcp://db.test:5432"], "class": "unknown", "capabilities": ["read-only-fetch",
    "form-submission", "file-transfer-outbound", "authenticated-write", "file-transfer-inbound",
    "tunnel"], "payload_class": "any"}], "capped": ["bytes_out"]}
' AS BLOB));
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs #1?.db"


@pytest.fixture
def store(path):
    with contextlib.closing(Store(str(path))) as store:
        yield store


def write(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def added(store, id, parent=None, **fields):
    point = LaunchedCgroup(cgroup=("/sys/fs/cgroup/box", 4242), owner=(7, 8))
    usual = {"attach_point": point, "start_logged": True, "end_logged": True, "parent": parent and parent.id}
    record = RunRecord(id, "a", "kill", ["r1"], **usual | fields)
    store.add(record, POLICY, parent)
    return record


def test_records_of_the_first_format_load(path):
    write(path, FORMAT_1)
    with contextlib.closing(Store(str(path))) as store:
        (record,) = store.open_runs()
        assert store.holding_task("reader", "t-9") == [record]
        assert (record.id, record.number, record.state, record.rule_ids) == (
            "r-1",
            7,
            EXHAUSTED,
            ["db", "api"],
        )
        assert record.attach_point == AttachedContainer(
            number=7, cgroup=("/sys/fs/cgroup/box", 4242), links=[("veth1", 9)]
        )
        kept = Policy.from_json(store.policy_text(record.number))
        assert kept.budget.bytes_out == 1024
        assert ask(kept, "GET https://api.test/v1/x")["reason"] == "allowed"
        assert ask(kept, "POST https://api.test/v1/x")["reason"] == "method-not-allowed"
        assert ask(kept, "tcp://db.test:5432")["reason"] == "rule-dropped"
        assert added(store, "r-2").number == 8


@pytest.mark.parametrize("read_only", [False, True])
def test_a_later_format_is_refused_and_left_as_it_is(path, read_only):
    write(path, f"{FORMAT_1} PRAGMA user_version = {VERSION + 1};")
    before = path.read_bytes()
    with pytest.raises(StoreFailure, match=f"format {VERSION + 1}, from a later release"):
        Store(str(path), read_only)
    assert path.read_bytes() == before


def test_a_damaged_file_is_named_and_left_as_it_is(path):
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(StoreFailure, match=path.stem[:7]):
        Store(str(path))
    assert path.read_bytes() == b"not a database" * 100


def test_a_record_comes_back_as_it_was_saved(store, path):
    record = added(store, "r-1", attached=True, labels={"pod": "p"}, started_boot=2**62 + 1)
    assert (store.find("r-1"), Policy.from_json(store.policy_text(record.number))) == (record, POLICY)
    assert path.stat().st_mode & 0o077 == 0


def test_an_id_is_used_once_and_a_refusal_leaves_the_parent_alone(store):
    parent = added(store, "r-1")
    parent.successor = "r-1"
    with pytest.raises(InvalidInput, match="used once"):
        added(store, "r-1", parent)
    assert store.find("r-1").successor is None


def test_a_number_is_never_given_twice(store):
    """The kernel may still hold something under it."""
    first = added(store, "r-1")
    store.remove(first)
    assert added(store, "r-2").number > first.number


def test_an_exhausted_run_holds_its_task_until_its_successor_is_claimed(store):
    spent = added(store, "r-1", task="t", state=EXHAUSTED)
    assert store.holding_task("a", "t") == [spent]
    assert store.holding_task("b", "t") == store.holding_task("a", "u") == []
    spent.successor = "r-2"
    successor = added(store, "r-2", spent, task="t", attach_point=None)
    assert store.holding_task("a", "t") == [successor]
    successor.attach_point, successor.attached = AttachedInterface(links=[]), True
    store.save(successor)
    assert store.holding_task("a", "t") == []


@pytest.mark.parametrize(
    ("first", "later", "held"),
    [
        (EXHAUSTED, [{"state": "revoked", "start_logged": False}], True),
        (EXHAUSTED, [{"state": "revoked"}], True),
        (EXHAUSTED, [{"state": COMPLETED, "start_logged": False}], True),
        (EXHAUSTED, [{"state": "revoked"}, {"state": "revoked"}], True),
        (EXHAUSTED, [{"state": COMPLETED}], False),
        (EXHAUSTED, [{"state": COMPLETED}, {"state": "revoked"}], False),
        ("expired", [{"state": "revoked"}], False),
    ],
)
def test_a_withdrawn_reauthorization_gives_the_hold_back(store, first, later, held):
    last = added(store, "r-0", task="t", state=first)
    for number, fields in enumerate(later, 1):
        last.successor = f"r-{number}"
        successor = added(store, last.successor, last, task="t")
        last = msgspec.structs.replace(successor, **fields)
        store.save(last)
    assert store.holding_task("a", "t") == [last] * held


def test_only_old_runs_that_nothing_depends_on_are_forgotten(store):
    added(store, "old", state=COMPLETED, ended_at=1)
    added(store, "recent", state=COMPLETED, ended_at=3)
    added(store, "closed", state=COMPLETED, ended_at=1, attached=True)
    added(store, "unreported", state=COMPLETED, ended_at=1, end_logged=False)
    added(store, "holding", state=EXHAUSTED, ended_at=1, task="t")
    store.forget_before(2)
    assert store.latest_ids() == ["recent", "closed", "unreported", "holding"]


def test_a_field_that_a_later_release_added_does_not_stop_a_rollback(path):
    write(path, FORMAT_1.replace('"number": 7', '"number": 7, "novelty": 1'))
    with contextlib.closing(Store(str(path))) as store:
        assert store.find("r-1").attach_point.number == 7


def rows(path, query, *values):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(query, values).fetchall()


def test_a_policy_is_stored_once_and_goes_with_its_last_run(store, path):
    for number in range(3):
        added(store, f"r-{number}", state=COMPLETED, ended_at=number)
    store.forget_before(2)
    assert rows(path, "SELECT count(*) FROM policy_texts") == [(1,)]
    store.forget_before(3)
    assert rows(path, "SELECT count(*) FROM policy_texts") == [(0,)]


def test_the_first_release_can_read_replace_and_delete_a_shared_policy(store, path):
    first, second = added(store, "r-1"), added(store, "r-2")
    shared = store.policy_text(first.number)
    assert rows(path, "SELECT policy FROM policies WHERE number = ?", second.number) == [(shared,)]
    rows(path, "REPLACE INTO policies VALUES (?, ?)", first.number, b"{}")
    assert (store.policy_text(first.number), store.policy_text(second.number)) == (b"{}", shared)
    rows(path, "DELETE FROM policies WHERE number = ?", first.number)
    assert (store.policy_text(first.number), store.policy_text(second.number)) == (None, shared)


def test_no_changed_byte_of_a_record_goes_unnoticed(store, path):
    record = added(store, "r-1", attached=True, policy_hash=POLICY.hash)
    ((whole,),) = rows(path, "SELECT record FROM runs")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = OFF")
        for place in range(len(whole)):
            damaged = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
            database.execute("UPDATE runs SET record = ?", (damaged,))
            assert store.find("r-1") == DamagedRecord(1, "r-1", "a", None, False, None, record), place
