"""Contracts that load and then disappoint, and mistakes of typing."""

import os
import subprocess
import sys

import pytest

from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.review.diff import diff
from ebpf_egress.policy.review.lint import warnings
from tests.support.policies import NOW, ask, contract, error, load, policy

READS = "capabilities: [read-only-fetch]"


def said(rule):
    return "\n".join(map(str, warnings(policy(rule), NOW)))


@pytest.mark.parametrize(
    ("rule", "fix", "mended"),
    [
        (
            f"destination: git.a.test/acme/app, {READS}",
            "git: fetch",
            "destination: git.a.test/acme/app, git: fetch",
        ),
        ("destination: a.test/app.git", "git: fetch", "destination: a.test/app.git, git: fetch"),
        (f"destination: files.a.test, {READS}", "add file-transfer-inbound", "destination: files.a.test/"),
        (
            "destination: git.a.test/Acme/App, git: fetch",
            "add ignore_case: true",
            "destination: git.a.test/Acme/App, git: fetch, ignore_case: true",
        ),
        ("destination: 'a.test/repos/{owner}'", "nothing fills in {owner}", "destination: a.test/repos/*"),
        ("destination: 'a.test/${REPO}'", "nothing fills in ${REPO}", "destination: a.test/$metadata"),
        ("destination: 'a.test:22'", "write tcp://a.test:22", "destination: 'a.test:8443/'"),
        (
            "destination: a.test, credential: ghp_" + "a1" * 18,
            "looks like a secret",
            "destination: a.test, credential: t",
        ),
    ],
)
def test_a_trap_is_named_with_its_fix(rule, fix, mended):
    assert fix in said(rule)
    assert "a1a1" not in said(rule)
    assert said(mended) == ""


def test_a_rule_that_would_let_any_push_past_a_matcher_is_named():
    rules = policy(
        "destination: a.test/o/r, git: fetch", "destination: a.test/o, methods: [POST], justification: T"
    )
    assert 'rule "r2" permits any POST to https://a.test/o/r' in str(warnings(rules, NOW)[0])


@pytest.mark.parametrize("url", ["https:/a.test/", "https:a.test", "https//a.test", "https://https://a.test"])
def test_explain_refuses_a_mistyped_scheme(url):
    assert "a colon and two slashes" in error(ask, policy("destination: a.test"), url)


def test_explain_prints_any_purpose_in_an_ascii_locale(tmp_path):
    (tmp_path / "c.yaml").write_text(contract("destination: a.test, purpose: caf\u00e9"))
    command = [sys.executable, "-m", "ebpf_egress", "explain", "-c", tmp_path / "c.yaml", "a.test"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run(command, env=ascii_only, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "caf" in result.stdout


@pytest.mark.parametrize(("dash", "name"), [("\u2013", "en dash"), ("\u2022", "bullet")])
@pytest.mark.parametrize(
    "rules",
    [
        "rules:\n  - id: a\n    destination: a.test\n",
        "rules:\n- id: a\n  destination: a.test\n",
        "rules:\n  - {id: a, destination: a.test}\n",
        "deny:\n  - a.test\n  - b.test\n",
    ],
)
def test_a_lookalike_of_a_lists_dash_is_named(rules, dash, name):
    assert f'c.yaml:4: not valid YAML: a list item starts with "-", not with {dash} ({name})' in error(
        load, "version: 1\nagent: a\n" + rules.replace("- ", f"{dash} ")
    )


def test_a_date_alone_is_its_start_in_utc():
    assert policy("destination: a.test, expires_at: 2027-01-01").rules[0].expires_at == NOW


@pytest.mark.parametrize("destination", ["'h{}-*.a.test/x'", "'*-h{}.a.test/x'", "a.test/x"])
def test_the_work_on_many_alike_rules_grows_with_their_number(destination, monkeypatch):
    calls = []
    for name in ("covers", "overlaps"):
        compare = getattr(Destination, name)
        monkeypatch.setattr(
            Destination, name, lambda *pair, compare=compare: calls.append(1) or compare(*pair)
        )
    rules = [f"destination: {destination.format(n)}, credential: t" for n in range(300)]
    old, new = policy(*rules), policy(*rules, "destination: b.test")
    warnings(new, NOW)
    assert len(diff(old, new, NOW).widened) == 1
    assert len(calls) < 20 * len(rules)
