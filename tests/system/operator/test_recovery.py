"""After a budget is spent, a person can reauthorize the run and the job can finish."""

import json
import shlex

import pytest

from ebpf_egress import client
from ebpf_egress.lab import Reply, wait_for
from ebpf_egress.lab.origins import default_app
from tests.support.agent import refused
from tests.support.sandboxes import InCgroup, Launched
from tests.system.operator.helpers import AUTHORITY, egress_json, payloads

# This job uploads ten parts, keeping count in memory. A part that fails is sent again.
JOB = """
    import socket
    done = failures = 0
    while done < 10 and failures < 5:
        try:
            with socket.create_connection(("db.test", 5432), 15) as db:
                db.sendall(b"%d" % done * 1000)
                done += len(db.makefile("rb").read(1000)) == 1000
        except OSError:
            failures += 1
    print(done, "parts")
"""


def exhaust(lab, *flags):
    """Return an agent that has just gone past a small budget."""
    agent = Launched(lab, "--max-bytes", 500, *flags)
    agent.begin("echo", "db.test", 5432, "x" * 1000)
    lab.wait_event(event="run_ended", run_id=agent.id, state="budget_exhausted")
    return agent


def test_a_frozen_agent_finishes_its_job_after_a_person_acts_on_the_webhook(lab, webhook, far, contract):
    flags = "--id", "first", "--max-bytes", 4500, "--on-terminal", "freeze", "--result-file", "result.json"
    job = "/usr/bin/python3", lab.write("job.py", JOB)
    run = lab.egress_popen("run", *contract, *flags, "--user", "nobody", "--", *job)

    (notice,) = wait_for(lambda: payloads(webhook, event="run_ended"), "the webhook")
    assert notice["node"] == egress_json(lab, "status")["node"]["name"]
    assert notice["cause"] == "budget_exhausted (bytes_out)"
    assert notice["refused"].items() >= {"host": "db.test", "port": 5432, "bytes_out": 1000}.items()
    assert notice["top_destinations"][0].items() >= {"host": "db.test", "bytes_out": 4000}.items()
    assert {decision["destination"]["host"] for decision in notice["last_decisions"]} == {"db.test"}
    (cgroup,) = lab.cgroup_parent.glob("run-*/cgroup.events")
    wait_for(lambda: "frozen 1" in cgroup.read_text(), "the agent to be frozen")
    assert (run.poll(), far.db.received) == (None, 4000)

    _, *words = shlex.split(notice["reauthorize"].replace("WHO", "dana").replace("TICKET", "OPS-7"))
    second = lab.egress(*words, "--max-bytes", "1MB", check=True).stdout.strip()

    assert (run.communicate(timeout=30)[0], run.returncode) == ("10 parts\n", 0)
    assert b"".join(c.data for c in far.db.connections) == b"".join(b"%d" % n * 1000 for n in range(10))
    result, first = json.loads((lab.dir / "result.json").read_text()), lab.status("first")
    assert (result["id"], result["state"], result["parent"]) == (second, "completed", "first")
    assert 6000 <= result["budget"]["bytes_out"]["used"] < 6100
    assert (first["state"], first["successor"]) == ("budget_exhausted", second)
    authorization = lab.wait_event(
        event="reauthorized", run_id=second, parent="first", by="dana", ticket="OPS-7", uid=0
    )
    assert authorization["budget"]["bytes_out"] == {"used": 0, "limit": 1_000_000}
    assert (
        lab.wait_event(event="run_started", run_id=second)["policy"]["rules"]
        == authorization["policy"]["rules"]
    )
    assert [lab.wait_event(event="reconciled", run_id=id)["findings"] for id in ("first", second)] == [[], []]
    assert [payload["run_id"] for payload in payloads(webhook, event="run_ended")] == ["first"]


