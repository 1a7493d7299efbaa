"""A pod's hold shows on its EgressRun, and a person approves it with kubectl."""

import json
import shlex

from tests.system.kubernetes.control_plane import eventually
from tests.system.kubernetes.fleet import WRITER

FETCH = "import urllib.request as u; print(u.urlopen('http://new.example.test./x').status)"


def test_a_hold_is_approved_with_the_notifications_command_and_once_is_not_given_twice(node, namespace):
    origin = node.lab.world.http("new.example.test")
    pod = namespace.pod(WRITER | {"ebpf-egress/on-deny": "hold"})
    sandbox = node.start(pod)
    name = namespace.run_of(pod, "active")["metadata"]["name"]

    def pending():
        return namespace.run_of(pod, "active")["status"].get("pending")

    def decide(denial_id, user, **decision):
        patch = json.dumps({"spec": {"decisions": {denial_id: decision}}})
        words = "-n", namespace.name, "patch", "egressrun", name, "--type=merge", "-p", patch
        return namespace.cluster.attempt(*words, user=user)

    first = sandbox.popen("/usr/bin/python3", "-ISc", FETCH)
    (hold,) = eventually(pending)
    assert hold["request"] == "GET http://new.example.test/x"
    assert (
        "your own user name" in decide(hold["id"], "alice", decision="approve", by="bob", ticket="T").stderr
    )
    notices = node.lab.dir / "notifications"
    eventually(lambda: notices.exists() and '"approve":' in notices.read_text())
    command = next(n["approve"] for n in map(json.loads, notices.read_text().splitlines()) if "approve" in n)
    command = command.replace("WHO", "alice").replace('"TICKET"', '"OPS-1","once":true')
    namespace.cluster.kubectl(*shlex.split(command)[1:], user="alice")

    assert first.communicate(timeout=60)[0] == "200\n"
    eventually(lambda: not pending())
    second = sandbox.popen("/usr/bin/python3", "-ISc", FETCH)
    eventually(pending)
    assert decide(hold["id"], "alice", decision="reject", by="alice").returncode == 0
    assert "403" in second.communicate(timeout=60)[1]
    assert len(origin.requests) == len(node.lab.events(event="widened", by="alice")) == 1
