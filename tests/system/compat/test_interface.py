"""Commands, flags, exit codes, JSON, events, metrics and Python modules are as they were released."""

import collections

import pytest

from ebpf_egress.lab import Lab, wait_for
from tests.support.released import NEW, OLD
from tests.system.compat.compare import PROGRAMS, PROSE, assert_same, assert_same_facts, commands
from tests.system.compat.scenario import Scenario

UNKNOWN_FLAG = "--no-such-flag"
# These differ between two runs of one release, so only their types are compared.
VARYING = PROSE | {
    *("ts", "at", "since", "started_at", "ended_at", "duration_ms", "used", "window", "notification_id"),
    *("seq", "from_seq", "through_seq", "hash", "prev", "records", "pid", "broker_pids", "version"),
    *("bytes_out", "bytes_in", "ledger", "log", "count", "denials", "refused", "events_lost"),
    *("decisions", "usual_rate"),  # The first release left repeated denials out of a drift alert's figures.
    *("certificate", "sha256", "cgroup", "file", "outbox_pending", "defined_at"),
}


def test_every_command_and_flag_still_parses():
    """The unknown flag stops each command from running, and the complaint must name no other word."""
    lines = [[*command, UNKNOWN_FLAG, *words] for command, words in OLD.ask(PROGRAMS / "flags.py")]

    def refusals(release):
        answers = zip(lines, commands(release, lines), strict=True)
        return {" ".join(words): [a["exit"], a["stderr"].rpartition("error: ")[2]] for words, a in answers}

    old = refusals(OLD)
    assert {complaint for _, complaint in old.values()} == {f"unrecognized arguments: {UNKNOWN_FLAG}\n"}
    assert_same(old, refusals(NEW))


def test_help_version_and_bad_usage_exit_the_same():
    lines = [[], ["--help"], ["--version"], ["unknown"], ["run", "--help"], ["status", "--help"], ["attach"]]
    assert_same(*([answer["exit"] for answer in commands(release, lines)] for release in (OLD, NEW)))


def test_every_public_python_name_still_takes_the_same_calls():
    old, new = (release.ask(PROGRAMS / "signatures.py") for release in (OLD, NEW))
    for name in old.keys() & new.keys():
        if "parameters" in old[name]:
            known = {parameter["name"] for parameter in old[name]["parameters"]}
            for described in (old[name], new[name]):
                described["parameters"] = calls_accepted(described.get("parameters", []), known)
    assert_same(old, new)


def calls_accepted(parameters, known):
    """What an old caller relies on. A parameter may be added if it is optional and moves no other."""
    named = [p for p in parameters if not p["kind"].startswith("VAR_")]
    positional = [p["name"] for p in named if p["kind"] != "KEYWORD_ONLY"]
    return {
        "positions": dict(enumerate(positional)),
        "defaults": {p["name"]: p["default"] for p in named},
        "newly required": [p["name"] for p in named if p["name"] not in known and p["default"] is None],
        "variadic": {p["kind"]: True for p in parameters if p not in named},
    }


def observe(lab, release, daemon):
    """Everything that a user sees of the scenario. Mixed releases do only the ordinary work."""
    scenario = Scenario(lab, release, daemon)
    scenario.outlive_retention()
    scenario.ordinary_work()
    ordinary = {"answers": dict(scenario.seen), "events": by_kind(lab.events())}
    if release != daemon:
        return {"ordinary work": ordinary}
    scenario.seen.clear()
    scenario.mishaps()
    scenario.do(["doctor", "--json"])
    told = [e for e in lab.events() if e["event"] in ("alert", "run_ended") and e.get("state") != "completed"]
    wait_for(lambda: len(scenario.notifications()) >= len(told), "every notification")
    scenario.do(["uninstall", "--force", "--json"])
    return {
        "ordinary work": ordinary,
        "mishaps": {"answers": scenario.seen, "events": by_kind(lab.events())},
        "notifications": by_kind(scenario.notifications().values()),
    }


def by_kind(events):
    kinds = collections.defaultdict(list)
    for event in events:
        if not depends_on_timing(event):
            kinds[" ".join(str(event.get(key)) for key in ("run_id", "event", "kind", "layer"))].append(event)
    return dict(kinds)


def depends_on_timing(event):
    overflowed = (event.get("run_id"), event.get("layer")) == ("unlucky", "connect")
    return overflowed or event["event"] == "summary" or event.get("dimension") == "window"


@pytest.fixture(scope="module")
def released_behaviour():
    with Lab() as lab:
        return observe(lab, OLD, OLD)


@pytest.mark.parametrize(
    ("release", "daemon"),
    [(NEW, NEW), (NEW, OLD), (OLD, NEW)],
    ids=["new release", "new commands with the old daemon", "old commands with the new daemon"],
)
def test_a_user_sees_all_that_the_old_release_showed(released_behaviour, lab, release, daemon):
    seen = observe(lab, release, daemon)
    assert_same_facts({part: released_behaviour[part] for part in seen}, seen, VARYING)
