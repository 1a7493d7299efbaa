import itertools
import json
import random

import pytest

from ebpf_egress.audit.analysis.drift import DriftDetector
from tests.support.events import decision, ended

numbers = itertools.count()


def run(drift, verdicts, **fields):
    """`verdicts` holds None for an allowed request, or the host that was denied. Gives the alerts' kinds."""
    name = f"r-{next(numbers)}"
    events = [decision(name, host, "deny", **fields) if host else decision(name) for host in verdicts]
    alerts = [alert for event in [*events, ended(name)] for alert in drift.observe(event)]
    assert all(alert.run_id == name for alert in alerts)
    return [alert.kind for alert in alerts]


def fresh(count):
    return [f"h{next(numbers)}.test" for _ in range(count)]


STEADY = {
    "never denied": lambda rng: [None] * 50,
    "sometimes denied": lambda rng: [
        rng.choice(["a.test", *[None] * 9]) for _ in range(rng.randint(20, 400))
    ],
    "a burst at each start": lambda rng: ["a.test"] * 30 + [None] * rng.randint(10, 2500),
    "mostly denied": lambda rng: [
        rng.choice(["a.test", "b.test", None]) for _ in range(rng.randint(50, 150))
    ],
    "a crawler that meets new hosts": lambda rng: [None] * 20 + fresh(rng.randint(6, 12)),
}


@pytest.fixture
def drift(tmp_path):
    drift = DriftDetector(str(tmp_path))
    for _ in range(3):
        assert run(drift, ["telemetry.test", *[None] * 20]) == []
    return drift


@pytest.mark.parametrize("habit", STEADY.values(), ids=STEADY)
def test_a_steady_agent_raises_no_alert(tmp_path, habit):
    drift, rng = DriftDetector(str(tmp_path)), random.Random(1)
    assert [kind for _ in range(50) for kind in run(drift, habit(rng))] == []


def test_a_rising_denial_rate_alerts_once(drift):
    assert run(drift, [None, "telemetry.test"] * 100) == ["denial-rate"]


def test_a_new_cluster_alerts_even_at_a_low_rate(drift):
    assert run(drift, [v for host in fresh(5) for v in [host, *[None] * 100]]) == ["new-denied-destinations"]


def test_a_single_long_run_is_compared_with_its_own_start(tmp_path):
    assert run(DriftDetector(str(tmp_path)), [None] * 3500 + ["a.test"] * 20) == ["denial-rate"]


def test_search_domain_misses_are_not_drift(drift):
    assert run(drift, fresh(50), reason="search-domain-miss") == []


def test_would_be_denials_count(drift):
    assert run(drift, fresh(5), decision="allow", would_deny=True) == ["new-denied-destinations"]


def test_one_incident_does_not_hide_the_next_but_a_lasting_change_is_learnt(drift):
    assert [bool(run(drift, ["a.test"] * 40)) for _ in range(5)] == [True, True, True, False, False]


def test_history_outlives_a_restart_and_damage_only_forgets_it(tmp_path, drift):
    drift.save()
    assert run(DriftDetector(str(tmp_path)), fresh(5)) == ["new-denied-destinations"]
    (tmp_path / "drift.json").write_text('{"v": 1, "agents": {"intake"')
    assert run(DriftDetector(str(tmp_path)), fresh(5)) == []


def test_the_file_keeps_its_released_form(tmp_path, drift):
    drift.save()
    history = {"stretches": [[21, 1, 1, 0]] * 3, "known": [3970080867], "alerts_in_a_row": 0}
    assert json.loads((tmp_path / "drift.json").read_text()) == {"v": 1, "agents": {"intake": history}}


def repeats(drift, count, **fields):
    """A run is denied one name `count` times, of which only the first is logged."""
    name = f"r-{next(numbers)}"
    row = {"host": "a.test", "ip": None, "port": 443, "reason": "host-not-allowed", "count": count}
    events = [decision(name, "a.test", "deny", **fields), ended(name, denied=[row])]
    return [alert for event in events for alert in drift.observe(event)]


def test_repeats_count_towards_the_denial_rate(drift):
    assert [alert.kind for alert in repeats(drift, 40)] == ["denial-rate"]


def test_a_cluster_alerts_in_an_agents_first_run_and_until_it_is_usual(tmp_path):
    drift = DriftDetector(str(tmp_path))
    [alert] = repeats(drift, 300, class_="messaging")
    assert (alert.kind, alert.class_, alert.denials, alert.destinations) == (
        "denial-cluster",
        "messaging",
        300,
        ["a.test:443"],
    )
    assert [len(repeats(drift, n, class_="messaging")) for n in (300, 300, 300, 600)] == [1, 1, 0, 1]
    assert [alert.class_ for alert in repeats(drift, 300)] == ["unknown"]


def test_the_first_denial_in_a_deny_class_alerts(tmp_path):
    drift = DriftDetector(str(tmp_path))
    assert run(drift, ["a.test", "b.test"], reason="host-denied", class_="paste") == ["denied-class"]
    assert run(drift, ["a.test"], reason="host-denied", class_="unknown") == []
