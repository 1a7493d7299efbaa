"""The image and the chart run under a real kubelet and containerd: `make test-kubernetes`.

The tests share one guest. Each installs the chart as it needs it, and undoes what it did to the node.
"""

import re
import shlex
from pathlib import Path

import pytest

from ebpf_egress.lab import Lab
from tests.system.kubernetes.fleet import GATE
from tests.system.kubernetes.guest_cluster import guest_cluster, is_ready
from tests.system.kubernetes.guest_testbed import CONTRACT, NO_NODE, WRITER, Testbed, eventually, example
from tests.system.kubernetes.installs import IMAGE

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]

UPLOAD = "/busybox head -c 40000 /dev/zero | /busybox nc drop.example.test 9000"
SLEEP = "/busybox sleep 3000"
SILENCE = "no node agent has called"
CHAINED = "/etc/cni/net.d/00-ebpf-egress.conflist"
PLUGIN_ONLY = {"gate": {"enabled": False}, "cni": {"plugin": "install"}}
# As Cilium does, this renames every file but its own, and it writes its own again and again.
REWRITE = """
cd /etc/cni/net.d
for round in $(seq 300); do
    cp /share/10-pods.conflist .new; mv .new 05-other.conflist
    for file in *.conflist; do [ $file = 05-other.conflist ] || mv $file $file.cilium_bak; done
    sleep 2
done
"""


@pytest.fixture(scope="module")
def shared_testbed():
    with Lab() as lab, guest_cluster(lab) as (cluster, guest):
        yield Testbed(lab, cluster, guest)


@pytest.fixture
def testbed(shared_testbed):
    for seen in (
        shared_testbed.api.requests,
        shared_testbed.other.connections,
        shared_testbed.control.connections,
    ):
        seen.clear()
    yield shared_testbed
    print(
        shared_testbed.cluster.kubectl("get", "pods", "-A"), shared_testbed.agent_output("kubernetes")[-2000:]
    )
    shared_testbed.clear()
    assert not shared_testbed.other.connections


def assert_ran_enforced(testbed, job):
    eventually(lambda: testbed.has_ended(job))
    assert "Connection refused" in testbed.output(job) and not testbed.other.connections
    name = testbed.pod(job)["metadata"]["name"]
    (run,) = eventually(lambda: testbed.runs(f"spec.pod.name={name}", "status.state=completed"))
    assert run["status"]["denials"]


def assert_other_pods_start(testbed, job):
    before = len(testbed.control.connections)
    testbed.start_job(job, {})
    eventually(lambda: len(testbed.control.connections) > before)


def test_on_a_node_where_the_agent_has_not_started_yet_a_job_waits(testbed):
    testbed.install(**NO_NODE)
    testbed.guest.check("umount -q /var/lib/ebpf-egress/bpf || true; rm -r /var/lib/ebpf-egress")
    testbed.start_job("early")
    assert_other_pods_start(testbed, "early-plain")
    eventually(lambda: SILENCE in testbed.output("early", GATE))
    assert testbed.pod("early")["status"]["phase"] == "Pending"
    testbed.install()
    assert_ran_enforced(testbed, "early")


