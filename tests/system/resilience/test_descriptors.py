"""A daemon admits only as many runs as it can serve, and can restart with all of them."""

import pytest

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.lab import wait_for
from tests.support.agent import refused
from tests.support.internals import call_daemon, out_of_descriptors
from tests.support.sandboxes import BehindVeth, InCgroup
from tests.system.resilience.helpers import all_paths_work, three_paths


def limit_descriptors(lab, program, count):
    """As under the shipped systemd unit, the daemon cannot raise its own hard limit."""
    lab.program = ["prlimit", f"--nofile={count}", "setpriv", "--bounding-set=-sys_resource", *program]


def test_a_daemon_restarts_with_all_the_runs_that_it_admitted(lab, origins):
    program = lab.program
    limit_descriptors(lab, program, 1024)
    lab.start_daemon()
    agents = [kind(lab, *three_paths(lab)) for kind in (InCgroup, BehindVeth)]
    with pytest.raises(CannotEnforce, match="may open 1024 file descriptors"):
        for _ in range(1024):
            call_daemon(lab, "attach", flags={"allow": ["a.test"]}, cgroup=str(lab.cgroup()))
    admitted = len(lab.status()["runs"])
    assert admitted >= 150

    for end in (lab.kill_daemon, lab.stop_daemon):
        end()
        lab.start_daemon()
        assert lab.status()["node"]["runs"] == {"active": admitted}
        assert all(map(all_paths_work, agents))

    lab.stop_daemon()
    limit_descriptors(lab, program, 512)
    done = lab.egress("daemon")
    assert (done.returncode, "raise LimitNOFILE" in done.stderr) == (1, True), done.stderr
    assert not agents[0].reaches(origins.portal.address, 7)


def test_what_was_refused_without_descriptors_does_not_leave_after_detach(node, world, origins):
    """A cgroup hook can only drop, so TCP keeps trying until the daemon destroys the socket."""
    agent = InCgroup(node, *three_paths(node, budget={"bytes_out": 1000}))
    flow = agent.connect("db.test", 7)
    node.wait_event(layer="connect", decision="allow")
    with out_of_descriptors(node):
        agent.send(flow, "x" * 2000)
    assert agent.exit_status() == 123
    wait_for(lambda: node.status()["node"]["healthy"], "the daemon to recover")
    node.egress("detach", agent.id, check=True)
    assert refused(agent.attempt("exchange", flow, timeout=30))
    assert origins.db.received == 0
