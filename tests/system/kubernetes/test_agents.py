"""Node agents run with the shipped RBAC, a real API server, the real gate and real traffic."""

import json
import shlex
import socket

import pytest

from ebpf_egress.lab.origins import TcpOrigin, sink
from tests.system.kubernetes.control_plane import eventually
from tests.system.kubernetes.fleet import CONTRACT, GATEWAY, WRITER, Refused

CLUSTER_IP = """
table ip services {
    chain prerouting { type nat hook prerouting priority dstnat; ip daddr 10.96.0.7 dnat to %s; }
}
"""


def name_of(run):
    return run["metadata"]["name"]


def bytes_out(run):
    return run["status"]["budget"]["bytesOut"]


def test_a_pod_is_enforced_from_set_up_to_tear_down(node, namespace):
    lab, world = node.lab, node.lab.world
    api, other = world.https("api.example.test"), world.sink("other.example.test", 9000)
    search = world.sink(None, 9200)
    world.dns.set("search.tools.svc.cluster.local", "10.96.0.7")
    lab.run("nft", "-f-", input=CLUSTER_IP % search.address, check=True)
    pod = namespace.pod()
    volume = node.volume(pod, "ebpf-egress")
    bystander = lab.write("bystander", "untouched")
    (volume / "ca.pem").symlink_to(bystander)
    sandbox, plain = node.start(pod), node.start(namespace.pod({}))

    assert sandbox.send(1000) and node.drop.received == 1000
    assert not sandbox.send(10, "other.example.test") and not sandbox.send(10, other.address)
    assert not other.connections and "other.example.test" not in world.dns.names
    assert plain.send(10, other.address)

    assert sandbox.send(500, "search.tools", 9200) and search.received == 500
    assert not sandbox.send(10, search.address, 9200)

    fetched = sandbox.run("curl", "-sSf", "--cacert", volume / "ca.pem", "https://api.example.test/v1/7")
    assert (fetched.stdout, fetched.stderr) == ("ok\n", "")
    assert api.requests[0].headers["Authorization"] == "Bearer s3cret"
    assert bystander.read_text() == "untouched"

    probed, unlisted = (TcpOrigin(sandbox.listen("0.0.0.0", port), sink) for port in (8080, 8081))
    lab.connect(sandbox.address, 8080).close()
    assert eventually(lambda: probed.connections)[0].peer == GATEWAY
    for caller, port in ((lab, 8081), (world, 8080)):
        with pytest.raises((socket.timeout, ConnectionError)):
            caller.connect(sandbox.address, port, timeout=0.3)
    assert len(probed.connections) == 1 and not unlisted.connections
    probed.close(), unlisted.close()

    eventually(lambda: bytes_out(namespace.run_of(pod, "active"))["used"] > 1500)
    sandbox.stop()
    run = namespace.run_of(pod, "completed")
    assert namespace.runs() == [run] and run["status"]["denials"] >= 3
    assert run["metadata"]["ownerReferences"][0]["uid"] == pod["metadata"]["uid"]
    assert f"EBPF_EGRESS_RUN_ID={name_of(run)}\n" in (volume / "env").read_text()
    assert [event["reason"] for event in eventually(lambda: namespace.events_of(pod))] == ["EgressCompleted"]
    assert lab.wait_event(event="run_ended")["sandbox"]["pod"] == pod["metadata"]["name"]
    eventually(lambda: not lab.status(name_of(run))["attached"])


def test_a_pods_host_aliases_count_only_within_networks(node, namespace):
    lab, name = node.lab, "search.tools.svc.cluster.local"
    inside, outside = lab.world.sink(None, 9200), lab.world.sink(None, 9200)
    lab.run("nft", "-f-", input=CLUSTER_IP % inside.address, check=True)
    aliases = [{"ip": address, "hostnames": [name]} for address in ("10.96.0.7", outside.address)]
    sandbox = node.start(namespace.pod(hostAliases=aliases))
    assert sandbox.send(500, "10.96.0.7", 9200) and inside.received == 500
    assert not sandbox.send(10, outside.address, 9200) and not outside.connections
    assert name not in lab.world.dns.names


