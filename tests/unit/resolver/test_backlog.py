import contextlib
import socket

import pytest

from ebpf_egress.resolver.backlog import FLOOD_RATE, Backlog

COUNT = 1000
FAST, SLOW = COUNT / FLOOD_RATE / 2, COUNT / FLOOD_RATE * 2


@pytest.fixture
def backlog():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        sock.bind(("127.0.0.1", 0))
        backlog = Backlog(sock)
        backlog.measure(0, now=100)
        yield backlog


def overflow(backlog):
    for _ in range(COUNT):
        backlog.sock.sendto(b"query", backlog.sock.getsockname())


def test_a_queue_that_overflowed_while_nobody_read_it_is_no_flood(backlog):
    overflow(backlog)
    backlog.measure(1, now=106)
    assert not backlog.is_flood


def test_a_flood_ends_when_the_sender_slows_down_though_the_queue_stays_full(backlog):
    overflow(backlog)
    backlog.measure(1, now=100 + FAST)
    assert backlog.is_flood
    overflow(backlog)
    backlog.measure(1, now=100 + FAST + SLOW)
    assert not backlog.is_flood


def test_a_fast_client_that_waits_for_its_answers_is_no_flood(backlog):
    backlog.measure(COUNT, now=100 + FAST)
    assert not backlog.is_flood


def overloaded_at(backlog, *times):
    found = []
    for now in times:
        backlog.measure(1, now)
        found.append(backlog.is_overloaded)
    return found


def test_a_queue_is_overloaded_while_it_stays_long_though_it_is_read(backlog):
    overflow(backlog)
    assert overloaded_at(backlog, 106, 107, 108, 109) == [False, False, False, True]
    backlog.sock.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(COUNT):
            backlog.sock.recv(8)
    assert overloaded_at(backlog, 109.1) == [False]


def test_time_in_which_nobody_read_the_queue_does_not_count(backlog):
    overflow(backlog)
    assert overloaded_at(backlog, 106, 107, 120, 121) == [False] * 4
