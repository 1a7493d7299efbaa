import json
import sqlite3

import pytest
from msgspec.structs import replace

from ebpf_egress.audit.analysis.reach import ReachQuestion, reach
from ebpf_egress.audit.log import copies, index
from ebpf_egress.audit.log.copies import LogCopy
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.events import Charge, EventsLost, Summary
from ebpf_egress.policy.load.assemble import extra_rules
from tests.support.events import decision, ended, narrowed, policy, started, total, widened
from tests.support.logs import files, fill


def at(hour):
    return f"2020-01-01T{hour:02d}:00:00.000Z"


def contract(*rules, **more):
    listed = [{"id": f"rule-{n}", "destination": r} if isinstance(r, str) else r for n, r in enumerate(rules)]
    return policy(json.dumps({"version": 1, "agent": "intake", "rules": listed, **more}))


def request(path, size, **fields):
    return decision(layer="http", method="POST", path=path, debit=Charge(size), flow=1, **fields)


def summary(size):
    end = ended(destinations=[total("api.example.test", size)])
    return Summary(**{name: getattr(end, name) for name in Summary.__struct_fields__} | {"state": "active"})


API = contract("api.example.test")
DENIED = {
    "host": "api.example.test",
    "ip": None,
    "port": None,
    "protocol": None,
    "layer": "dns",
    "reason": "x",
}


@pytest.fixture(params=["checked whole", "by the index"])
def ask(request, folder, open_log, monkeypatch):
    """Log events, among which a number sets the hour, and give a function that asks about them."""
    if request.param == "by the index":
        monkeypatch.setattr(copies, "WHOLE_BYTES", 0)

    def staged(*events, **options):
        log, hour = open_log(**options), 0
        for event in events:
            if isinstance(event, int):
                hour = event
            else:
                log.append(replace(event, ts=at(hour)))
        log.maintain()
        return lambda to, **scope: reach([LogCopy(str(folder))], ReachQuestion(to, **scope))

    return staged


def facts(answer, *keys):
    return [tuple(run[key] for key in keys or ("could", "did", "bytes_out")) for run in answer["runs"]]


def test_a_tunnels_total_however_the_destination_is_spelt(ask):
    end = ended(destinations=[total("api.example.test", 903_168), total("api.example.test", 16, 0, False)])
    answer = ask(started(API), decision(debit=Charge(517)), 1, end)
    for to in (
        "API.example.test.",
        "*.example.test",
        "**.test",
        "api.example.test:443",
        "https://api.example.test/x?y",
        "**",
    ):
        assert (facts(answer(to)), answer(to)["complete"]) == ([(True, True, 903_168)], True), to
    for to in ("example.test", "*.test", "api.example.test:80", "http://api.example.test"):
        assert (facts(answer(to)), answer(to)["complete"]) == ([], True), to
    assert facts(answer("203.0.113.10"), "did", "bytes_out", "exact") == [(True, 903_168, False)]
    assert (facts(answer("203.0.113.11")), answer("203.0.113.11")["complete"]) == ([(None, None, 0)], False)
    assert facts(answer("**", agent="other")) == facts(answer("**", identity="user:bob")) == []


def test_could_follows_widening_expiry_and_narrowing(ask):
    base = contract("*.mirror.test")
    rules = extra_rules(base, {"allow": ["extra.test"]}, None, 0, "dana", "OPS-7", 1577851200, ())
    more = base.widened(rules)
    added = more.to_stored().rules[1:]
    answer = ask(
        started(base), 2, widened(more, rules=added), 6, narrowed(more.narrowed(["rule-0"])), 9, ended()
    )

    [run] = answer("extra.test")["runs"]
    assert [
        (r["approved_by"], r["ticket"], r["since"], r["until"], r["ended_by"], r["expired"])
        for r in run["rules"]
    ] == [("dana", "OPS-7", at(2), at(4), "expiry", True)]
    hours = range(11)
    for host, could in (("extra.test", [2, 3, 4]), ("a.mirror.test", [*range(7)])):
        assert [h for h in hours if answer(host, since=at(h), until=at(h + 1))["runs"]] == could


def test_observe_mode_reaches_all_but_what_is_denied_and_repeats_count(ask):
    watching = started(contract(deny=["api.example.test"]), observe=True)
    answer = ask(watching, decision(verdict="deny"), ended(denied=[DENIED | {"count": 300}]))
    assert facts(answer("any.test")) == [(True, False, 0)]
    assert facts(answer("api.example.test"), "could", "denied") == [(False, 300)]


def test_requests_are_placed_in_time_and_by_path(ask):
    end = ended(destinations=[total("api.example.test", 321)])
    answer = ask(started(API), 1, request("/a/1", 1), 2, request("/b/../a/2", 20), request("/b", 300), 3, end)
    assert facts(answer("api.example.test/a"), "bytes_out", "exact") == [(21, True)]
    assert facts(answer("api.example.test", until=at(2))) == [(True, True, 1)]
    assert facts(answer("api.example.test", since=at(3))) == [(True, False, 0)]