def test_a_jobs_retry_waits_on_any_node_for_one_reauthorization(cluster, make_node, namespace):
    one, two = make_node(), make_node()
    job = namespace.job()
    first, retry, third = (namespace.pod(job=job) for _ in range(3))
    sandbox = one.start(first)
    namespace.run_of(first, "active")

    one.api_reachable = False
    sandbox.exhaust()
    sandbox.stop()
    namespace.set_phase(first, "Failed")
    with pytest.raises(Refused, match=f"{one.name} has not yet reported"):
        two.start(retry)
    one.api_reachable = True
    exhausted = namespace.run_of(first, "budget_exhausted")
    assert one.drop.received <= 65536 == bytes_out(exhausted)["limit"]
    for node in (one, two):
        with pytest.raises(Refused, match=f"must reauthorize.*patch egressrun {name_of(exhausted)}"):
            node.start(retry)
    unrelated = namespace.pod(job=namespace.job())
    assert two.start(unrelated).send(10)

    notifications = one.lab.dir / "notifications"
    eventually(lambda: notifications.exists() and '"reauthorize":' in notifications.read_text())
    notices = map(json.loads, notifications.read_text().splitlines())  # The alert at 80% may come first.
    notice = next(notice for notice in notices if notice["event"] == "run_ended")
    (command,) = (value for value in notice.values() if str(value).startswith("kubectl "))
    assert command in eventually(lambda: namespace.events_of(first))[0]["message"]
    command = command.replace("WHO", "alice").replace('"TICKET"', '"OPS-7","maxBytes":"1MiB"')
    cluster.kubectl(*shlex.split(command)[1:], user="alice")

    assert two.start(retry).send(200_000)
    successor = namespace.run_of(retry, "active")
    assert (successor["spec"]["node"], successor["spec"]["parent"]) == (two.name, name_of(exhausted))
    logged = two.lab.wait_event(event="reauthorized", run_id=name_of(successor))
    assert (logged["by"], logged["ticket"], logged["parent"]) == ("alice", "OPS-7", name_of(exhausted))
    one.start(third)
    assert bytes_out(namespace.run_of(third, "active"))["limit"] == 65536

    table = cluster.kubectl("get", "egressruns", "-A", "-o", "wide").splitlines()
    (row,) = (line for line in table if line.split()[1] == name_of(exhausted))
    assert all(cell in row for cell in (namespace.name, "budget_exhausted", "/64 KiB", "1/5", one.name))


def test_a_lost_node_holds_a_job_only_until_it_is_deleted(cluster, make_node, namespace):
    lost, survivor = make_node(), make_node()
    job = namespace.job()
    first, parallel, retry = (namespace.pod(job=job) for _ in range(3))
    lost.start(first)
    survivor.start(parallel)
    lost.kill_agent()
    namespace.set_phase(first, "Failed")
    with pytest.raises(Refused, match="has not yet reported"):
        survivor.start(retry)
    cluster.kubectl("delete", "node", lost.name)
    assert survivor.start(retry).send(10)


def test_an_api_outage_loses_no_terminal_event(cluster, make_node, namespace):
    one, two = make_node(), make_node()
    spent, done, revoked, late = (namespace.pod() for _ in range(4))
    spending, finishing, _ = one.start(spent), two.start(done), two.start(revoked)
    to_revoke = name_of(namespace.run_of(revoked, "active"))

    cluster.stop("kube-apiserver")
    try:
        one.kill_agent()
        assert spending.send(100) and finishing.send(100)
        spending.exhaust()
        spending.stop()
        finishing.stop()
        two.lab.egress("revoke", to_revoke, check=True)
        with pytest.raises(Refused, match="API server"):
            two.start(late)
        eventually(lambda: "run states: the API server" in two.agent_log.read_text())
        two.kill_agent()
        one.lab.wait_event(event="run_ended")
        one.lab.stop_daemon()
        one.start_agent(), two.start_agent()
    finally:
        cluster.start_api_server()

    ends = (
        (spent, "budget_exhausted", "EgressBudgetExhausted"),
        (done, "completed", "EgressCompleted"),
        (revoked, "revoked", "EgressRevoked"),
    )
    for pod, state, reason in ends:
        assert namespace.run_of(pod, state)["status"]["agent"] == "writer"
        assert [event["reason"] for event in eventually(lambda pod=pod: namespace.events_of(pod))] == [reason]
    assert two.start(late).send(10)


