import json
import os
import time

import pytest

from ebpf_egress.audit.log import keys, query, writer
from ebpf_egress.audit.log.checkpoints import CheckpointSigner
from ebpf_egress.audit.log.copies import LogCopy
from ebpf_egress.audit.log.verify import verify
from ebpf_egress.errors import InvalidInput
from tests.support.events import decision, ended
from tests.support.logs import files, fill, sealed_line


@pytest.fixture
def key(tmp_path):
    return keys.NodeKey(str(tmp_path))


@pytest.fixture
def signed(open_log, key):
    return lambda **options: open_log(signer=CheckpointSigner(key), **options)


def trusting(key):
    return frozenset({key.current().public})


def stored(folder):
    return list(query.records(str(folder)))


def forge(folder, records, renumber=False):
    """Replace the log by these records, and compute the hashes again as anyone can."""
    for path in folder.iterdir():
        path.unlink()
    prev, lines = records[0]["prev"], []
    for number, record in enumerate(records, records[0]["seq"]):
        fields = {name: value for name, value in record.items() if name not in ("prev", "hash")}
        lines.append(sealed_line(fields | {"seq": number if renumber else record["seq"], "prev": prev}))
        prev = json.loads(lines[-1])["hash"]
    (folder / f"{records[0]['seq']:016d}.jsonl").write_bytes(b"".join(lines))


def kind(folder, head=None, trusted=frozenset()):
    fault = verify(str(folder), head, trusted).fault
    return fault and fault.kind


def test_a_checkpoint_follows_each_end_and_a_growing_log_but_not_an_idle_one(
    folder, signed, key, monkeypatch
):
    log = signed()
    assert [event.name for event in log.extend([decision(), ended()])] == ["decision", "run_ended"]
    log.append(decision())
    log.maintain()
    assert verify(str(folder), None, trusting(key))[2:5] == (None, 1, 3)
    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    for _ in range(3):
        log.maintain()
    assert [record["event"] for record in stored(folder)[3:]] == ["decision", "checkpoint"]


FORGERIES = {
    "an edit": (lambda rs: [rs[0] | {"path": "/other"}, *rs[1:]], "bad-signature"),
    "a removal": (lambda rs: [rs[0], *rs[2:]], "bad-signature"),
    "no checkpoints": (lambda rs: [r for r in rs if r["event"] != "checkpoint"], "unsigned"),
    "no last checkpoint": (lambda rs: rs[:-1], "unsigned"),
    "a late record": (lambda rs: [*rs, rs[0], rs[0] | {"ts": "2999-01-01T00:00:00.000Z"}], "unsigned"),
    "a shorter retention": (lambda rs: [*rs[:-1], rs[-1] | {"retention": 1.0}], "bad-signature"),
}


@pytest.mark.parametrize(("change", "fault"), FORGERIES.values(), ids=FORGERIES)
def test_only_the_key_shows_a_chain_that_was_sealed_again(folder, signed, key, change, fault):
    log = signed()
    for run in ("r-1", "r-2"):
        log.extend([decision(run), decision(run), ended(run)])
    forge(folder, change(stored(folder)), renumber=True)
    assert (kind(folder), kind(folder, trusted=trusting(key))) == (None, fault)


def test_the_old_key_and_the_new_each_check_a_log_across_rotations(tmp_path, folder, signed, key):
    log, first = signed(), trusting(key)
    for _ in range(2):
        log.append(ended())
        keys.NodeKey(str(tmp_path)).rotate()
    log.append(ended())
    assert first != trusting(key)
    for trusted in (first, trusting(key)):
        assert verify(str(folder), None, trusted)[2:5] == (None, 3, 6)

    (tmp_path / keys.FILE).unlink()
    log.append(ended())
    assert kind(folder, trusted=first) == "unknown-key"


def test_a_damaged_key_stops_signing_and_not_logging(tmp_path, folder, signed):
    (tmp_path / keys.FILE).write_text("{")
    log = signed()
    log.append(ended())
    assert "is damaged" in log.signing_problem
    assert LogCopy(str(folder)).chain()["signatures"] == "unsigned"


@pytest.mark.parametrize("cause", [{}, {"cause": "size"}])
@pytest.mark.parametrize("at_a_file", [False, True])
def test_a_forged_pruning_fails(folder, signed, key, cause, at_a_file):
    log = signed(retention=3600, segment_bytes=5000)
    fill(log, 90)
    log.append(ended())
    head, records = log.head, stored(folder)
    kept = records[int(files(folder)[3].stem) - 1 if at_a_file else 76 :]
    pruned = {"event": "log_pruned", "from_seq": 1, "through_seq": kept[0]["seq"] - 1, **cause}
    forge(folder, [*kept, {"v": 1, "seq": head.seq + 1, "ts": kept[-1]["ts"], "node": "node-1", **pruned}])
    assert kind(folder, head) == kind(folder, trusted=trusting(key)) == "pruned-early"


def test_making_the_daemon_prune_early_fails_but_real_retention_passes(folder, signed, key, monkeypatch):
    log = signed(retention=3600, segment_bytes=5000)
    fill(log, 30)
    head = log.head
    os.utime(files(folder)[0], (1, 1))
    log.maintain()
    assert kind(folder) == kind(folder, head, trusting(key)) == "pruned-early"
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 3600)
    assert kind(folder) is kind(folder, head, trusting(key)) is None


def test_the_size_cap_holds_and_verification_says_what_it_removed(folder, signed, key):
    log = signed(retention=3600, max_bytes=40_000)
    for _ in range(100):
        fill(log, 3)
        log.maintain()
        assert sum(path.stat().st_size for path in files(folder)) < 42_000
    found = verify(str(folder), log.head, trusting(key))
    assert (found.fault, found.removed_for_size) == (None, log.removed_for_size)
    assert log.removed_for_size == stored(folder)[0]["seq"] - 1 > 200


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_public_key_reads_however_it_was_saved(tmp_path, key, encoding):
    path = tmp_path / "key.pem"
    path.write_bytes(f"node 1\n{keys.as_pem(key.current().public)}".replace("\n", "\r\n").encode(encoding))
    assert keys.read_public([str(path)]) == trusting(key)
    assert (tmp_path / keys.FILE).stat().st_mode & 0o777 == 0o600
    with pytest.raises(InvalidInput, match="no Ed25519 public key"):
        keys.read_public([str(tmp_path / keys.FILE)])
