import re

import yaml
from prometheus_client.parser import text_string_to_metric_families

from ebpf_egress.node.metrics import MAX_AGENTS, Metrics
from tests.support.events import HOSTILE, decision, ended
from tests.support.paths import REPOSITORY

NODE = {
    "healthy": True,
    "runs": {},
    "outbox_pending": 0,
    "events_lost": 0,
    "log": {"seq": 7, "hash": "fedcba987654" + "0" * 52, "writable": True},
    "checks": [{"name": name, "level": name} for name in ("ok", "warn", "fail")],
}


def samples(metrics):
    families = text_string_to_metric_families(metrics.exposition(NODE).decode())
    return [sample for family in families for sample in family.samples]


def test_no_agent_can_make_series_without_bound():
    metrics = Metrics()
    for n in range(1000):
        metrics.observe(decision(f"r-{n}", f"h{n}.test", agent=f"{HOSTILE}{n}", path=f"/{n}"))
        metrics.observe(ended(f"r-{n}", agent=f"{HOSTILE}{n}"))

    decisions = [sample for sample in samples(metrics) if sample.name == "ebpf_egress_decisions_total"]
    assert len(decisions) == MAX_AGENTS + 1
    assert sum(sample.value for sample in decisions) == 1000
    assert len(samples(metrics)) < 4 * MAX_AGENTS


def test_the_head_survives_being_a_float():
    (head,) = (sample for sample in samples(Metrics()) if sample.name == "ebpf_egress_log_head_hash")
    assert f"{int(head.value):012x}" == "fedcba987654"


def test_each_check_has_a_gauge_that_rises_with_its_level():
    found = {s.labels["check"]: s.value for s in samples(Metrics()) if s.name == "ebpf_egress_health_check"}
    assert found == {"ok": 0, "warn": 1, "fail": 2}


def test_each_example_rule_selects_a_series_that_exists_from_the_start():
    rules = yaml.safe_load((REPOSITORY / "configs/prometheus/alerts.yaml").read_text())
    expressions = " ".join(rule["expr"] for rule in rules["groups"][0]["rules"])
    selectors = re.findall(r'(ebpf_egress_\w+)(?:\{(\w+)=~?"([^"]*)"\})?', expressions)
    series = {(s.name, *label) for s in samples(Metrics()) for label in [*s.labels.items(), ("", "")]}
    # NODE has made-up checks.
    series |= {("ebpf_egress_health_check", "check", name) for name in ("export", "kubernetes")}
    assert len(selectors) > 5
    assert {(name, key, value) for name, key, values in selectors for value in values.split("|")} <= series
