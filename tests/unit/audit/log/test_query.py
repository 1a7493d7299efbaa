import random
import sqlite3

import msgspec
import pytest

from ebpf_egress.audit.log import index, query, segments
from ebpf_egress.audit.log.records import UnreadableRecord
from ebpf_egress.audit.log.verify import verify
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.model.events import EventDestination
from tests.support.events import decision, ended, policy, started
from tests.support.logs import files, write_log

FILTERS = [
    ({}, lambda e: True),
    ({"run": "r-2"}, lambda e: e["run_id"] == "r-2"),
    ({"run": "r-2", "after_seq": 150}, lambda e: e["run_id"] == "r-2" and e["seq"] > 150),
    ({"agent": "b"}, lambda e: e["agent"] == "b"),
    ({"decision": "deny"}, lambda e: e.get("decision") == "deny"),
    ({"agent": "b", "decision": "allow"}, lambda e: (e["agent"], e.get("decision")) == ("b", "allow")),
    ({"event": "run_ended"}, lambda e: e["event"] == "run_ended"),
    ({"class_": "messaging"}, lambda e: e.get("class") == "messaging"),
    ({"rule": "one"}, lambda e: "one" in (e.get("rule"), e.get("nearest_rule"))),
    ({"reason": "host-not-allowed"}, lambda e: e["reason"] == "host-not-allowed"),
    ({"after_seq": 123}, lambda e: e["seq"] > 123),
    ({"since": "2027-01-20"}, lambda e: e["ts"] >= "2027-01-20"),
]


def mixed(count):
    pick = random.Random(count).choice
    for _ in range(count):
        run, ts = f"r-{pick(range(5))}", f"2027-01-{pick(range(10, 30))}T00:00:00.000Z"
        fields = {"agent": pick("ab"), "ts": ts}
        rule = {pick(["rule", "nearest_rule"]): pick(["one", "two"]), "class_": pick(["messaging", "web"])}
        yield pick(
            [ended(run, **fields), *(decision(run, verdict=v, **fields, **rule) for v in ("allow", "deny"))]
        )


@pytest.fixture
def written(open_log):
    """300 records in many segments and batches. The last 20 are not indexed yet."""
    log, written = open_log(segment_bytes=20_000), []
    for event in mixed(300):
        written.append(log.append(event))
        if len(written) % 40 == 0:
            log.maintain()
    return log, written


def damage(folder, how):
    path = folder / index.FILE
    if how == "missing":
        path.unlink()
    elif how == "garbage":
        path.write_bytes(b"not a database" * 1000)
    elif how != "sound":
        with sqlite3.connect(path) as db:
            db.execute(
                {"newer": "PRAGMA user_version = 99", "stale": "UPDATE batches SET stop = stop + 1"}[how]
            )


@pytest.mark.parametrize("state", ["sound", "missing", "garbage", "newer", "stale"])
def test_answers_do_not_depend_on_the_index(folder, written, state):
    damage(folder, state)
    for filters, matches in FILTERS:
        expected = [event for event in written[1] if matches(msgspec.to_builtins(event))]
        assert expected, filters
        assert list(query.events(str(folder), **filters)) == expected, filters
        assert [r["hash"] for r in query.records(str(folder), **filters)] == [e.hash for e in expected]
        for last in (0, 2, 30):
            assert list(query.events(str(folder), **filters, last=last)) == expected[::-1][:last][::-1]


@pytest.mark.parametrize("state", ["sound", "missing", "garbage"])
def test_the_writer_mends_the_index_and_queries_use_it(folder, written, state):
    log, events = written
    damage(folder, state)
    for _ in range(2):
        events.append(log.append(decision("r-2")))
        log.maintain()

    found = index.find(str(folder), "run:r-2", 0, "")
    expected = [event for event in events if event.run_id == "r-2"]
    assert sum(len(index.unpack(spans)) for _, spans in found.spans) == len(expected)
    assert list(segments.lines(str(folder), found.rest)) == []
    assert list(query.events(str(folder), run="r-2")) == expected