def test_a_tunnel_in_a_period_is_bounded_by_the_totals_around_it(ask):
    end = ended(destinations=[total("api.example.test", 900)])
    answer = ask(started(API), 1, decision(), summary(100), 3, summary(400), 4, summary(900), 9, end)
    assert facts(answer("**", until=at(1))) == facts(answer("**", since=at(5))) == [(True, False, 0)]
    assert facts(answer("**", since=at(2), until=at(5))) == [(True, True, 800)]
    unsure = answer("**", since=at(2), until=at(3))
    assert (facts(unsure), unsure["complete"]) == ([(True, None, 300)], False)


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([], "had not ended"),
        ([EventsLost(run_id="r-1", agent="intake", count=3), ended()], "3 decisions of run r-1"),
        ([EventsLost(count=5, cause="daemon-stopped"), ended()], "daemon-stopped"),
        (
            [request("/", 1), ended(destinations=[total("api.example.test", 50_001)])],
            "50000 bytes that no record",
        ),
    ],
)
def test_a_gap_is_stated(ask, events, cause):
    answer = ask(started(API), *events)("api.example.test")
    assert (answer["complete"], cause in answer["causes"][0]) == (False, True)


def test_a_run_whose_start_was_pruned_is_unknown(folder, ask):
    end = ended()
    end.budget["window"]["used"] = 5 * 3600
    answer = ask(started(API), 3, *[decision("r-2", "other.test")] * 9, 5, end, segment_bytes=1000)
    files(folder)[0].unlink()
    assert facts(answer("api.example.test", since=at(4)), "id", "could") == [("r-1", None)]
    assert any("no longer has what came before" in cause for cause in answer("x.test")["causes"])


def test_an_edit_in_what_is_read_is_found(folder, ask):
    answer = ask(
        started(API), decision(), ended(destinations=[total("api.example.test", 9000)]), decision("r-2")
    )
    [path] = files(folder)
    path.write_bytes(path.read_bytes().replace(b"9000", b"1000"))
    assert "record 3 was edited" in answer("api.example.test")["causes"][0]


def test_the_index_spares_the_records_of_other_runs(folder, open_log, monkeypatch):
    monkeypatch.setattr(copies, "WHOLE_BYTES", 0)
    log = open_log(segment_bytes=20_000)
    log.extend([started(contract("*.wanted.test"), "r-2"), started(API)])
    fill(log, 500)
    log.extend([ended("r-2"), ended()])
    log.maintain()
    for _ in ("as written", "as rebuilt"):
        answer = reach([LogCopy(str(folder)), LogCopy(str(folder))], ReachQuestion("a.wanted.test"))
        assert facts(answer, "id", "could") == [("r-2", True)]
        assert "at the 3 records that were read" in answer["logs"][0]["message"]
        index.rebuild(str(folder))


@pytest.mark.parametrize(
    "scope",
    [
        {"to": "ftp://a.test"},
        {"to": "a.test:x"},
        {"to": ""},
        {"to": "a.test", "since": "2020-01-01", "until": "2020-01-01"},
    ],
)
def test_an_unclear_question_is_refused(ask, scope):
    with pytest.raises(InvalidInput):
        ask(started(API))(**scope)


def test_a_childs_bytes_count_once(ask):
    family = [
        started(API),
        started(API, "r-2", within="r-1"),
        decision(),
        request("/", 70, run="r-2", within="r-1"),
    ]
    ends = [
        ended(run, destinations=[total("api.example.test", size)])
        for run, size in (("r-2", 70), ("r-1", 100))
    ]
    answer = ask(*family, *ends)("api.example.test")
    assert (facts(answer, "id", "within", "bytes_out"), answer["bytes_out"]) == (
        [("r-1", None, 30), ("r-2", "r-1", 70)],
        100,
    )


@pytest.mark.parametrize("then_upgraded", [False, True])
def test_an_index_of_the_first_release_is_kept_and_hides_no_run(folder, open_log, monkeypatch, then_upgraded):
    monkeypatch.setattr(copies, "WHOLE_BYTES", 0)
    log = open_log()
    log.extend([started(API), ended(), started(contract("other.test"), "r-2"), ended("r-2")])
    log.maintain()
    with sqlite3.connect(folder / index.FILE) as db:
        db.executescript(
            "DROP TABLE hosts_filed; DELETE FROM spans WHERE key LIKE 'to:%' OR key LIKE 'began:%'"
        )
    if then_upgraded:
        log = open_log()
        log.extend([started(API, "r-3"), ended("r-3")])
        log.maintain()
    assert index.find(str(folder), "run:r-2", 0, "").spans
    answer = reach([LogCopy(str(folder))], ReachQuestion("api.example.test"))
    assert facts(answer, "id") == [("r-1",), ("r-3",)][: 1 + then_upgraded]
