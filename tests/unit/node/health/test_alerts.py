import contextlib

import pytest

from ebpf_egress.node.health import alerts
from ebpf_egress.node.health.alerts import HealthAlerts
from ebpf_egress.node.health.findings import HealthFinding
from ebpf_egress.runs.store import Store

# In a history, each character is what a check finds in one second.
FOUND = {
    ".": [],
    "w": [HealthFinding("warn", "low", "free some", "space")],
    "F": [HealthFinding("fail", "full", "free some", "space")],
    "2": [
        HealthFinding("fail", "full", "free some", "space"),
        HealthFinding("fail", "other", "mend", "inodes"),
    ],
}


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(str(tmp_path / "runs.db"))) as opened:
        yield opened


def raised(store, history):
    """Give the second and the cause of each alert that a new daemon raises."""
    daemon = HealthAlerts(store, 0)
    return [
        (second, alert.message.partition(";")[0])
        for second, found in enumerate(history, 1)
        for alert in daemon.due({"disk": FOUND[found]}, second)
    ]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("F" * 500, [(2, "full")]),
        (".F.F.w.", []),
        ("FF.." * 100, [(2, "full")]),
        ("FF" + "." * 60 + "FF", [(2, "full"), (64, "full")]),
        ("wwFF", [(2, "low"), (4, "full")]),
        ("FF" + "w" * 200, [(2, "full")]),
        ("FF" + "2" * 200, [(2, "full"), (62, "other")]),
    ],
    ids=["lasting", "momentary", "flapping", "back after a pause", "worse", "better", "a second cause"],
)
def test_when_an_alert_is_raised(store, history, expected):
    assert raised(store, history) == expected


def test_short_lived_daemons_do_not_each_repeat_it(store, monkeypatch):
    assert [len(raised(store, "FFF")) for _ in range(3)] == [1, 0, 0]
    assert raised(store, "." * 60) == []
    assert len(raised(store, "FFF")) == 1
    monkeypatch.setattr(alerts, "CARRY_SECONDS", 0)
    assert len(raised(store, "FFF")) == 1