def test_an_agent_frozen_at_the_broker_wakes_to_its_answer(lab, far, contract):
    agent = Launched(lab, *contract, "--max-bytes", 5000, "--on-terminal", "freeze")
    agent.begin("request", "POST", "https://api.test/1", "x" * 6000)
    agent.begin("request", "POST", "https://api.test/2", "x" * 6000)
    lab.wait_event(event="run_ended", state="budget_exhausted")

    lab.egress("reauthorize", agent.id, *AUTHORITY, "--max-bytes", "1MB", check=True)

    assert [agent.outcome(), agent.outcome()] == [200, 200]
    assert [request.path for request in far.api.requests] == ["/1", "/2"]


def test_a_webhook_that_was_down_is_told_after_the_daemon_restarts(lab, contract):
    lab.world.place("pager.test")
    lab.configure(notify=[{"webhook": "https://pager.test/hook"}, {"exec": ["tee", "-a", lab.dir / "paged"]}])
    lab.start_daemon()
    agent = exhaust(lab, *contract)
    assert agent.exit() == 123
    wait_for(lambda: egress_json(lab, "status")["node"]["outbox_pending"] == 1, "the command to be told")
    wait_for(lambda: "webhook pager.test is owed 1" in lab.egress("status").stdout, "status to say so")
    lab.kill_daemon()

    webhook = lab.world.https("pager.test", app=lambda _: Reply(status=503))
    lab.start_daemon()
    wait_for(lambda: payloads(webhook), "a first attempt")
    webhook.app = default_app
    wait_for(lambda: egress_json(lab, "status")["node"]["outbox_pending"] == 0, "the outbox to empty")

    paged = json.loads((lab.dir / "paged").read_text())
    assert (paged["run_id"], paged["state"]) == (agent.id, "budget_exhausted")
    assert all(payload == paged for payload in payloads(webhook))
    assert len(lab.events(event="run_ended")) == 1


def test_an_alert_goes_out_once_at_four_fifths_of_a_budget(lab, webhook, contract):
    agent = Launched(lab, *contract, "--max-bytes", 1000)
    below = Launched(lab, *contract, "--max-bytes", 1000)
    assert below.echo("db.test", 5432, "x" * 750) == agent.echo("db.test", 5432, "x" * 800) == "ok"

    (alert,) = wait_for(lambda: payloads(webhook, event="alert"), "the alert")
    assert (alert["run_id"], alert["kind"], alert["dimension"]) == (agent.id, "budget", "bytes_out")
    assert agent.echo("db.test", 5432, "x" * 100) == "ok"
    assert (agent.exit(), below.exit()) == (0, 0)
    assert len(lab.events(event="alert")) == 1


def test_an_isolated_agent_carries_on_with_its_reach_but_none_of_its_counters(lab, far, contract):
    agent = Launched(lab, *contract, "--id", "first", "--on-terminal", "isolate")
    [address] = agent.resolve("db.test")
    assert agent.call_broker("/v1/narrow", {"drop": ["mirror"]}) == 200
    lab.egress("widen", "first", "--allow", "extra.test", *AUTHORITY, "--for", "1h", check=True)
    assert lab.egress("reauthorize", "first", *AUTHORITY).returncode == 1
    assert refused(agent.attempt("echo", address, 5432, "x" * 200_000))
    lab.wait_event(event="run_ended")
    assert refused(agent.attempt("echo", address, 5432, "x"))
    assert lab.egress("widen", "first", "--allow", "other.test", *AUTHORITY).returncode == 1

    second = egress_json(lab, "reauthorize", "first", *AUTHORITY, "--id", "second", "--max-bytes", "1MB")

    assert [second["budget"][name]["used"] for name in ("bytes_out", "destinations", "names")] == [0, 0, 0]
    assert agent.echo(address, 5432, "x" * 1000) == "ok"
    assert agent.echo("extra.test", 443, "x", "tls") == "ok"
    assert refused(agent.attempt("echo", "mirror.test", 443, "x", "tls"))
    fetch = {"agent": "intake", "run_id": "first", "method": "GET", "url": "https://api.test/"}
    assert agent.call_broker("/v1/fetch", fetch) == 200
    assert lab.egress("reauthorize", "first", *AUTHORITY).returncode == 1
    assert agent.exit() == 0
    assert [lab.status(run)["state"] for run in ("first", "second")] == ["budget_exhausted", "completed"]
    assert lab.egress("wait", "first").returncode == 0  # It follows the chain, as `run` did.
    assert lab.wait_event(event="reconciled", run_id="second")["findings"] == []


