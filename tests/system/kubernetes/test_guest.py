"""The image and the manifests run under a real kubelet and containerd: `make test-kubernetes`."""

import functools
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from ebpf_egress.lab import Lab
from tests.system.kubernetes import control_plane, images
from tests.system.kubernetes.control_plane import MANIFESTS, SERVICES
from tests.system.kubernetes.guest_cluster import PAUSE, guest_cluster, is_ready, load_image

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]
eventually = functools.partial(control_plane.eventually, seconds=600, pause=2)

IMAGE = "localhost/ebpf-egress:0.1.0"
CONTRACT = f"""\
version: 1
agent: report-writer
budget: {{bytes_out: 64KiB}}
rules:
  - {{id: records, destination: "https://api.example.test/v1/", methods: [GET], credential: token}}
  - {{id: drop, destination: "tcp://drop.example.test:9000"}}
  - {{id: search, destination: "tcp://search.tools.svc.cluster.local:80", networks: [{SERVICES}]}}
inbound:
  - {{port: 8080, from: [10.244.0.1/32]}}
"""
WRITER = {"ebpf-egress/contract": "report-writer"}
UPLOAD = "/busybox head -c 40000 /dev/zero | /busybox nc drop.example.test 9000"


@pytest.fixture(scope="class")
def testbed():
    """The tests of a class share one guest. A test outside a class boots its own, and may dismantle it."""
    with Lab() as lab, guest_cluster(lab) as (cluster, guest):
        testbed = deploy(lab, cluster, guest)
        yield testbed
        for container in ("daemon", "kubernetes"):
            print(
                cluster.attempt("-n", "ebpf-egress", "logs", "ds/node-agent", "-c", container).stdout[-3000:]
            )


def deploy(lab, cluster, guest):
    testbed = SimpleNamespace(cluster=cluster, guest=guest, manifests=lab.dir / "manifests", ca=lab.ca.path)
    testbed.api, testbed.other = lab.world.https("api.example.test"), lab.world.https("other.example.test")
    testbed.drop = lab.world.sink("drop.example.test", 9000)
    images.from_containerfile(IMAGE, guest.share / "image.tar", lab.scratch)
    load_image(guest)

    shutil.copytree(MANIFESTS, testbed.manifests)
    (testbed.manifests / "contracts/report-writer.yaml").write_text(CONTRACT)
    with open(testbed.manifests / "node.yaml", "a") as settings:
        settings.write("upstream_ca: /etc/ebpf-egress/credentials/lab-ca.pem\n")
    install(testbed)
    cluster.create(example("Namespace"))
    cluster.kubectl("create", "namespace", "tools")
    eventually(lambda: is_ready(cluster, "ebpf-egress"))
    start_pod(testbed, "search", "/busybox httpd -f -h /etc", {}, namespace="tools")
    cluster.kubectl("-n", "tools", "expose", "pod/search", "--port=80")
    eventually(lambda: is_ready(cluster, "tools", "search"))
    return testbed


def install(testbed):
    testbed.cluster.kubectl("apply", "-f", MANIFESTS / "namespace.yaml")
    secrets = ("--from-literal=token=s3cret", f"--from-file=lab-ca.pem={testbed.ca}")
    testbed.cluster.kubectl("-n", "ebpf-egress", "create", "secret", "generic", "credentials", *secrets)
    testbed.cluster.kubectl("apply", "-k", testbed.manifests)


def remove(testbed):
    """Follow the manual's steps for removing the node agent."""
    cluster = testbed.cluster
    cluster.kubectl("-n", "agents", "delete", "pods", "--all", "--wait=false")
    eventually(lambda: not cluster.get("-n", "agents", "pods")["items"])
    cluster.kubectl("delete", "-k", testbed.manifests, "--wait=false")
    eventually(lambda: "ebpf-egress" not in cluster.kubectl("get", "namespaces"))
    testbed.guest.check("rm /etc/cni/net.d/00-ebpf-egress.conflist /opt/cni/bin/ebpf-egress-cni")


def apply_contract(testbed, text):
    (testbed.manifests / "contracts/report-writer.yaml").write_text(text)
    testbed.cluster.kubectl("apply", "-k", testbed.manifests)


def example(kind):
    documents = yaml.safe_load_all((MANIFESTS / "example/job.yaml").read_text())
    return next(document for document in documents if document["kind"] == kind)


def start_pod(testbed, name, script, annotations=WRITER, namespace="agents", restart="Always", **container):
    metadata = {"name": name, "namespace": namespace, "annotations": annotations, "labels": {"app": name}}
    container |= {"name": "main", "image": PAUSE, "command": ["/busybox", "sh", "-c", script]}
    spec = {"containers": [container], "restartPolicy": restart, "terminationGracePeriodSeconds": 1}
    testbed.cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def reaches(testbed, namespace, pod, host, port):
    command = ("/busybox", "sh", "-c", f"echo | /busybox nc -w 20 {host} {port}; echo status $?")
    return testbed.cluster.kubectl("-n", namespace, "exec", pod, "--", *command).endswith("status 0\n")