def test_a_job_is_enforced_exhausted_held_and_reauthorized(testbed):
    testbed.install()
    cluster, job = testbed.cluster, example("Job")
    template = job["spec"]["template"]
    template["metadata"]["annotations"] = WRITER
    template["spec"]["dnsConfig"] = {"options": [{"name": "timeout", "value": "30"}]}
    (container,) = template["spec"]["containers"]
    script = Path(__file__).with_name("workload.py").read_text()
    container |= {"image": IMAGE, "command": ["/usr/bin/python3", "-c", script]}
    container["env"] = [{"name": "OTHER", "value": testbed.other.address}]
    before = testbed.drop.received
    cluster.create(job)

    def pods(phase):
        selectors = "-ljob-name=report", f"--field-selector=status.phase={phase}"
        return cluster.get("-n", "agents", "pods", *selectors)["items"]

    first = eventually(lambda: pods("Failed"))[0]["metadata"]["name"]
    output = cluster.kubectl("-n", "agents", "logs", first)
    outcomes = dict(re.findall(r"^([\w ]+): (\w+)", output, re.MULTILINE))
    denied = dict.fromkeys(("other name", "other address", "upload"), "failed")
    assert outcomes == {"allowed": "200", "service": "200"} | denied, output
    assert testbed.api.requests[0].headers["Authorization"] == "Bearer s3cret"
    assert 0 < testbed.drop.received - before <= 65536
    eventually(lambda: testbed.runs(f"spec.pod.name={first}", "status.state=budget_exhausted"))
    table = cluster.kubectl("get", "egressruns", "-A")
    assert re.search(rf"agents +{first}-\w+ +report-writer +budget_exhausted +[\d.]+ KiB/64 KiB", table)
    assert "budget_exhausted" in eventually(lambda: testbed.messages("reason=EgressBudgetExhausted"))
    assert any(event["decision"] == "deny" for event in testbed.audit_events("decision"))

    refusal = eventually(lambda: re.search(r"kubectl .*}}}'", testbed.messages("reason=EgressNotStarted")))
    assert len(pods("Pending")) == 1
    command = refusal[0].replace("WHO", "alice").replace('"TICKET"', '"OPS-7","maxBytes":"1MiB"')
    cluster.kubectl(*shlex.split(command)[1:], user="alice")
    retry = eventually(lambda: pods("Succeeded"))[0]["metadata"]["name"]
    eventually(lambda: testbed.runs(f"spec.pod.name={retry}", "status.state=completed"))
    assert [event["by"] for event in testbed.audit_events("reauthorized")] == ["alice"]

    cluster.kubectl("-n", "agents", "delete", "job", "report")
    eventually(lambda: not testbed.runs(f"spec.pod.name={first}"))


def test_jobs_are_enforced_while_another_program_rewrites_the_cni_folder(testbed, request):
    testbed.install()
    (testbed.guest.share / "rewrite.sh").write_text(REWRITE)
    testbed.guest.check("systemd-run --unit rewrite sh /share/rewrite.sh")
    restore = (
        "systemctl stop rewrite; cp /share/10-pods.conflist /etc/cni/net.d; cd /etc/cni/net.d; rm 05-* *_bak"
    )
    request.addfinalizer(lambda: testbed.guest.check(restore))
    eventually(lambda: "cilium_bak" in testbed.guest.check("ls /etc/cni/net.d"))
    for job in ("one", "two"):
        testbed.start_job(job)
    assert_other_pods_start(testbed, "plain")
    for job in ("one", "two"):
        assert_ran_enforced(testbed, job)
    assert "ebpf-egress" not in testbed.guest.check("ls /etc/cni/net.d")
    assert testbed.guest.check("systemctl is-active rewrite").strip() == "active"


def test_container_restarts_do_not_refill_the_budget_and_kill_ends_a_pod(testbed):
    testbed.install()
    before = testbed.drop.received
    testbed.start_pod("restarting", UPLOAD)
    eventually(lambda: testbed.runs("spec.pod.name=restarting", "status.state=budget_exhausted"))
    assert len(testbed.runs("spec.pod.name=restarting")) == 1
    assert 40_000 <= testbed.drop.received - before <= 65536
    testbed.clear()

    killing = WRITER | {"ebpf-egress/on-terminal": "kill"}
    testbed.start_pod("killed", f"{UPLOAD}; {UPLOAD}; {SLEEP}", killing, restart="Never")
    eventually(lambda: testbed.has_ended("killed"))
    eventually(lambda: testbed.runs("spec.pod.name=killed", "status.state=budget_exhausted"))


def test_a_bad_config_map_raises_an_alert_and_pods_still_start(testbed):
    testbed.install()
    testbed.install(contracts={"report-writer.yaml": CONTRACT.replace("methods", "method")})
    eventually(lambda: [event for event in testbed.audit_events("alert") if event["kind"] == "bad-contract"])
    testbed.start_job("after-bad-update")
    assert_ran_enforced(testbed, "after-bad-update")


