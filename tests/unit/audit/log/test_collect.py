"""Printed records are sorted back into each node's log, whatever a log pipeline did to the lines."""

import io
import json

import pytest

from ebpf_egress.audit.log import records
from ebpf_egress.audit.log.collect import collect
from ebpf_egress.audit.log.copies import log_folders
from ebpf_egress.audit.log.verify import verify
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.events import Alert


def chain(node, count=4, start=0):
    lines, prev = [], records.GENESIS.hash
    for seq in range(1, count + 1):
        event = Alert(kind="test", message="x" * 200)
        record, line = records.seal(event, seq, prev, node, records.timestamp(start + seq))
        lines.append(line)
        prev = record.hash
    return lines


def collected(folder, lines):
    found = collect([("lines.txt", io.BytesIO(b"".join(lines)))], str(folder))
    return found, {path.parent.name: path.read_bytes() for path in folder.glob("*/*.jsonl")}


def by_cri(line):
    stamp = b"2027-01-01T00:00:00.5Z "
    return b"%bstdout P %b\n%bstderr F other\n%bstdout F %b" % (stamp, line[:99], stamp, stamp, line[99:])


@pytest.mark.parametrize(
    "dressed",
    [
        bytes,
        lambda line: b"[pod/node-agent-x/daemon] 2027-01-01T00:00:00Z " + line,
        lambda line: b"\xef\xbb\xbf" + line.replace(b"\n", b" \r\n"),
        lambda line: json.dumps({"log": line.decode(), "stream": "stdout"}).encode() + b"\n",
        by_cri,
    ],
    ids=["plain", "kubectl", "windows", "fluent bit", "cri"],
)
def test_mixed_and_repeated_lines_give_each_nodes_own_bytes(tmp_path, dressed):
    one, two = chain("one"), chain("../two")
    found, logs = collected(tmp_path, map(dressed, [*two[::-1], b"a message" * 20 + b"\n", *one, *one[1:3]]))
    assert logs == {"one": b"".join(one), "%2Ftwo": b"".join(two)}
    assert found.skipped and not found.damaged and len(log_folders([str(tmp_path)])) == 2


def test_a_node_that_started_a_new_log_under_its_old_name_gets_two(tmp_path):
    old, new = chain("node", 6), chain("node", 6, start=1000)
    del old[2], new[3]
    _, logs = collected(tmp_path, [*new, *old])
    assert logs == {"node": b"".join(old), "node+2": b"".join(new)}
    assert verify(str(tmp_path / "node")).fault.message == "record 3 was removed"


def test_a_changed_record_is_named_and_left_out_and_no_folder_is_overwritten(tmp_path):
    lines = chain("node")
    found, logs = collected(tmp_path, [*lines[:3], lines[3].replace(b"test", b"best")])
    assert found.damage == ["lines.txt:4: this record was cut or changed, so it is left out"]
    with pytest.raises(InvalidInput, match="is not empty"):
        collected(tmp_path, lines)
    assert logs == {"node": b"".join(lines[:3])}
