"""These tests call the public client on a lab's node."""

import json
import sys

import pytest

from ebpf_egress import client

CALL = """
import json, sys
from ebpf_egress import client
name, arguments, options = json.loads(sys.argv[1])
try:
    result = getattr(client, name)(*arguments, **options)
    print(json.dumps([None, list(result) if name == "events" else result]))
except client.EgressError as error:
    print(json.dumps([type(error).__name__, str(error)]))
"""
GRANT = {"by": "an operator", "ticket": "OPS-1"}


@pytest.fixture
def call(lab):
    def call(name, *arguments, **options):
        asked = json.dumps([name, arguments, {"config": lab.config, **options}], default=str)
        done = lab.run(sys.executable, "-c", CALL, asked, env={"EBPF_EGRESS_CONFIG": "/none"}, check=True)
        error, result = json.loads(done.stdout)
        if error:
            raise getattr(client, error)(result)
        return result

    return call


def test_a_runs_whole_life(lab, world, call):
    first, second = world.tcp("a.test", 5432), world.tcp("b.test", 5432)
    contract = lab.write(
        "a.yaml", "{version: 1, agent: a, rules: [{id: db, destination: 'tcp://a.test:5432'}]}"
    )
    cgroup = lab.cgroup()

    def reaches(name):
        script = f"import socket; s = socket.create_connection(('{name}', 5432)); s.send(b'x'); s.recv(1)"
        return not lab.run("/usr/bin/python3", "-ISc", script, cgroup=cgroup).returncode

    order = {"cgroup": cgroup, "contracts": contract, "id": "one", "max_bytes": 1000, "window": "1h"}
    started = call("attach", **order, sandbox={"pod": "p"})  # which also starts the daemon
    assert (started["id"], started["state"], started["sandbox"]) == ("one", "active", {"pod": "p"})
    assert [started["budget"][name]["limit"] for name in ("bytes_out", "window")] == [1000, 3600]
    assert call("attach", **order)["started_at"] == started["started_at"]
    assert call("wait", "one", timeout=0.01)["state"] == "active"
    assert (reaches("a.test"), reaches("b.test")) == (True, False)

    call("widen", "one", allow=["tcp://b.test:5432"], duration=600, **GRANT)
    call("narrow", "one", "db")
    assert (reaches("a.test"), reaches("b.test")) == (False, True)

    assert call("revoke", "one")["state"] == call("wait", "one")["state"] == "revoked"
    assert not reaches("b.test")
    after = call("reauthorize", "one", id="two", max_bytes="2KiB", **GRANT)
    assert (after["parent"], after["budget"]["bytes_out"]) == ("one", {"used": 0, "limit": 2048})
    assert (reaches("a.test"), reaches("b.test")) == (False, True)
    assert call("finish", "two")["state"] == "completed"
    assert call("reconcile", "two")["ok"]
    assert not call("detach", "two")["attached"]
    assert reaches("a.test")
    assert (first.received, second.received) == (2, 2)

    told = [event["event"] for event in call("events", run="one")]
    changes = ["run_started", "widened", "narrowed", "run_ended"]
    assert [kind for kind in told if kind in changes] == changes
    assert [run["id"] for run in call("status", all=True)["runs"]] == ["one", "two"]


def test_each_failure_has_its_class_and_status_needs_no_daemon(node, call):
    cgroup = node.cgroup()
    with pytest.raises(client.InvalidInput, match="name one sandbox"):
        call("attach", allow=["a.test"])
    with pytest.raises(client.InvalidInput, match=r"bad\.yaml:2: "):
        call("attach", cgroup=cgroup, contracts=[node.write("bad.yaml", "version: 1\nagnet: a\n")])
    with pytest.raises(client.CannotEnforce, match="not a cgroup2 folder"):
        call("attach", cgroup=node.dir, allow=["a.test"])
    with pytest.raises(client.UnknownRun):
        call("revoke", "none")

    run = call("attach", cgroup=cgroup, allow=["a.test"])["id"]
    with pytest.raises(client.EgressError, match="still active"):
        call("detach", run)
    node.kill_daemon()
    status = call("status", run)
    assert (status["node"]["daemon"], status["runs"][0]["state"]) == ("down", "active")
    assert node.daemon_pid() is None
