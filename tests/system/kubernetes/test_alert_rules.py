"""Prometheus's own tool evaluates the shipped rules for pods and nodes."""

import json
import subprocess

import pytest

from tests.support.paths import REPOSITORY

DAEMON_SET = 'kube_daemonset_status_number_unavailable{namespace="ebpf-egress", daemonset="node-agent"}'


@pytest.mark.parametrize(
    ("alert", "series", "bad"),
    [
        ("EgressNodeCannotEnforce", 'ebpf_egress_health_check{check="kubernetes"}', 2),
        ("EgressNodeAgentNotReady", DAEMON_SET, 1),
        ("EgressPodNotEnforced", 'ebpf_egress_alerts_total{kind="pod-not-enforced"}', "1+1"),
    ],
)
def test_a_rule_fires_only_once_its_series_is_bad(tmp_path, alert, series, bad):
    firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    expected = {"14m": [], "30m": [{"labels": "{}", "value": 1}]}
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": f"0x15 {bad}x15"}],
        "promql_expr_test": [
            {"expr": firing, "eval_time": at, "exp_samples": s} for at, s in expected.items()
        ],
    }
    rules = str(REPOSITORY / "configs/prometheus/alerts.yaml")
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [rules], "tests": [test]}))
    result = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True
    )
    assert not result.returncode, result.stdout + result.stderr
