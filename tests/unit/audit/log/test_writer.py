import hashlib
import json
import os

import pytest

from ebpf_egress.audit.log import query, records
from ebpf_egress.audit.log.verify import verify
from ebpf_egress.audit.log.writer import AuditLog, LogUnwritable
from tests.support.events import decision
from tests.support.logs import files, files_limited_to, fill


def age(paths):
    for path in paths:
        os.utime(path, (1, 1))


def test_one_chain_runs_across_segments_and_restarts(folder, open_log):
    for _ in range(3):
        log = open_log(segment_bytes=2000)
        fill(log, 10)

    previous = "0" * 64
    lines = [line for path in files(folder) for line in path.read_bytes().splitlines()]
    for seq, line in enumerate(lines, 1):
        record = json.loads(line)
        assert (record["v"], record["seq"], record["node"], record["prev"]) == (1, seq, "node-1", previous)
        previous = hashlib.sha256(line.rpartition(b',"hash"')[0]).hexdigest()
        assert record["hash"] == previous
    assert len(files(folder)) > 3
    assert log.head == (30, previous)
    assert verify(str(folder), log.head)[:3] == (30, log.head, None)


@pytest.mark.parametrize("whole_records", [0, 3])
def test_a_torn_tail_is_repaired_and_recorded(folder, open_log, whole_records):
    fill(open_log(), whole_records)
    with open(folder / f"{1:016d}.jsonl", "ab") as file:
        file.write(b'{"v":1,"seq":4,"ts\xff')
    assert len(list(query.records(str(folder)))) == whole_records

    open_log().append(decision())

    repair, _ = list(query.records(str(folder)))[whole_records:]
    assert (repair["event"], repair["bytes"]) == ("log_repaired", 19)
    assert repair["fragment"] == '{"v":1,"seq":4,"ts\\xff'
    assert verify(str(folder)).fault is None


def test_the_head_is_found_behind_a_record_longer_than_one_read(folder, open_log):
    open_log().extend([decision(), decision(path="x" * 300_000)])
    assert open_log().append(decision()).seq == 3
    assert verify(str(folder)).fault is None


def test_retention_is_told_apart_from_removal(folder, open_log):
    log = open_log(retention=3600, segment_bytes=2000)
    old_head = records.ChainHead(1, log.append(decision()).hash)
    fill(log, 30)
    before = files(folder)
    age(before[:2])
    for _ in range(4):
        log.maintain()

    assert files(folder)[0] == before[2]
    assert verify(str(folder), log.head).fault is None
    assert verify(str(folder), old_head).fault.kind == "head-pruned"
    assert next(query.records(str(folder), run="r-1"))["seq"] == int(before[2].stem)
    before[2].unlink()
    assert verify(str(folder)).fault[:2] == ("removed", int(before[2].stem))


def test_a_quiet_log_still_honours_retention(folder, open_log):
    log = open_log(retention=3600)
    log.append(decision(ts="2020-01-01T00:00:00.000Z"))
    age(files(folder))
    log.maintain()

    assert [event["event"] for event in query.records(str(folder))] == ["log_pruned"]
    assert verify(str(folder)).fault is None


def test_an_unwritable_log_refuses_then_says_what_it_refused(folder, open_log):
    log = open_log()
    fill(log, 3)
    with files_limited_to(files(folder)[0].stat().st_size + 100):
        with pytest.raises(LogUnwritable, match="File too large"):
            log.extend([decision(), decision()])
        log.maintain()
        with pytest.raises(LogUnwritable):
            log.append(decision())
        assert not log.writable

    log.maintain()

    assert log.writable
    assert log.problem is None
    *kept, resumed = query.records(str(folder))
    assert (len(kept), resumed["event"], resumed["refused"]) == (3, "log_resumed", 3)
    assert verify(str(folder), log.head).fault is None


def test_records_do_not_follow_a_removed_file_into_nowhere(folder, open_log):
    log = open_log()
    fill(log, 3)
    files(folder)[0].unlink()
    log.maintain()
    log.append(decision())

    assert [event["seq"] for event in query.records(str(folder))] == [4]
    assert verify(str(folder)).fault[:2] == ("removed", 1)


def test_a_second_writer_is_refused(folder, open_log):
    open_log()
    with pytest.raises(LogUnwritable, match="another daemon"):
        AuditLog(str(folder), "node-1", None)


def test_only_the_owner_and_the_control_group_may_read(folder, open_log):
    group = 4242 if os.geteuid() == 0 else os.getegid()
    open_log(group=group).append(decision())
    modes = {(path.stat().st_mode & 0o777, path.stat().st_gid) for path in (folder, *folder.iterdir())}
    assert modes == {(0o750, group), (0o640, group)}
