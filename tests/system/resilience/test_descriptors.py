"""A daemon admits only as many runs as it can serve, and can restart with all of them."""

import pytest

from ebpf_egress.errors import CannotEnforce
from tests.support.internals import call_daemon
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
    refused = lab.egress("daemon")
    assert (refused.returncode, "raise LimitNOFILE" in refused.stderr) == (1, True), refused.stderr
    assert not agents[0].reaches(origins.portal.address, 7)
