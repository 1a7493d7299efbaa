from types import SimpleNamespace

import pytest

from ebpf_egress.node.health import tables
from ebpf_egress.runs.admission import MOST_RUNS


def sandbox_with(grants):
    reach = SimpleNamespace(grants=SimpleNamespace(grant_entries=grants, name_entries=1), network_entries=0)
    return SimpleNamespace(reach=reach, run=SimpleNamespace(rules_entered={1}, tally_entries=1))


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(tables, "map_capacity", lambda pins, name: 100)
    return tables.TableCheck("pins")


@pytest.mark.parametrize(
    ("runs", "grants", "expected"),
    [
        (2, 39, []),
        (2, 40, [("warn", "the kernel's map of grants holds 80 of at most 100")]),
        (2, 50, [("fail", "the kernel's map of grants holds 100 of at most 100")]),
        (MOST_RUNS, 0, [("fail", f"the table of runs holds {MOST_RUNS} of at most {MOST_RUNS}")]),
    ],
)
def test_the_entries_of_all_sandboxes_count_against_a_table(check, runs, grants, expected):
    assert [finding[:2] for finding in check.findings(runs, [sandbox_with(grants)] * 2, 0)] == expected


def test_a_denial_is_reported_only_while_it_is_recent(check, monkeypatch):
    assert [len(list(check.findings(0, [], denials))) for denials in (0, 1, 1)] == [0, 1, 1]
    monkeypatch.setattr(tables, "RECENT_SECONDS", 0)
    assert not list(check.findings(0, [], 1))
