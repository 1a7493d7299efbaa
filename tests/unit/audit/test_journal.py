import asyncio
import json

import pytest

from ebpf_egress.audit import journal as journal_module
from ebpf_egress.audit.journal import open_journal
from ebpf_egress.audit.log import query
from ebpf_egress.audit.log.writer import LogUnwritable
from ebpf_egress.config.settings import Settings
from ebpf_egress.config.targets import ExecSetting
from tests.support.events import decision, ended
from tests.support.logs import files_limited_to


class Count:
    def __init__(self, count=0):
        self.count = count

    def get(self):
        return self.count

    def set(self, count):
        self.count = count


@pytest.fixture
def start(tmp_path):
    """Open a journal, and give it with the list of the events that it has published."""
    opened = []

    def start(unlogged, **settings):
        seen = []
        settings = Settings(state_dir=str(tmp_path), node_name="node-1", **settings)
        opened.append(open_journal(settings, None, seen.append, unlogged))
        return opened[-1], seen

    yield start
    for journal in opened:
        journal.close()


def test_events_wait_for_an_unwritable_log_and_decisions_past_the_limit_are_counted(start, monkeypatch):
    monkeypatch.setattr(journal_module, "BACKLOG", 2)
    unlogged, done = Count(), []
    journal, seen = start(unlogged)
    with files_limited_to(0):
        journal.emit_decisions([decision(path=f"/{n}") for n in range(5)])
        journal.emit_end(ended(), None, lambda: done.append(True))
        with pytest.raises(LogUnwritable):
            journal.require(decision())
    assert (journal.writable, unlogged.count, done, seen) == (False, 6, [], [])

    journal.maintain()

    resumed, *logged, checkpoint = query.events(journal.folder)
    assert (resumed.name, logged, checkpoint.name) == ("log_resumed", seen, "checkpoint")
    assert [event.name for event in logged] == ["decision", "decision", "run_ended", "events_lost"]
    assert (logged[-1].count, logged[-1].cause) == (3, "log-unwritable")
    assert (journal.writable, unlogged.count, done, journal.events_lost) == (True, 0, [True], 3)


def test_what_the_last_daemon_could_not_log_is_counted_as_lost(start):
    unlogged = Count(4)
    journal, _ = start(unlogged)
    (lost,) = query.events(journal.folder)
    assert (lost.name, lost.count, lost.cause, unlogged.count) == ("events_lost", 4, "daemon-stopped", 0)


def test_a_notification_does_not_wait_for_the_log_or_claim_a_place_in_it(start, tmp_path):
    paged = tmp_path / "paged"
    journal, _ = start(Count(), notify=(ExecSetting(("sh", "-c", 'cat > "$0"', str(paged))),))
    with files_limited_to(0):
        journal.emit_end(ended(state="revoked"), None, lambda: None)

    async def deliver():
        task = asyncio.create_task(journal.outbox.deliver())
        async with asyncio.timeout(8):
            while journal.outbox.pending:
                await asyncio.sleep(0.005)
        task.cancel()

    asyncio.run(deliver())
    payload = json.loads(paged.read_text())
    assert (payload["node"], payload["cause"], "ts" in payload) == ("node-1", "revoked", True)
    assert not {"v", "seq", "prev", "hash"} & payload.keys()


def test_the_size_cap_raises_one_alert_for_what_it_removes(start):
    journal, seen = start(Count(), log_max_size=1 << 20)
    for _ in range(30):
        journal.emit_decisions([decision(path="x" * 50_000)])
        journal.maintain()
    assert [event.kind for event in seen if event.name == "alert"] == ["log-size"]
