"""A command repeats its call if the daemon dies before it answers. The call still counts once."""

import json
import os
import signal
import socket

from ebpf_egress.lab import wait_for

APPROVAL = {"by": "operator", "ticket": "OPS-1"}


def call(node, op, call_id, **args):
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(str(node.state_dir / "control.sock"))
        link.sendall(json.dumps({"v": 1, "op": op, "args": args, "call_id": call_id}).encode() + b"\n")
        return json.load(link.makefile())


def twice_across_a_crash(node, op, **args):
    first = call(node, op, "one-call", **args)["result"]
    node.kill_daemon()
    node.start_daemon()
    return first, call(node, op, "one-call", **args)["result"]


def test_a_widen_that_the_daemon_died_in_is_applied_once(node, world):
    world.http("web.test")
    cgroup = node.cgroup()
    node.egress("attach", "--cgroup", cgroup, "--id", "r", "--allow", "http://web.test", check=True)
    node.run("curl", "-fsS", "http://web.test/", cgroup=cgroup, check=True)
    (worker,) = node.status()["node"]["broker_pids"]
    os.kill(worker, signal.SIGSTOP)  # The daemon waits for it to confirm the new policy.
    flags = "--allow", "more.test", "--by", "operator", "--ticket", "OPS-1", "--json"
    widen = node.egress_popen("widen", "r", *flags)
    wait_for(lambda: node.events(event="widened"), "the widening")
    node.kill_daemon()

    printed, _ = widen.communicate(timeout=120)
    (widened,) = node.events(event="widened")
    assert json.loads(printed)["added"] == [rule["id"] for rule in widened["rules"]]
    assert node.status("r")["policy_hash"] == widened["policy_hash"]


def test_a_repeated_reauthorize_gives_the_same_run(node):
    node.egress("run", "--id", "r", "--allow", "a.test", "--", "true", check=True)
    first, second = twice_across_a_crash(node, "reauthorize", run="r", flags={}, **APPROVAL)
    assert [event["run_id"] for event in node.events(event="reauthorized")] == [first["id"]] == [second["id"]]
    assert "already been" in call(node, "reauthorize", "another", run="r", flags={}, **APPROVAL)["message"]


def test_a_repeated_launch_gives_the_same_cgroup(node):
    first, second = twice_across_a_crash(node, "launch", flags={"allow": ["a.test"]})
    assert (first["id"], first["cgroup"]) == (second["id"], second["cgroup"])
    assert len(node.events(event="run_started")) == 1