def test_while_the_agent_is_down_pods_stay_enforced_and_new_sandboxes_wait(testbed):
    testbed.install()
    cluster, other = testbed.cluster, testbed.other.address
    probe = {"httpGet": {"port": 8080, "path": "/hostname"}, "timeoutSeconds": 30, "periodSeconds": 20}
    testbed.start_pod("server", "/busybox httpd -f -p 8080 -h /etc", readinessProbe=probe)
    testbed.start_pod("remade", f"/busybox nc -w 60 {other} 443; {SLEEP}")
    eventually(lambda: is_ready(cluster, "agents", "server") and "refused" in testbed.output("remade"))
    assert testbed.reaches("agents", "server", "drop.example.test", 9000)

    testbed.install(**NO_NODE)
    assert testbed.reaches("agents", "server", testbed.drop.address, 9000)
    assert not testbed.reaches("agents", "server", other, 443)
    testbed.start_job("while-down")
    labels = 'labels."io.kubernetes.pod.name"==remade,labels."io.cri-containerd.kind"==sandbox'
    sandbox = testbed.guest.check(f"ctr -n k8s.io containers list -q {shlex.quote(labels)}").strip()
    testbed.guest.check(f"ctr -n k8s.io tasks kill -s KILL {sandbox}")
    assert_other_pods_start(testbed, "plain")
    eventually(lambda: all(SILENCE in testbed.output(name, GATE) for name in ("while-down", "remade")))
    assert not testbed.has_ended("while-down") and not is_ready(cluster, "agents", "remade")

    testbed.install()
    assert_ran_enforced(testbed, "while-down")
    eventually(lambda: is_ready(cluster, "agents", "remade") and "refused" in testbed.output("remade"))
    assert len(testbed.runs("spec.pod.name=remade")) == 2
    assert testbed.reaches("agents", "server", "drop.example.test", 9000)
    assert [run["status"]["state"] for run in testbed.runs("spec.pod.name=server")] == ["active"]


def test_the_chained_plugin_is_retired_with_pods_running(testbed):
    testbed.install(**PLUGIN_ONLY)
    cluster = testbed.cluster
    testbed.start_pod("old", SLEEP)
    eventually(lambda: is_ready(cluster, "agents", "old"))
    assert "initContainers" not in testbed.pod("old")["spec"]

    testbed.install(cni={"plugin": "retire"})
    testbed.start_pod("new", SLEEP)
    eventually(lambda: is_ready(cluster, "agents", "new"))
    assert testbed.reaches("agents", "old", "drop.example.test", 9000)
    assert not testbed.reaches("agents", "old", testbed.other.address, 443)
    testbed.guest.check(f"test -e {CHAINED}")

    cluster.kubectl("-n", "agents", "delete", "pod/old", "--wait=false")
    eventually(lambda: "ebpf-egress" not in testbed.guest.check("ls /etc/cni/net.d"))
    testbed.start_job("after-retiring")
    assert_ran_enforced(testbed, "after-retiring")
    assert testbed.reaches("agents", "new", "drop.example.test", 9000)
    assert len(testbed.runs("spec.pod.name=new")) == 1


def test_with_a_folder_of_its_own_no_pod_starts_before_the_chained_plugin(testbed, request):
    def read_networks_from(old, new):
        testbed.guest.check(
            f"sed -i s,cni/{old},cni/{new}, /etc/containerd/config.toml; systemctl restart containerd"
        )

    def restore():
        testbed.clear()
        testbed.uninstall()
        read_networks_from("chained.d", "net.d")
        testbed.guest.check("rm -r /etc/cni/chained.d")

    testbed.install(**PLUGIN_ONLY, **NO_NODE)
    request.addfinalizer(restore)
    read_networks_from("net.d", "chained.d")
    eventually(lambda: "NotReady" in testbed.cluster.kubectl("get", "nodes"))
    testbed.start_job("early")
    testbed.install(**PLUGIN_ONLY | {"cni": {"plugin": "install", "chainedDir": "/etc/cni/chained.d"}})
    assert_ran_enforced(testbed, "early")


def test_after_removal_other_pods_start_and_the_log_stays(testbed):
    testbed.install()
    testbed.start_job("last")
    assert_ran_enforced(testbed, "last")
    status = testbed.cluster.kubectl(
        "-n", "ebpf-egress", "exec", "ds/node-agent", "--", "ebpf-egress", "status", "--all"
    )
    assert "report-writer" in status
    testbed.uninstall()
    assert_other_pods_start(testbed, "plain")
    assert "run_ended" in testbed.guest.check("grep -rh run_ended /var/lib/ebpf-egress/audit")