def test_a_reader_that_holds_the_index_costs_no_record(folder, written):
    log, events = written
    reader = sqlite3.connect(folder / index.FILE)
    reader.execute("BEGIN")
    reader.execute("SELECT * FROM batches").fetchall()
    log.maintain()
    events.append(log.append(decision("r-2")))
    reader.close()
    log.maintain()
    assert list(query.events(str(folder), run="r-2")) == [e for e in events if e.run_id == "r-2"]


def test_follow_carries_on_across_segments(folder, open_log):
    log = open_log(segment_bytes=1000)
    following = query.events(str(folder), run="r-1", follow=True)
    for _ in range(5):
        record, _ = log.extend([decision("r-1"), decision("r-2")])
        assert next(following) == record


@pytest.mark.parametrize("host", ["xn--bcher-kva.test", "BÜCHER.test.", "203.0.113.99"])
def test_a_host_may_be_typed_in_any_form(folder, open_log, host):
    wanted = decision(destination=EventDestination("xn--bcher-kva.test", "203.0.113.99", 443))
    open_log().extend([decision(), wanted, decision(path="xn--bcher-kva.test")])
    assert [event.seq for event in query.events(str(folder), host=host)] == [2]


@pytest.mark.parametrize(
    "since", ["1h", " 1H 30m", "2021-01-01", "2021-01-01 02:00+02:00", "2021-01-01t00:00:00z", "1609459200"]
)
def test_since_takes_ages_and_times(folder, open_log, since):
    open_log().extend([decision(ts="2020-12-31T23:59:59.999Z"), decision()])
    assert [event.seq for event in query.events(str(folder), since=since)] == [2]


@pytest.mark.parametrize("since", ["yesterday", "01/02/2027", "", "9" * 30, "9999999w"])
def test_an_unclear_time_is_refused(folder, since):
    with pytest.raises(InvalidInput, match="give an age"):
        query.events(str(folder), since=since)


def test_damage_is_reported_not_skipped(folder, written):
    path = sorted(folder.glob("*.jsonl"))[0]
    path.write_bytes(b"x" + path.read_bytes())
    with pytest.raises(EgressError, match="log verify"):
        list(query.events(str(folder)))


@pytest.mark.parametrize("read", [query.events, query.records])
def test_a_byte_that_is_not_utf_8_is_reported(folder, open_log, read):
    open_log().append(decision(path="/here"))
    files(folder)[0].write_bytes(files(folder)[0].read_bytes().replace(b"here", b"h\xffre"))
    with pytest.raises(EgressError, match="log verify"):
        list(read(str(folder)))


def test_kinds_and_fields_of_a_later_release_break_no_reader(folder, open_log):
    new_field = msgspec.to_builtins(decision()) | {"proxy": {"via": "p.test"}}
    new_kind = {"event": "rule_renamed", "run_id": "r-1", "rule": {"id": "a"}, "destination": "a.test"}
    stored = write_log(folder, [new_field, new_kind])

    for _ in ("scanned", "indexed"):
        assert list(query.records(str(folder), run="r-1")) == stored
        assert list(query.records(str(folder), event="rule_renamed")) == stored[1:]
        assert list(query.records(str(folder), host="a.test")) == []
        assert [event.seq for event in query.events(str(folder), run="r-1", last=1)] == [1]
        assert verify(str(folder)).records == 2
        assert open_log().head.seq == 2


def test_an_unknown_field_of_a_policy_is_refused_by_name(folder):
    event = msgspec.to_builtins(started(policy("{version: 1, agent: a, rules: []}")))
    event["policy"]["budget"]["requests"] = 5
    write_log(folder, [event])

    with pytest.raises(
        UnreadableRecord, match=r"record 1 \(run_started\).*`requests`.*policy.budget.*upgrade"
    ):
        list(query.events(str(folder)))
    assert next(query.records(str(folder)))["policy"]["budget"]["requests"] == 5


@pytest.mark.parametrize(
    ("change", "named"),
    [({"denials": "many"}, "denials"), ({"budget": {}}, "bytes_out"), ({"ts": "yesterday"}, "yesterday")],
)
def test_a_record_of_the_wrong_shape_is_named(folder, change, named):
    write_log(folder, [msgspec.to_builtins(ended()) | change])
    with pytest.raises(UnreadableRecord, match=f"record 1 .*{named}.*log verify"):
        list(query.events(str(folder)))