def runs(testbed, *fields):
    return testbed.cluster.get("-n", "agents", "egressruns", f"--field-selector={','.join(fields)}")["items"]


def messages(testbed, *fields):
    events = testbed.cluster.get("-n", "agents", "events", f"--field-selector={','.join(fields)}")["items"]
    return "\n".join(event["message"] for event in events)


def audit_events(testbed, kind):
    lines = testbed.cluster.kubectl("-n", "ebpf-egress", "logs", "ds/node-agent").splitlines()
    events = [json.loads(line) for line in lines if line.startswith("{")]
    return [event for event in events if event["event"] == kind]


class TestWithTheAgentInstalled:
    @pytest.fixture(autouse=True)
    def forget_earlier_traffic(self, testbed):
        testbed.api.requests.clear()
        testbed.other.connections.clear()

    def test_a_job_is_enforced_exhausted_held_and_reauthorized(self, testbed):
        cluster, job = testbed.cluster, example("Job")
        template = job["spec"]["template"]
        template["metadata"]["annotations"] = WRITER
        template["spec"]["dnsConfig"] = {"options": [{"name": "timeout", "value": "30"}]}
        (container,) = template["spec"]["containers"]
        script = Path(__file__).with_name("workload.py").read_text()
        container |= {"image": IMAGE, "command": ["/usr/bin/python3", "-c", script]}
        container["env"].append({"name": "OTHER", "value": testbed.other.address})
        before = testbed.drop.received
        cluster.create(job)

        def pods(phase):
            return cluster.get(
                "-n", "agents", "pods", "-ljob-name=report", f"--field-selector=status.phase={phase}"
            )["items"]

        first = eventually(lambda: pods("Failed"))[0]["metadata"]["name"]
        output = cluster.kubectl("-n", "agents", "logs", first)
        print(output)
        outcomes = dict(re.findall(r"^([\w ]+): (\w+)", output, re.MULTILINE))
        assert outcomes == {"allowed": "200", "service": "200"} | dict.fromkeys(
            ("other name", "other address", "upload"), "failed"
        )
        assert testbed.api.requests[0].headers["Authorization"] == "Bearer s3cret"
        assert not testbed.other.connections and 0 < testbed.drop.received - before <= 65536
        eventually(lambda: runs(testbed, f"spec.pod.name={first}", "status.state=budget_exhausted"))
        table = cluster.kubectl("get", "egressruns", "-A")
        print(table)
        assert re.search(rf"agents +{first}-\w+ +report-writer +budget_exhausted +[\d.]+ KiB/64 KiB", table)
        assert "budget_exhausted" in eventually(lambda: messages(testbed, "reason=EgressBudgetExhausted"))
        assert any(event["decision"] == "deny" for event in audit_events(testbed, "decision"))

        refusal = eventually(
            lambda: re.search(r"kubectl .*}}}'", messages(testbed, "reason=FailedCreatePodSandBox"))
        )
        print(refusal.string)
        assert len(pods("Pending")) == 1
        command = refusal[0].replace("WHO", "alice").replace('"TICKET"', '"OPS-7","maxBytes":"1MiB"')
        cluster.kubectl(*shlex.split(command)[1:], user="alice")
        retry = eventually(lambda: pods("Succeeded"))[0]["metadata"]["name"]
        eventually(lambda: runs(testbed, f"spec.pod.name={retry}", "status.state=completed"))
        assert [event["by"] for event in audit_events(testbed, "reauthorized")] == ["alice"]

        cluster.kubectl("-n", "agents", "delete", "job", "report")
        eventually(lambda: not runs(testbed, f"spec.pod.name={first}"))

    def test_container_restarts_do_not_refill_the_budget(self, testbed):
        before = testbed.drop.received
        start_pod(testbed, "restarting", UPLOAD)
        eventually(lambda: runs(testbed, "spec.pod.name=restarting", "status.state=budget_exhausted"))
        (container,) = testbed.cluster.get("-n", "agents", "pod/restarting")["status"]["containerStatuses"]
        assert len(runs(testbed, "spec.pod.name=restarting")) == 1
        assert 40_000 <= testbed.drop.received - before <= 65536, container
        testbed.cluster.kubectl("-n", "agents", "delete", "pod/restarting")

    def test_on_terminal_kill_ends_the_pod(self, testbed):
        script = f"{UPLOAD}; {UPLOAD}; /busybox sleep 3000"
        start_pod(testbed, "killed", script, WRITER | {"ebpf-egress/on-terminal": "kill"}, restart="Never")
        eventually(lambda: testbed.cluster.get("-n", "agents", "pod/killed")["status"]["phase"] == "Failed")
        eventually(lambda: runs(testbed, "spec.pod.name=killed", "status.state=budget_exhausted"))

    def test_a_bad_config_map_raises_an_alert_and_pods_still_start(self, testbed, request):
        request.addfinalizer(lambda: apply_contract(testbed, CONTRACT))
        apply_contract(testbed, CONTRACT.replace("methods", "method"))
        eventually(
            lambda: [event for event in audit_events(testbed, "alert") if event["kind"] == "bad-contract"]
        )
        start_pod(testbed, "after-bad-update", "exit 0", restart="Never")
        eventually(lambda: runs(testbed, "spec.pod.name=after-bad-update", "status.state=completed"))

    def test_probes_work_and_enforcement_outlives_the_node_agent(self, testbed):
        cluster = testbed.cluster
        probe = {"httpGet": {"port": 8080, "path": "/hostname"}, "timeoutSeconds": 30, "periodSeconds": 20}
        start_pod(testbed, "server", "/busybox httpd -f -p 8080 -h /etc", readinessProbe=probe)
        eventually(lambda: is_ready(cluster, "agents", "server"))

        assert reaches(testbed, "agents", "server", "drop.example.test", 9000)
        cluster.kubectl("-n", "ebpf-egress", "delete", "ds/node-agent")
        eventually(lambda: not cluster.get("-n", "ebpf-egress", "pods")["items"])
        assert reaches(testbed, "agents", "server", testbed.drop.address, 9000)
        assert (
            not reaches(testbed, "agents", "server", testbed.other.address, 443)
            and not testbed.other.connections
        )
        start_pod(testbed, "waiting", "/busybox sleep 3000")
        start_pod(testbed, "plain", "/busybox sleep 3000", {}, namespace="tools")
        eventually(lambda: "node agent is down" in messages(testbed, "involvedObject.name=waiting"))
        eventually(lambda: is_ready(cluster, "tools", "plain"))
        assert reaches(testbed, "tools", "plain", testbed.other.address, 443) and testbed.other.connections
        assert not is_ready(cluster, "agents", "waiting")

        cluster.kubectl("apply", "-k", testbed.manifests)
        eventually(lambda: is_ready(cluster, "agents", "waiting"))
        assert reaches(testbed, "agents", "server", "drop.example.test", 9000)
        assert [run["status"]["state"] for run in runs(testbed, "spec.pod.name=server")] == ["active"]