def test_a_new_sandbox_of_the_same_pod_does_not_refill_the_budget(node, namespace):
    pod = namespace.pod()
    sandbox = node.start(pod)
    assert sandbox.send(40_000)
    sandbox.stop()
    used = bytes_out(namespace.run_of(pod, "completed"))["used"]
    sandbox = node.start(pod)
    assert bytes_out(namespace.run_of(pod, "active"))["limit"] == 65536 - used
    assert not sandbox.send(40_000)
    sandbox.stop()
    with pytest.raises(Refused, match="must reauthorize"):
        node.start(pod)
    namespace.reauthorize(namespace.run_of(pod, "budget_exhausted"))
    assert node.start(pod).send(40_000)


def test_a_new_sandbox_gets_only_the_names_that_are_left(make_node, namespace):
    node = make_node(contracts={"writer.yaml": CONTRACT.replace("drop.example.test:", "*.example.test:")})
    for name in "abc":
        node.lab.world.place(f"{name}.example.test", node.drop.address)
    sandbox = node.start(pod := namespace.pod(WRITER | {"ebpf-egress/max-names": "2"}))
    assert sandbox.send(1, "a.example.test.")
    sandbox.stop()
    sandbox = node.start(pod)
    assert sandbox.send(1, "b.example.test.") and not sandbox.send(1, "c.example.test.")
    names = namespace.run_of(pod, "budget_exhausted")["status"]["budget"]["names"]
    assert (names["used"], names["limit"]) == (1, 1)


def test_the_pods_of_a_job_with_a_manual_selector_run_side_by_side_and_share_its_hold(node, namespace):
    job = namespace.job()
    first, beside, retry = (namespace.pod(job=job, labels={"app": "own"}) for _ in range(3))
    sandbox = node.start(first)
    assert node.start(beside).send(10)
    sandbox.exhaust()
    namespace.run_of(first, "budget_exhausted")
    with pytest.raises(Refused, match="must reauthorize"):
        node.start(retry)


def test_a_frozen_pod_is_reauthorized_in_place(node, namespace):
    pod = namespace.pod(WRITER | {"ebpf-egress/on-terminal": "freeze"})
    with pytest.raises(Refused, match="need the pod's cgroup2 folder"):
        node.start(pod)
    cgroup = (
        node.lab.site.cgroup
        / "kubepods.slice"
        / f"kubepods-pod{pod['metadata']['uid'].replace('-', '_')}.slice"
    )
    cgroup.mkdir(parents=True)
    sandbox = node.start(pod)
    sandbox.exhaust()
    run = namespace.run_of(pod, "budget_exhausted")
    eventually(lambda: (cgroup / "cgroup.freeze").read_text() == "1\n")

    namespace.reauthorize(run, maxBytes="plenty")
    eventually(lambda: [e for e in namespace.events_of(pod) if "plenty" in e["message"]])
    assert not sandbox.send(10)
    namespace.reauthorize(run, maxBytes="100KiB")
    assert bytes_out(namespace.run_of(pod, "active"))["limit"] == 102400
    assert (cgroup / "cgroup.freeze").read_text() == "0\n" and sandbox.send(80_000)

    sandbox.exhaust()
    second = name_of(eventually(lambda: [r for r in namespace.runs() if "parent" in r["spec"]])[0])
    node.lab.egress("reauthorize", second, "--by=bob", "--ticket=OPS-2", "--id=By_Hand", check=True)
    assert eventually(lambda: [r for r in namespace.runs() if r["spec"].get("parent") == second])
    assert sandbox.send(10)


