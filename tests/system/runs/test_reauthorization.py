"""A reauthorization gives a task one budget, and leaves the sandbox's `attach` as it was."""

import pytest

SEND_TOO_MUCH = (
    "/usr/bin/python3",
    "-c",
    ("import socket; s = socket.create_connection(('db.test', 7)); s.sendall(bytes(5000)); s.recv(1)"),
)
POLICY = "--allow", "tcp://db.test:7", "--max-bytes", "1000"
APPROVAL = "--by", "operator", "--ticket", "OPS-1"


def reauthorize(node, run):
    return node.egress("reauthorize", run, *APPROVAL, check=True).stdout.strip()


def retry(node):
    return node.egress("run", "--task", "job", *POLICY, "--", "echo", "started")


@pytest.mark.parametrize("withdrawals", [["revoke"], ["finish"], ["revoke", "revoke"]], ids="-".join)
def test_a_task_stays_held_when_its_reauthorization_is_withdrawn(node, world, withdrawals):
    world.tcp("db.test", 7)
    run = "first"
    assert node.egress("run", "--id", run, "--task", "job", *POLICY, "--", *SEND_TOO_MUCH).returncode == 123
    for command in withdrawals:
        run = reauthorize(node, run)
        node.egress(command, run, check=True)
    node.stop_daemon()

    refused = retry(node)
    assert (refused.returncode, refused.stdout) == (125, "")
    assert f"ebpf-egress reauthorize {run} " in refused.stderr
    reauthorize(node, run)
    assert [retry(node).stdout for _ in range(2)] == ["started\n"] * 2


def test_a_task_stays_held_when_the_run_that_carried_on_is_revoked(node, world):
    world.tcp("db.test", 7)
    cgroup = node.cgroup()
    node.egress("attach", "--cgroup", cgroup, "--id", "first", "--task", "job", *POLICY, check=True)
    node.run(*SEND_TOO_MUCH, cgroup=cgroup)
    assert node.egress("wait", "first").returncode == 123
    node.egress("revoke", reauthorize(node, "first"), check=True)
    assert retry(node).returncode == 125


@pytest.mark.parametrize("named", [(), ("--id", "first")], ids=["unnamed", "named"])
@pytest.mark.parametrize("kind", ["cgroup", "interface"])
def test_the_same_attach_is_harmless_after_reauthorize(node, kind, named):
    sandbox = f"--{kind}", node.cgroup() if kind == "cgroup" else node.guest().interface
    run = node.egress("attach", *sandbox, *named, *POLICY, check=True).stdout.strip()
    for _ in range(2):
        node.egress("revoke", run, check=True)
        run = reauthorize(node, run)
        assert node.egress("attach", *sandbox, *named, *POLICY, check=True).stdout.strip() == run
    assert len(node.events(event="run_started")) == 3
    other = node.egress("attach", *sandbox, *named, "--allow", "other.test")
    assert (other.returncode, f"belongs to run {run}" in other.stderr) == (1, True)