def test_an_orchestrator_recovers_an_attached_sandbox_across_a_restart(node, far, contract):
    agent, options = InCgroup(node), {"config": str(node.config)}
    run = client.attach(
        cgroup=agent.cgroup, contracts=[contract[1]], max_bytes=500, on_terminal="freeze", **options
    )
    assert client.wait(run["id"], timeout=0.01, **options)["state"] == "active"
    agent.begin("echo", "db.test", 5432, "x" * 1000)
    assert client.wait(run["id"], timeout=20, **options)["state"] == "budget_exhausted"
    node.kill_daemon()
    node.start_daemon()

    new = client.reauthorize(run["id"], by="dana", ticket="OPS-7", max_bytes="1MB", **options)

    assert agent.outcome() == agent.echo("db.test", 5432, "x" * 1000) == "ok"
    assert client.finish(new["id"], **options)["state"] == "completed"
    story = [
        event["event"] for event in client.events(run=new["id"], **options) if event["event"] != "decision"
    ]
    assert story[:3] == ["reauthorized", "run_started", "run_ended"]
    assert client.reconcile(new["id"], **options)["ok"]


def test_after_a_kill_the_grant_is_claimed_once(lab, contract):
    killed = exhaust(lab, *contract)
    assert killed.exit() == 123
    lab.egress("reauthorize", killed.id, *AUTHORITY, "--id", "again", "--max-bytes", "1MB", check=True)

    agent = Launched(lab, "--id", "again")
    assert lab.egress("run", "--id", "again", "--", "true").returncode == 125
    assert agent.echo("db.test", 5432, "x" * 200_000) == "ok"
    assert agent.exit() == 0

    assert lab.egress("run", "--id", "again", "--", "true").returncode == 125
    (started,) = lab.events(event="run_started", run_id="again")
    assert (started["parent"], len(started["policy"]["rules"])) == (killed.id, 4)
    assert lab.egress("reconcile", "again").returncode == 0


def test_a_grant_is_not_claimed_for_another_identity(node, contract):
    killed = exhaust(node, *contract, "--task", "job-1", "--identity", "user:alice")
    assert killed.exit() == 123
    node.egress("reauthorize", killed.id, *AUTHORITY, check=True)

    def claim(identity):
        return node.egress("run", *contract, "--task", "job-1", "--identity", identity, "--", "echo", "ran")

    other = claim("user:bob")
    assert (other.returncode, other.stdout) == (125, "")
    assert "user:bob" in other.stderr
    assert claim("user:alice").stdout == "ran\n"


@pytest.mark.parametrize("restart", [False, True])
def test_a_retry_loop_cannot_help_itself_to_a_fresh_budget(node, contract, restart):
    def retry(task):
        return node.egress("run", *contract, "--task", task, "--", "echo", "ran")

    spent = exhaust(node, *contract, "--task", "job-1")
    assert spent.exit() == 123
    if restart:
        node.kill_daemon()

    again = retry("job-1")
    assert (again.returncode, again.stdout) == (125, "")
    assert f"reauthorize {spent.id}" in again.stderr
    assert retry("job-2").returncode == 0
    node.egress("reauthorize", spent.id, *AUTHORITY, check=True)
    assert retry("job-1").stdout == "ran\n"
    assert node.events(event="run_started")[-1]["parent"] == spent.id
