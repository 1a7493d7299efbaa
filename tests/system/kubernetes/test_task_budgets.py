"""A task's budget follows its pods from node to node, on a real API server."""

import pytest

from tests.system.kubernetes.control_plane import eventually
from tests.system.kubernetes.fleet import CONTRACT, WRITER, Refused

PER_TASK = CONTRACT.replace("destinations: 5", "destinations: 1, per: task")


@pytest.fixture
def nodes(make_node):
    made = [make_node(), make_node()]
    for node in made:
        node.kill_agent()
        node.lab.write("contracts/writer.yaml", PER_TASK)
        node.start_agent()
    return made


def test_retries_get_what_is_left_on_any_node_and_parallel_pods_share_or_wait(nodes, namespace):
    here, there = nodes
    job = namespace.job()
    first, beside, second, third, fourth = (namespace.pod(job=job) for _ in range(5))
    with pytest.raises(Refused, match="needs a Job"):
        here.start(namespace.pod())

    sandboxes = [here.start(first), here.start(beside)]
    assert all(sandbox.send(15_000) for sandbox in sandboxes)
    with pytest.raises(Refused, match=f"on node {here.name} has this task's budget"):
        there.start(second)
    for sandbox, pod in zip(sandboxes, (first, beside), strict=True):
        sandbox.stop()
        namespace.run_of(pod, "completed")

    sandbox = there.start(second)
    assert sandbox.send(20_000)  # The one destination has been counted already.
    there.api_reachable = False
    sandbox.stop()
    with pytest.raises(Refused, match=f"on node {there.name} has this task's budget"):
        here.start(third)
    there.api_reachable = True
    namespace.run_of(second, "completed")

    sandbox = here.start(third)
    assert sandbox.send(10_000) and not sandbox.send(10_000)
    exhausted = namespace.run_of(third, "budget_exhausted")
    sandbox.stop()
    here.drop.settle()
    assert 60_000 <= here.drop.received + there.drop.received <= 65_536
    with pytest.raises(Refused, match=f"patch egressrun {exhausted['metadata']['name']}"):
        there.start(fourth)

    namespace.reauthorize(exhausted, maxBytes="100KiB")
    sandbox = there.start(fourth)
    assert sandbox.send(70_000) and there.lab.events(event="reauthorized")
    sandbox.stop()
    namespace.run_of(fourth, "completed")
    sandbox = here.start(last := namespace.pod(job=job))
    assert sandbox.send(30_000) and not sandbox.send(5000)
    namespace.reauthorize(namespace.run_of(last, "budget_exhausted"))
    namespace.run_of(last, "active")
    assert sandbox.send(90_000) and not sandbox.send(20_000)


def test_a_named_task_outlives_its_pods_and_expires_between_them(make_node, namespace):
    node = make_node(sweep_interval=0.5)
    node.kill_agent()
    node.lab.write("contracts/writer.yaml", PER_TASK)
    node.start_agent()
    annotations = WRITER | {"ebpf-egress/task": "nightly"}
    for size in (30_000, 30_000):
        sandbox = node.start(pod := namespace.pod(annotations))
        assert sandbox.send(size)
        sandbox.stop()
        name = namespace.run_of(pod, "completed")["metadata"]["name"]
        namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--force")
        eventually(lambda name=name: not (node.lab.state_dir / f"kubernetes/runs/{name}.json").exists())
    assert not node.start(namespace.pod(annotations)).send(10_000)

    brief = WRITER | {"ebpf-egress/task": "brief", "ebpf-egress/window": "3s"}
    node.start(pod := namespace.pod(brief)).stop()
    ended = eventually(
        lambda: [
            r for r in namespace.runs() if r["spec"]["task"] == "brief" and "task" in r.get("status", {})
        ]
    )
    name = ended[0]["metadata"]["name"]
    eventually(lambda: node.lab.status(name)["task_budget"]["state"] == "expired")
    with pytest.raises(Refused, match=f"patch egressrun {name}"):
        node.start(pod := namespace.pod(brief))
    namespace.reauthorize(ended[0], window="1h")
    assert node.start(pod).send(1000)


def test_a_pod_can_be_within_another_of_its_namespace_and_node(make_node, make_namespace):
    here, there = make_node(), make_node()
    namespace, other = make_namespace(contracts="writer"), make_namespace(contracts="writer")
    parent = here.start(first := namespace.pod(WRITER | {"ebpf-egress/id": "leader"}))
    within = WRITER | {"ebpf-egress/within": "leader"}
    with pytest.raises(Refused, match="not that of a pod in the namespace"):
        here.start(other.pod(within))
    with pytest.raises(Refused, match='no run "leader" on this node'):
        there.start(namespace.pod(within))
    child = here.start(second := namespace.pod(within))
    assert parent.send(40_000) and not child.send(40_000)
    namespace.run_of(second, "budget_exhausted")
    namespace.reauthorize(namespace.run_of(first, "budget_exhausted"))
    namespace.run_of(second, "active")
    assert child.send(40_000)
