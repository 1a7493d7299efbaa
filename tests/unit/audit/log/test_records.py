import json
import os

import pytest

from ebpf_egress.audit.log import query, records
from ebpf_egress.audit.log.verify import verify
from ebpf_egress.model.events import Process
from tests.support.events import HOSTILE, decision
from tests.support.logs import files


def test_hostile_text_is_one_line_of_ascii_and_comes_back_whole(folder, open_log):
    open_log().append(decision(host=HOSTILE, process=Process(1, os.fsdecode(b"a\xff")), hash="x", seq=99))

    line = files(folder)[0].read_bytes().removesuffix(b"\n")
    assert line.decode("ascii").isprintable()
    (event,) = query.records(str(folder))
    assert (event["seq"], event["destination"]["host"]) == (1, HOSTILE)
    assert event["process"]["comm"] == "a\\udcff"
    assert verify(str(folder)).fault is None


def test_a_line_keeps_the_order_that_released_readers_count_on():
    event = decision(ts="2020-01-01T00:00:00.000Z")
    record, line = records.seal(event, 7, "ab" * 32, "n\u00f6de", "2027-01-01T00:00:00.000Z")

    names = json.loads(line, object_pairs_hook=lambda pairs: [name for name, _ in pairs])
    assert line.isascii()
    assert line.startswith(b'{"v":1,"seq":7,"ts":"2020-01-01T00:00:00.000Z",')
    assert names[3:6] + names[-2:] == ["node", "event", "run_id", "prev", "hash"]
    assert len(names) == len(set(names))
    assert records.parse_event(line, records.parse_header(line)) == record
    assert (event.seq, event.node, event.hash) == (0, "", "")


@pytest.mark.parametrize(
    "line", [b"", b"[]", b'{"seq":1}', b'{"seq":true,"ts":"","hash":""}', b'{"seq":1,"ts":"\xff","hash":""}']
)
def test_a_line_that_is_no_record_has_no_header(line):
    assert records.parse_header(line) is None
