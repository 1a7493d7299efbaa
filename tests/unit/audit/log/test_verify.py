import json

import pytest

from ebpf_egress.audit.log.verify import parse_head, verify
from tests.support.logs import files, fill, sealed_line


def resealed(line):
    record = json.loads(line) | {"decision": "deny"}
    del record["hash"]
    return sealed_line(record)


TAMPERING = {
    "edited": (lambda ls: [*ls[:4], ls[4].replace(b"api.", b"www."), *ls[5:]], "edited", 5),
    "edited, with a fresh hash": (lambda ls: [*ls[:4], resealed(ls[4]), *ls[5:]], "edited", 5),
    "overwritten": (lambda ls: [*ls[:4], b"\0\0\0\n", *ls[5:]], "edited", 5),
    "last edited": (lambda ls: [*ls[:9], ls[9].replace(b"api.", b"www.")], "edited", 10),
    "removed": (lambda ls: ls[:4] + ls[6:], "removed", 5),
    "first removed": (lambda ls: ls[1:], "removed", 1),
    "swapped": (lambda ls: [*ls[:4], ls[5], ls[4], *ls[6:]], "reordered", 5),
    "moved to the end": (lambda ls: [*ls[:2], *ls[3:], ls[2]], "reordered", 3),
    "repeated": (lambda ls: [*ls[:5], ls[2], *ls[5:]], "inserted", 3),
    "two faults": (lambda ls: [ls[0], *ls[2:7], b"x\n", *ls[8:]], "removed", 2),
}


@pytest.mark.parametrize(("change", "kind", "seq"), TAMPERING.values(), ids=TAMPERING)
def test_verify_names_the_first_fault(folder, open_log, change, kind, seq):
    fill(open_log(), 10)
    (path,) = files(folder)
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))

    fault = verify(str(folder)).fault
    assert (fault.kind, fault.seq, fault.file) == (kind, seq, str(path))


def test_only_an_exported_head_shows_a_cut_tail(folder, open_log):
    log = open_log()
    fill(log, 10)
    exported = parse_head(f"10:{log.head.hash[:12].upper()}")
    assert verify(str(folder), exported).fault is None
    (path,) = files(folder)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:7]))

    assert verify(str(folder)).fault is None
    assert verify(str(folder), exported).fault[:2] == ("truncated", 8)
    fill(open_log(), 5)
    assert verify(str(folder), exported).fault[:2] == ("rewritten", 10)
