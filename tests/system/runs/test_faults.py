"""When a system call of the daemon's fails, nothing opens and no end goes untold."""

import resource
import time

from ebpf_egress.lab import wait_for
from ebpf_egress.node.daemon import TICK_SECONDS
from tests.system.kernel.places import Place


def test_a_daemon_out_of_descriptors_does_not_take_a_link_for_gone(node, world):
    origin = world.tcp(None, 5432)
    place, probe = Place(node, "veth"), [("echoes", "tcp", origin.address, origin.port, ["00"])]
    assert place.do(probe) == [True]
    with place.under(allow=["a.test"]) as run:
        daemon = node.daemon_pid()
        limits = resource.prlimit(daemon, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon, resource.RLIMIT_NOFILE, (0, limits[1]))
        time.sleep(3 * TICK_SECONDS)
        resource.prlimit(daemon, resource.RLIMIT_NOFILE, limits)
        wait_for(lambda: place.ask("status")["node"]["healthy"], "the daemon to recover")
        assert node.status(run)["state"] == "active"
        assert place.do(probe) == [False]


def test_an_end_is_logged_even_if_the_sandbox_cannot_be_killed(node):
    threaded = node.cgroup() / "threads"
    threaded.mkdir()
    (threaded / "cgroup.type").write_text("threaded")  # the kernel refuses cgroup.kill there
    flags = "--id", "r", "--allow", "a.test", "--on-terminal", "kill"
    node.egress("attach", "--cgroup", threaded, *flags, check=True)
    node.egress("revoke", "r", check=True)
    assert node.wait_event(event="run_ended")["state"] == "revoked"
    assert "kill" in node.wait_event(event="alert")["message"]