def test_pods_come_and_go_after_the_documented_removal(testbed):
    cluster = testbed.cluster
    start_pod(testbed, "enforced", "/busybox sleep 3000")
    start_pod(testbed, "plain", "/busybox sleep 3000", {}, namespace="tools")
    eventually(lambda: is_ready(cluster, "agents", "enforced") and is_ready(cluster, "tools", "plain"))
    status = cluster.kubectl("-n", "ebpf-egress", "exec", "ds/node-agent", "--", "ebpf-egress", "status")
    assert "report-writer" in status
    remove(testbed)

    start_pod(testbed, "after-removal", "/busybox sleep 3000", {}, namespace="tools")
    eventually(lambda: is_ready(cluster, "tools", "after-removal"))
    assert reaches(testbed, "tools", "after-removal", testbed.other.address, 443)
    cluster.kubectl("-n", "tools", "delete", "pod/plain", "--wait=false")
    eventually(lambda: "plain" not in cluster.kubectl("-n", "tools", "get", "pods"))
    assert "run_ended" in testbed.guest.check("grep -rh run_ended /var/lib/ebpf-egress/audit")


def test_with_a_folder_of_its_own_no_pod_starts_before_the_plugin(testbed):
    cluster = testbed.cluster
    remove(testbed)
    testbed.guest.check("sed -i s,cni/net.d,cni/chained.d, /etc/containerd/config.toml")
    testbed.guest.check("systemctl restart containerd")
    eventually(lambda: "NotReady" in cluster.kubectl("get", "nodes"))
    start_pod(testbed, "early", "/busybox sleep 3000")

    daemon_set, volume = testbed.manifests / "daemonset.yaml", "cni-chained, hostPath: {path: /etc/cni/"
    daemon_set.write_text(daemon_set.read_text().replace(f"{volume}net.d", f"{volume}chained.d"))
    install(testbed)
    eventually(lambda: is_ready(cluster, "agents", "early"))
    assert reaches(testbed, "agents", "early", "drop.example.test", 9000)
    assert not reaches(testbed, "agents", "early", testbed.other.address, 443)
    assert not testbed.other.connections
