"""The chained plugin works under the released manifests, and a cluster in use moves to the gate."""

import json

import pytest

from ebpf_egress.integrations.kubernetes.chain import CHAINED
from ebpf_egress.pki.trust import BUNDLE_VARIABLES
from tests.support.released import OLD
from tests.system.kubernetes import installs, layouts
from tests.system.kubernetes.control_plane import MANIFESTS, eventually
from tests.system.kubernetes.fleet import GATE, WRITER, Namespace, Refused
from tests.system.link.helpers import PORT, UNLISTED, assert_refused, echo

pytestmark = pytest.mark.timeout(400)


def install(cluster, manifests):
    installs.apply(cluster, manifests)
    installs.await_policies(cluster, gate=None)
    return Namespace(cluster, "team", contracts="writer")


def test_the_released_manifests_work_on_each_layout_and_only_annotated_pods_wait(empty_cluster, make_node):
    namespace = install(empty_cluster, OLD.source / "configs/kubernetes")
    for network in ("aws", "azure", "cilium", "bridge"):
        node = make_node(on=empty_cluster, ipv6=True, network=network, cni_plugin="install")
        assert (node.lab.state_dir / "kubernetes/cni.sock").is_socket()  # This is the released probe.
        node.lab.world.tcp(None, PORT, address=UNLISTED)
        sandbox = node.start(pod := namespace.pod())
        assert "initContainers" not in pod["spec"] and (sandbox.trust / "bundle.pem").exists()
        assert sandbox.send(1000) and node.drop.received == 1000
        assert_refused(sandbox)
        sandbox.stop()
        namespace.run_of(pod, "completed")

    pod, earlier = namespace.pod(), len(namespace.runs())
    node.kill_agent()
    with pytest.raises(Refused, match="agent is down"):
        node.start(pod)
    assert echo(node.start(namespace.pod({})), UNLISTED) == b"hello"
    node.start_agent()
    node.lab.stop_daemon()
    with pytest.raises(Refused, match="daemon"):
        node.start(pod)
    assert len(namespace.runs()) == earlier
    node.start_daemon()
    assert node.start(pod).send(10)

    empty_cluster.kubectl("apply", "--validate=strict", "-f", MANIFESTS / "inject-trust.yaml")
    eventually(lambda: "SSL_CERT_FILE" in namespace.try_pod(WRITER).stdout)
    (container,) = json.loads(namespace.try_pod(WRITER).stdout)["spec"]["containers"]
    assert {entry["name"] for entry in container["env"]} == set(BUNDLE_VARIABLES)


def test_a_cluster_moves_to_the_gate_with_pods_running(empty_cluster, make_node):
    namespace = install(empty_cluster, MANIFESTS)
    node = make_node(on=empty_cluster, cni_plugin="install", status_interval=0.1)
    folder = node.lab.dir / "net.d"
    node.lab.world.tcp(None, PORT, address=UNLISTED)
    old, unscheduled = namespace.pod(nodeName=node.name), namespace.pod()
    running = node.start(old)
    assert running.send(10)
    connection = running.connect(node.drop.address, 9000)

    installs.apply(empty_cluster, installs.gate_manifests(empty_cluster.host.dir, retire_plugin=True))
    installs.await_policies(empty_cluster, "second-probe", gate="added")
    node.kill_agent()
    node.start_agent("--cni-plugin=retire")
    during = namespace.pod(nodeName=node.name)
    assert during["spec"]["initContainers"][0]["name"] == GATE
    both = node.start(during)
    with connection:
        connection.sendall(bytes(10))
        eventually(lambda: node.drop.received == 20)

    for pod in (old, unscheduled):  # Either would start unenforced in a new sandbox.
        eventually(lambda pod=pod: f"such as team/{pod['metadata']['name']}" in node.agent_log.read_text())
        assert (folder / CHAINED).exists()
        assert_refused(node.start(pod))
        namespace.set_phase(pod, "Succeeded")
    eventually(lambda: not (folder / CHAINED).exists())

    installs.apply(empty_cluster, installs.gate_manifests(empty_cluster.host.dir))
    node.kill_agent()
    node.start_agent("--cni-plugin=none")
    for sandbox in (both, node.start(namespace.pod())):
        assert sandbox.send(10)
        assert_refused(sandbox)
    assert (
        len([run for run in namespace.runs() if run["spec"]["pod"]["uid"] == during["metadata"]["uid"]]) == 1
    )
    assert json.loads((folder / "10-pods.conf").read_text()) == layouts.configuration(
        "bridge", node.lab.dir / "ipam"
    )
    both.stop()
    namespace.run_of(during, "completed")
