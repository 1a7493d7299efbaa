"""When a system call of the daemon's fails, nothing opens and no end goes untold."""

from ebpf_egress.lab import wait_for
from tests.support.internals import call_daemon, out_of_descriptors
from tests.support.sandboxes import BehindVeth


def test_a_daemon_out_of_descriptors_does_not_take_a_link_for_gone(node, world):
    origin = world.tcp(None, 5432)
    agent = BehindVeth(node)
    assert agent.reaches(origin.address, origin.port)
    with agent.under(allow=["a.test"]):
        with out_of_descriptors(node):
            pass
        wait_for(lambda: call_daemon(node, "status")["node"]["healthy"], "the daemon to recover")
        assert agent.status()["state"] == "active"
        assert not agent.reaches(origin.address, origin.port)


def test_an_end_is_logged_even_if_the_sandbox_cannot_be_killed(node):
    threaded = node.cgroup() / "threads"
    threaded.mkdir()
    (threaded / "cgroup.type").write_text("threaded")  # the kernel refuses cgroup.kill there
    flags = "--id", "r", "--allow", "a.test", "--on-terminal", "kill"
    node.egress("attach", "--cgroup", threaded, *flags, check=True)
    node.egress("revoke", "r", check=True)
    assert node.wait_event(event="run_ended")["state"] == "revoked"
    assert "kill" in node.wait_event(event="alert")["message"]
