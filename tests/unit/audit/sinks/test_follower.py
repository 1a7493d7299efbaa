import json
import queue
import threading

import pytest

from ebpf_egress.audit.log import segments
from ebpf_egress.audit.sinks import follower
from ebpf_egress.audit.sinks.follower import SinkFollower
from tests.support.logs import files, fill


class Collector:
    """This sink starts from a stored cursor, and takes nothing until `ready` is set."""

    def __init__(self, cursor=segments.START):
        self.cursor, self.batches, self.ready = cursor, queue.Queue(), threading.Event()

    def start(self, opened_at):
        return self.cursor

    def write(self, lines, cursor):
        self.ready.wait(10)
        self.cursor = cursor
        self.batches.put([json.loads(line)["seq"] for line in lines])

    def take(self, count):
        self.ready.set()
        return [self.batches.get(timeout=10) for _ in range(count)]


@pytest.fixture
def follow():
    followers = []

    def follow(log, sink):
        followers.append(SinkFollower(sink, log.folder, log.opened_at, log.end))
        return followers[-1]

    yield follow
    for each in followers:
        each.close()


def test_a_sink_resumes_from_its_cursor_in_order_across_segments(open_log, follow, monkeypatch):
    monkeypatch.setattr(follower, "BATCH_RECORDS", 4)
    log, first = open_log(segment_bytes=1000), Collector()
    fill(log, 6)
    following = follow(log, first)
    assert first.take(2) == [[1, 2, 3, 4], [5, 6]]
    following.close()

    fill(log, 3)
    second = Collector(first.cursor)
    follow(open_log(), second)
    assert second.take(1) == [[7, 8, 9]]


def test_a_stalled_sink_delays_no_other_and_misses_nothing(open_log, follow):
    log, stalled, prompt = open_log(), Collector(), Collector()
    fill(log, 2)
    follow(log, stalled)
    follow(log, prompt)
    assert prompt.take(1) == [[1, 2]]
    assert stalled.batches.empty()
    assert stalled.take(1) == [[1, 2]]


def test_a_line_of_a_write_that_may_be_taken_back_is_not_given(folder, open_log, follow):
    log, sink = open_log(), Collector()
    fill(log, 1)
    with open(files(folder)[0], "ab") as file:
        file.write(b'{"seq":2}\n')
    follow(log, sink)
    assert sink.take(1) == [[1]]
