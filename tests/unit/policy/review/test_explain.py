import subprocess
import sys
import time

import pytest

from ebpf_egress.audit.log.writer import AuditLog
from ebpf_egress.policy.review.explain import DescribedRequest, Revision, explain_run
from tests.support.events import started
from tests.support.policies import EXAMPLES, ask, contract, policy

RULES = contract("id: api, destination: a.test/v1, justification: T-1, expires_at: 2100-01-01T00:00:00Z")


def test_the_verdict_with_the_rule_or_the_nearest_one(cli):
    allowed = cli(
        "explain", "-c", "c.yaml", "https://A.test./v1/7?key=hunter2", "--json", files={"c.yaml": RULES}
    )
    denied = cli("explain", "-c", "c.yaml", "post", "https://a.test/v1/7", "--json")
    keys = ("decision", "reason", "rule", "nearest_rule", "justification", "defined_at")
    assert [allowed.status, *map(allowed.json.get, keys)] == [
        0,
        "allow",
        "allowed",
        "api",
        None,
        "T-1",
        "c.yaml:4",
    ]
    assert [denied.status, *map(denied.json.get, keys[:4])] == [1, "deny", "method-not-allowed", None, "api"]
    assert "hunter2" not in allowed.out


def test_the_method_may_stand_anywhere_among_the_flags(cli):
    assert (
        cli("explain", "POST", "--allow", "a.test/v1", "https://a.test/v1", "--json").json["method"] == "POST"
    )


def test_another_moment(cli):
    moments = ("2099-12-31T23:59:59Z", "2100-01-01", "2100-01-01 00:30+01:00", "tomorrow")
    results = [
        cli("explain", "-c", "c.yaml", "--at", at, "a.test/v1", files={"c.yaml": RULES}) for at in moments
    ]
    assert [result.status for result in results] == [0, 1, 0, 2]
    assert "rule-expired" in results[1].out


def test_an_unlisted_host_points_at_a_similar_one():
    rules = policy("destination: '*.example.test'", "destination: packages.test")
    hosts = ("example.test", "pakages.test", "elsewhere.test")
    assert [ask(rules, host)["nearest_rule"] for host in hosts] == ["r1", "r2", None]


def test_the_address_guard(cli):
    words = (
        "explain",
        "-c",
        EXAMPLES / "retrieval-agent.yaml",
        "POST",
        "search.corp.test/indexes/a/query",
        "--json",
    )
    reasons = [cli(*words, "--address", address).json["reason"] for address in ("10.20.0.1", "10.9.0.1")]
    assert reasons == ["allowed", "address-guard"]


@pytest.mark.parametrize(
    "words",
    [
        ["ftp://a.test"],
        ["tcp://a.test"],
        ["https://a.test", "GET"],
        ["https://[::1"],
        ["a.test", "-H", "Content-Length: x"],
        [""],
    ],
)
def test_a_bad_question_is_bad_usage(cli, words):
    result = cli("explain", "--allow", "a.test", *words)
    assert (result.status, result.out) == (2, "")
    assert result.err


def test_a_run_is_asked_about_at_one_moment_or_at_any():
    start = policy("destination: a.test", "destination: b.test").narrowed(["r2"])
    history = [Revision(100, start), Revision(200, policy("destination: c.test")), Revision(300, policy())]

    def decisions(at):
        return [
            explain_run(history, DescribedRequest(host), at)["decision"]
            for host in ("a.test", "b.test", "c.test")
        ]

    assert decisions(None) == ["allow", "deny", "allow"]
    assert decisions(150) == ["allow", "deny", "deny"]
    assert decisions(300) == ["deny", "deny", "deny"]


def test_a_past_run_is_read_from_the_audit_log(cli, tmp_path, monkeypatch):
    log = AuditLog(str(tmp_path / "state/audit"), "node", retention=time.time())
    for run, host in (("r-1", "a.test"), ("r-2", "b.test")):
        log.append(started(policy(f"destination: {host}"), run))
    log.close()
    (tmp_path / "node.yaml").write_text(f"state_dir: {tmp_path / 'state'}")
    monkeypatch.setenv("EBPF_EGRESS_CONFIG", str(tmp_path / "node.yaml"))
    assert [cli("explain", "--run", "r-1", host).status for host in ("a.test", "b.test")] == [0, 1]
    assert 'has no run "r-3"' in cli("explain", "--run", "r-3", "a.test").err
    assert cli("explain", "--run", "r-1", "--allow", "b.test", "b.test").status == 2


def test_the_tools_import_nothing_that_needs_linux_or_root():
    absent = ["fcntl", "pwd", "grp", "resource", "uvloop", "pyroute2", "pyseccomp", "ebpf_egress.kernel"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
from ebpf_egress.cli.main import main
sys.exit(main(["validate", {str(EXAMPLES)!r}]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