def test_a_bad_update_keeps_the_last_good_contract_and_alerts(node, namespace):
    node.lab.write("contracts/writer.yaml", CONTRACT.replace("methods:", "method:"))
    alert = node.lab.wait_event(event="alert", kind="bad-contract")
    assert "writer.yaml:6" in alert["message"] and "last good version" in alert["message"]
    node.kill_agent()
    node.start_agent()
    assert node.start(namespace.pod()).send(10)

    kept = node.lab.state_dir / "kubernetes/contracts/writer.yaml"
    node.lab.write("contracts/writer.yaml", CONTRACT.replace(":9000", ":9001"))
    eventually(lambda: ":9001" in kept.read_text())
    assert not node.start(namespace.pod()).send(10)
    (node.lab.contracts_dir / "writer.yaml").unlink()
    eventually(lambda: not kept.exists())
    with pytest.raises(Refused, match='unknown contract "writer"'):
        node.start(namespace.pod())


def test_the_agent_refuses_what_admission_let_by(node, namespace):
    cases = {
        "max-bytes": ("1GiB", "64 ?KiB"),
        "max-byte": ("1KiB", 'did you mean "ebpf-egress/max-bytes"'),
        "id": ("Run_7", "lower-case letters"),
    }
    for key, (value, refusal) in cases.items():
        with pytest.raises(Refused, match=refusal):
            node.start(namespace.pod(WRITER | {f"ebpf-egress/{key}": value}))
    named = WRITER | {"ebpf-egress/id": "run-7"}
    node.start(namespace.pod(named))
    with pytest.raises(Refused, match="run-7 is used already"):
        node.start(namespace.pod(named))
    pod = namespace.pod()
    namespace.kubectl("annotate", "--overwrite", "namespace", namespace.name, "ebpf-egress/contracts=reader")
    with pytest.raises(Refused, match='contract "writer" is not listed'):
        node.start(pod)
    assert [name_of(run) for run in namespace.runs()] == ["run-7"]


def test_a_named_task_outlives_its_pods_and_the_sweep_finds_an_unenforced_pod(make_node, namespace):
    node = make_node(sweep_interval=0.5)
    task = WRITER | {"ebpf-egress/task": "close, books=Q3"}
    fine, spent, missed = (
        namespace.pod(annotations, nodeName=node.name) for annotations in (task, task, WRITER)
    )
    node.start(fine).stop()
    sandbox = node.start(spent)
    sandbox.exhaust()
    sandbox.stop()
    held = namespace.run_of(spent, "budget_exhausted")
    namespace.kubectl("delete", "pods", "--force", fine["metadata"]["name"], spent["metadata"]["name"])
    eventually(lambda: not list((node.lab.state_dir / "kubernetes/runs").iterdir()))
    assert namespace.runs() == [held] and "ownerReferences" not in held["metadata"]
    with pytest.raises(Refused, match="must reauthorize"):
        node.start(namespace.pod(task))

    namespace.set_phase(missed, "Running")
    assert (
        missed["metadata"]["name"] in node.lab.wait_event(event="alert", kind="pod-not-enforced")["message"]
    )
    assert eventually(lambda: namespace.events_of(missed))[0]["reason"] == "EgressNotEnforced"


def test_use_is_written_at_a_limited_rate_and_an_end_at_once(make_node, namespace):
    node = make_node(status_interval=600)
    pod = namespace.pod()
    sandbox = node.start(pod)
    first = namespace.run_of(pod, "active")
    for _ in range(10):
        assert sandbox.send(100)
    marker = namespace.pod()
    node.start(marker)
    namespace.run_of(marker, "active")
    assert namespace.run_of(pod, "active") == first
    namespace.kubectl("delete", "egressrun", name_of(first))
    sandbox.exhaust()
    assert bytes_out(namespace.run_of(pod, "budget_exhausted"))["used"] >= 1000
