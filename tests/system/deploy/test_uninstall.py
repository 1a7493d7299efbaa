import json

import pytest


def pins(lab):
    return lab.run("sh", "-c", 'find /sys/fs/bpf "$0" -name sandboxes', lab.state_dir).stdout.split()


@pytest.mark.parametrize("daemon", ["up", "killed"])
def test_active_runs_stop_it_unless_it_is_forced(node, world, daemon):
    unlisted, cgroup = world.http(None), node.cgroup()
    node.egress("attach", "--cgroup", cgroup, "--allow", "api.test", "--id", "job", check=True)
    if daemon == "killed":
        node.kill_daemon()

    refused = node.egress("uninstall")
    assert refused.returncode == 1 and "job" in refused.stderr and "--force" in refused.stderr
    assert node.run("curl", unlisted.address, cgroup=cgroup).returncode == 7
    assert pins(node)

    done = node.egress("uninstall", "--force", "--json", check=True)
    assert json.loads(done.stdout) == {"revoked": ["job"], "detached": ["job"]}
    assert node.run("curl", "-sS", unlisted.address, cgroup=cgroup).stdout == "ok\n"
    assert pins(node) == []
    assert node.daemon_pid() is None
    (ended,) = node.events(event="run_ended")
    assert (ended["state"], ended["reason"]) == ("revoked", "uninstalled")


def test_a_node_that_never_ran_is_left_alone(lab):
    assert lab.egress("uninstall").returncode == 0
    assert not lab.state_dir.exists()
