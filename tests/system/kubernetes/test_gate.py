"""The real gate holds a pod until the node agent has enforced on it, and readiness says whether it can."""

import json
import os
import socket

import pytest

from tests.system.kubernetes import layouts
from tests.system.kubernetes.control_plane import eventually
from tests.system.kubernetes.fleet import GATE, Refused, Sandbox
from tests.system.link.helpers import PORT, UNLISTED, assert_refused, echo


def set_up(node, pod):
    """Give the pod's sandbox as it is before its gate runs."""
    sandbox = Sandbox(node, pod)
    sandbox.cni("ADD")
    return sandbox


def test_the_gate_waits_while_the_agent_or_the_daemon_is_down_and_other_pods_do_not(node, namespace):
    node.lab.world.tcp(None, PORT, address=UNLISTED)
    eventually(lambda: not node.readiness())
    node.kill_agent()
    assert "the Kubernetes agent is down" in node.readiness()
    gate = (sandbox := set_up(node, pod := namespace.pod())).start_gate()
    assert "no node agent has called" in gate.stderr.readline()
    assert echo(node.start(namespace.pod({})), UNLISTED) == b"hello"

    node.lab.stop_daemon()
    node.start_agent()
    assert "no daemon is running" in gate.stderr.readline() and "no daemon is running" in node.readiness()
    (event,) = eventually(lambda: namespace.events_of(pod))
    assert event["reason"] == "EgressNotStarted" and "no daemon is running" in event["message"]
    assert gate.poll() is None and not namespace.runs()

    node.start_daemon()
    assert gate.wait(60) == 0
    assert_refused(sandbox)
    assert sandbox.send(10)
    eventually(lambda: not node.readiness())
    assert [path.name for path in (node.lab.dir / "net.d").iterdir()] == ["10-pods.conf"]
    assert not list((node.lab.dir / "bin").iterdir())


def test_a_new_sandbox_waits_again_and_a_gate_that_runs_twice_keeps_its_run(node, namespace):
    node.lab.world.tcp(None, PORT, address=UNLISTED)
    first = node.start(pod := namespace.pod())
    assert first.send(40_000)
    first.pass_gate()
    assert len(namespace.runs()) == 1

    node.kill_agent()
    gate = (second := set_up(node, pod)).start_gate()  # The first sandbox was never torn down.
    assert "no node agent has called" in gate.stderr.readline()
    node.start_agent()
    assert gate.wait(60) == 0
    assert_refused(second)
    assert not first.send(10) and second.send(10) and not second.send(40_000)


def test_a_gate_cannot_give_another_pods_name_or_lead_the_agent_to_another_socket(node, namespace):
    plain, pod = namespace.pod({}), namespace.pod()
    with pytest.raises(Refused, match="has been replaced"):
        set_up(node, pod).pass_gate(POD_NAME=plain["metadata"]["name"])

    with socket.socket(socket.AF_UNIX) as bystander:
        bystander.bind(str(node.lab.dir / "bystander.sock"))
        bystander.listen()
        os.symlink(bystander.getsockname(), node.volume(plain, GATE) / "gate.sock")
        assert node.start(pod).send(10) and node.start(namespace.pod()).send(10)
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert not namespace.events_of(plain)


def test_a_gate_in_the_nodes_own_network_is_refused(node, namespace):
    pod = namespace.pod()
    env = {"POD_NAMESPACE": namespace.name, "POD_NAME": pod["metadata"]["name"]}
    gate = node.lab.popen(node.programs / GATE, cwd=node.volume(pod, GATE), env=env)
    assert any("turn off hostNetwork" in line for line in gate.stderr) and gate.poll() is None


def test_other_programs_may_do_as_they_like_with_the_cnis_folder(node, namespace):
    """Cilium renames every other file, and Multus and Istio build on the first one."""
    node.lab.world.tcp(None, PORT, address=UNLISTED)
    folder = node.lab.dir / "net.d"
    (folder / "10-pods.conf").rename(folder / "10-pods.conf.cilium_bak")
    written = json.dumps(layouts.configuration("ptp", node.lab.dir / "ipam"))
    (folder / "00-other.conf").write_text(written)
    assert_refused(node.start(namespace.pod()))
    assert sorted(path.name for path in folder.iterdir()) == ["00-other.conf", "10-pods.conf.cilium_bak"]
    assert (folder / "00-other.conf").read_text() == written


def test_a_node_is_not_ready_without_the_kubelets_folder_admission_or_the_api_server(
    cluster, make_node, request
):
    node = make_node(
        status_interval=0.05, arguments=["--pod-uid=own"], settings={"metrics": "127.0.0.1:9464"}
    )

    def metric():
        page = node.lab.run("curl", "-sS", "http://127.0.0.1:9464/metrics", check=True).stdout
        return float(page.partition('ebpf_egress_health_check{check="kubernetes"}')[2].split()[0])

    eventually(lambda: "lacks the node agent's own pod" in node.readiness())
    assert metric() == 2
    (node.lab.dir / "pods/own").mkdir()
    eventually(lambda: not node.readiness())
    assert metric() == 0

    node.api_reachable = False
    eventually(lambda: "the API server at" in node.readiness())
    node.api_reachable = True

    def set_action(action):
        patch = json.dumps({"spec": {"validationActions": [action]}})
        cluster.kubectl("patch", "validatingadmissionpolicybinding", GATE, "--type=merge", "-p", patch)

    request.addfinalizer(lambda: set_action("Deny"))
    set_action("Warn")
    eventually(lambda: "can leave out the gate" in node.readiness())
