import os

import pytest

from ebpf_egress.audit import in_flight
from ebpf_egress.audit.in_flight import InFlightFile, recover
from tests.support.events import decision
from tests.support.logs import files_limited_to


@pytest.fixture
def kept(tmp_path):
    return tmp_path / "in-flight"


def in_a_worker_that_dies(kept, work):
    if not (pid := os.fork()):
        try:
            work(InFlightFile(str(kept)))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def recovered(kept, folder, logged=True):
    seen = []
    recover(str(kept), str(folder), lambda events, unreadable: seen.append((events, unreadable)) or logged)
    return [([(e.flow, e.debit.bytes_out) for e in events], unreadable) for events, unreadable in seen]


def test_only_what_the_log_lacks_is_recovered(kept, folder, open_log):
    open_log().append(decision(flow=2))

    def work(file):
        file.release([file.put(decision(flow=1), 10, 0)], 0)
        file.put(decision(flow=2), 20, 0)
        file.set_debit(file.put(decision(flow=3, path="/" + "x" * 100_000), 30, 0), 35, 1)
        file.put(decision(flow=4), 40, 1)
        file.put(decision(flow=4), 0, 1)

    in_a_worker_that_dies(kept, work)
    assert recovered(kept, folder, logged=False) == recovered(kept, folder) == [([(3, 35), (4, 40)], 0)]
    assert list(kept.iterdir()) == []


def test_a_live_workers_file_is_left_alone(kept, folder):
    file = InFlightFile(str(kept))
    assert file.put(decision(flow=1), 10, 0)
    assert recovered(kept, folder) == []


def test_a_damaged_slot_is_counted(kept, folder):
    in_a_worker_that_dies(kept, lambda file: [file.put(decision(flow=n), n, 0) for n in (1, 2)])
    with next(kept.iterdir()).open("r+b") as file:
        file.seek(60)
        file.write(bytes(20))
    assert recovered(kept, folder) == [([(2, 2)], 1)]


def test_with_no_room_nothing_is_recorded_until_there_is(kept, monkeypatch):
    monkeypatch.setattr(in_flight, "FILE_BYTES", 128 << 10)
    file = InFlightFile(str(kept))
    with files_limited_to(0):
        assert not file.put(decision(flow=1), 1, 0)
    slots = [file.put(decision(flow=n), 1, 0) for n in range(100)]
    assert (all(slots[:60]), any(slots[64:]), len(list(kept.iterdir()))) == (True, False, 1)
    file.release(slots[:1])
    assert file.put(decision(flow=1), 1, 0) == slots[0]
