"""A task's hold across the fleet, on a real API server."""

import pytest

from ebpf_egress.lab import wait_for
from tests.system.kubernetes.fleet import Refused


def test_a_job_stays_held_when_its_reauthorized_run_is_revoked(make_node, namespace):
    node, job = make_node(), namespace.job()
    first, second, third = (namespace.pod(job=job) for _ in range(3))
    sandbox = node.start(first)
    sandbox.exhaust()
    exhausted = namespace.run_of(first, "budget_exhausted")
    sandbox.stop()
    wait_for(lambda: not node.lab.status(exhausted["metadata"]["name"])["attached"], "its sandbox to go")
    namespace.reauthorize(exhausted)
    node.start(second)
    name = namespace.run_of(second, "active")["metadata"]["name"]
    node.lab.egress("revoke", name, check=True)
    namespace.run_of(second, "revoked")

    with pytest.raises(Refused, match=f"must reauthorize.*patch egressrun {name}"):
        node.start(third)
