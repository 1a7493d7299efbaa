"""An incident is staged on two nodes, and reviewed from copies of their logs with no root and no daemon."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ebpf_egress.lab import Lab
from tests.support.pages import Page
from tests.support.released import OLD
from tests.support.sandboxes import Launched
from tests.system.operator.helpers import AUTHORITY
from tests.system.operator.test_evidence import echo_and_count_ciphertext

CONTRACT = """
    version: 1
    agent: coder
    budget: {bytes_out: 1MiB}
    rules:
      - {id: mirror, destination: mirror.test, justification: OPS-1, approved_by: erin}
      - {id: api, destination: api.test/v1/, methods: [POST], credential: token, justification: OPS-2}
    deny: [{id: pastes, class: paste-site, hosts: [paste.test]}]
"""
# The reviewer is not root. The one capability lets it read an interpreter that is in root's home.
AS_NOBODY = (
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)


def first_node(lab):
    """An agent is let through to a drop site for a moment, and then spends its budget on a mirror."""
    drop = lab.world.tls("drop.test", handler=echo_and_count_ciphertext)
    lab.world.tls("mirror.test")
    lab.world.https("api.test")
    lab.write("credentials/token", "secret", 0o600)
    agent = Launched(
        lab,
        "-c",
        lab.write("contract.yaml", CONTRACT),
        "--id",
        "leak",
        "--identity",
        "user:alice",
        "--on-terminal",
        "isolate",
    )
    assert agent.request("POST", "https://api.test/v1/notes", "note") == 200
    assert agent.each("resolve", [("unlisted.test", 4)] * 300) == {"unresolved": 300}
    assert agent.attempt("resolve", "paste.test", 4) == "unresolved"
    lab.egress("widen", "leak", "--allow", "drop.test", *AUTHORITY, "--for", "1h", check=True)
    assert agent.echo("drop.test", 443, "x" * 490_000, "tls") == "ok"
    drop.settle()
    lab.egress("narrow", "leak", "--drop", "widen-1", check=True)
    lab.egress(
        "widen",
        "leak",
        "--allow",
        "brief.test",
        "--by",
        "omar",
        "--ticket",
        "OPS-9",
        "--for",
        "3s",
        check=True,
    )
    lab.wait_event(event="rule_expired")
    agent.attempt("echo", "mirror.test", 443, "x" * 600_000, "tls")
    lab.wait_event(event="reconciled")
    return drop.connections[0].ciphertext


def second_node(lab):
    """Another agent gets there in observe mode, and a third run never could."""
    drop = lab.world.tls("drop.test", handler=echo_and_count_ciphertext)
    agent = Launched(lab, "--allow", "mirror.test", "--observe", "--id", "watched")
    assert agent.echo("drop.test", 443, "y" * 2000, "tls") == "ok"
    drop.settle()
    assert agent.exit() == 0
    lab.egress("run", "--allow", "mirror.test", "--id", "bystander", "--", "true", check=True)
    return drop.connections[0].ciphertext


@pytest.fixture(scope="module")
def case():
    with tempfile.TemporaryDirectory() as name:
        folder, received, alerts = Path(name), {}, []
        for node, stage in (("node-1", first_node), ("node-2", second_node)):
            with Lab(node_name=node) as lab:
                lab.start_daemon()
                (folder / f"{node}.pem").write_text(lab.egress("key", check=True).stdout)
                lab.egress("key", "--rotate", check=True)
                received[node] = stage(lab)
                if node == "node-1":
                    lab.egress("bundle", "leak", "-o", folder / "leak.json", check=True)
                    alerts = lab.events(event="alert")
                lab.stop_daemon()
                shutil.copytree(lab.state_dir / "audit", folder / "logs" / node)

        def review(*words):
            command = [*AS_NOBODY, sys.executable, "-m", "ebpf_egress", *words]
            return subprocess.run(command, cwd=folder, capture_output=True, text=True)

        def answer(*words):
            done = review(*words, "--dir", "logs", "--json")
            return done.returncode, json.loads(done.stdout)

        yield SimpleNamespace(folder=folder, received=received, alerts=alerts, review=review, answer=answer)


def test_which_runs_reached_it_and_how_much(case):
    status, answer = case.answer("reach", "drop.test")
    assert (status, answer["complete"], answer["bytes_out"]) == (1, True, sum(case.received.values()))
    assert [(run["id"], run["node"], run["bytes_out"]) for run in answer["runs"]] == [
        ("leak", "node-1", case.received["node-1"]),
        ("watched", "node-2", case.received["node-2"]),
    ]
    assert "yes (observe mode)" in case.review("reach", "drop.test", "--dir", "logs").stdout


def test_could_the_agent_have_sent_data_there_that_day(case):
    day = "--agent", "coder", "--since", "1d", "--until", str(time.time())
    status, answer = case.answer("reach", "https://brief.test/upload", *day)
    assert (status, [(run["could"], run["did"]) for run in answer["runs"]]) == (0, [(True, False)])
    status, answer = case.answer("reach", "unlisted.test", *day)
    assert (status, [(run["could"], run["denied"]) for run in answer["runs"]]) == (0, [(False, 300)])


def test_who_approved_it_and_has_that_expired(case):
    [run] = case.answer("reach", "*.test", "--identity", "user:alice")[1]["runs"]
    assert [(r["approved_by"], r["justification"], r["expired"], r["ended_by"]) for r in run["rules"]] == [
        ("erin", "OPS-1", False, "run-end"),
        (None, "OPS-2", False, "run-end"),
        ("dana", "OPS-7", False, "narrowing"),
        ("omar", "OPS-9", True, "expiry"),
    ]
    assert case.answer("log", "--event", "rule_expired")[1]["destinations"] == ["https://brief.test"]


def test_what_was_in_flight_at_the_end(case):
    _, end = case.answer("log", "--run", "leak", "--event", "run_ended")
    assert (end["state"], end["refused"]["host"]) == ("budget_exhausted", "mirror.test")
    [flow] = end["open_flows"]
    assert (flow["destination"]["host"], flow["rule"]) == ("mirror.test", "mirror")
    assert (0 < flow["bytes_out"] < 600_000, flow["started_at"] <= end["ts"]) == (True, True)


def test_is_this_record_whole(case):
    keys = "--key", "node-1.pem", "--key", "node-2.pem"
    whole = case.review("log", "verify", "--dir", "logs", *keys)
    assert (whole.returncode, whole.stdout.count("it is signed up to record")) == (0, 2)
    assert case.review("log", "verify", "--dir", "logs/node-1", "--key", "node-2.pem").returncode == 1
    assert case.review("bundle", "verify", "leak.json", "--key", "node-1.pem").returncode == 0
    assert case.review("bundle", "verify", "leak.json", "--key", "node-2.pem").returncode == 1
    status, result = case.answer("reconcile", "leak", *keys)
    assert (status, result["unaccounted_bytes"], result["chain"]["signatures"]) == (0, 0, "verified")


def test_every_view_has_the_true_totals_and_the_repeats(case):
    for host in ("drop.test", "*.test", "drop.test:443", "https://drop.test/x"):
        shown = case.review("log", "--dir", "logs/node-1", "--host", host).stdout
        assert (
            f"sent {case.received['node-1'] / 1024:.1f}".removesuffix(".0") + " KiB to drop.test:443" in shown
        )
    assert {"destination": "unlisted.test", "reason": "host-not-allowed", "count": 300} in case.answer(
        "reconcile", "leak"
    )[1]["attempts"]
    assert {("denial-cluster", "unknown"), ("denied-class", "paste-site")} <= {
        (a["kind"], a.get("class")) for a in case.alerts
    }

    def report(*words):
        return case.review("report", *words, "--dir", "logs").stdout

    run, agent = Page(report("leak")), Page(report("--agent", "coder", "--since", "1d"))
    denials = case.answer("log", "--run", "leak", "--event", "run_ended")[1]["denials"]
    assert run.is_inert() and agent.is_inert()
    for fact in (
        f"{denials} deny",
        "unlisted.test host-not-allowed 300",
        "OPS-1 erin",
        "OPS-2 token",
        "A slope",
    ):
        assert fact in run.text
    for fact in (
        "unlisted.test host-not-allowed 300",
        "OPS-9 omar",
        "(expired)",
        "of 1 MiB",
        "drop.test:443 1",
    ):
        assert fact in agent.text
    for words in (["leak"], ["--agent", "coder"]):
        assert "| `unlisted.test` | `host-not-allowed` | 300 |" in report(*words, "--format", "markdown")


def test_explain_knows_observe_mode_and_when_a_run_was_active(case):
    def explained(*words):
        answer = json.loads(case.review("explain", *words, "--dir", "logs", "--json").stdout)
        return answer["decision"], answer["note"].partition(";")[0]

    assert explained("--run", "watched", "https://drop.test") == ("allow", "allowed by observe mode")
    for moment in ("2020-01-01", "2099-01-01"):
        assert explained("--run", "leak", "--at", moment, "https://mirror.test") == (
            "deny",
            "the run was not active then",
        )


def test_an_edit_is_shown_by_every_command(case):
    edited = shutil.copytree(case.folder / "logs/node-1", case.folder / "edited")
    [path] = edited.glob("*.jsonl")
    path.write_bytes(path.read_bytes().replace(b"drop.test", b"safe.test"))
    for words in (
        ["report", "leak"],
        ["report", "--agent", "coder"],
        ["reach", "drop.test"],
        ["reconcile", "leak"],
    ):
        assert "THE CHAIN IS BROKEN" in case.review(*words, "--dir", edited).stdout, words
    assert "THE CHAIN IS BROKEN" in case.review("log", "--dir", edited).stderr
    assert case.review("reach", "drop.test", "--dir", edited).returncode == 3


def test_a_log_of_the_released_commit_verifies_answers_and_is_called_unsigned(lab, world):
    db = world.tcp("db.test", 7)
    ours, lab.program = lab.program, OLD.program
    OLD.start_daemon(lab)
    script = "head -c 5000 /dev/zero > /dev/tcp/db.test/7"
    lab.egress("run", "--id", "old", "--allow", "tcp://db.test:7", "--", "bash", "-c", script, check=True)
    lab.stop_daemon()
    db.settle()
    lab.program = ours

    assert "the log is unsigned" in lab.egress("log", "verify", check=True).stdout
    answer = json.loads(lab.egress("reach", "db.test", "--json").stdout)
    assert (answer["complete"], answer["bytes_out"], answer["logs"][0]["signatures"]) == (
        True,
        5000,
        "unsigned",
    )
    assert "the log is unsigned" in lab.egress("report", "old", check=True).stdout
    keyed = lab.egress("log", "verify", "--key", lab.write("key.pem", lab.egress("key", check=True).stdout))
    assert (keyed.returncode, "unsigned" in keyed.stdout) == (1, True)
