"""Inside a sandbox, whatever needs the node says so and changes nothing, and the rest works."""

import json
import os
import stat
import sys

import pytest

from ebpf_egress.cli.main import COMMANDS
from tests.support.cgroup_root import in_cgroup_namespace, make_cgroup
from tests.support.contracts import contract_flags
from tests.support.paths import REPOSITORY
from tests.support.released import OLD
from tests.system.launcher import inside
from tests.system.launcher.helpers import run, run_words

NEED_THE_NODE = [
    *("status", "log", "log verify", "daemon", "ca", "doctor", "uninstall", "demo"),
    *(f"{name} r" for name in ("wait", "finish", "revoke", "detach", "reconcile", "report", "bundle")),
    *("pending", "key", "reach a.test", "credential set a", "open --allow a.test"),
    *("approve d-1 --by dana --ticket OPS-1", "reject d-1 --by dana"),
    "attach --interface lo --allow a.test",
    "narrow r --drop a",
    "widen r --allow a.test --by dana --ticket OPS-1",
    "reauthorize r --by dana --ticket OPS-1",
    "propose --agent a",
    "explain --run r https://a.test/",
]
OFFLINE = [
    "validate own.yaml",
    "explain -c own.yaml https://a.test/",
    "diff own.yaml own.yaml",
    "log --dir scratch",
    "presets",
    "init scratch --preset anthropic,credential=key",
]
OWN_CONTRACT = "version: 1\nagent: a\nrules:\n  - {id: a, destination: a.test}\n"


@pytest.fixture
def lab(lab):
    """The default state_dir is in a private /var/lib, and `other.yaml` names a node that has never run."""
    lab.run("mount", "-t", "tmpfs", "none", "/var/lib", check=True)
    lab.write("other.yaml", f"state_dir: /var/lib/other\ncgroup_parent: {lab.cgroup_parent}\n")
    lab.write("own.yaml", OWN_CONTRACT)
    expose_checkout(lab)
    return lab


def expose_checkout(lab):
    """The command of a `run` cannot enter another user's private home, so the node gets an open one."""
    for folder in reversed(REPOSITORY.parents):
        if folder.stat().st_uid and not folder.stat().st_mode & stat.S_IXOTH:
            (staged := lab.dir / "home").mkdir()
            lab.run("mount", "--rbind", folder, staged, check=True)
            lab.run("mount", "-t", "tmpfs", "-o", "mode=755", "none", folder, check=True)
            lab.run(
                "mount", "--mkdir", "--rbind", staged / REPOSITORY.relative_to(folder), REPOSITORY, check=True
            )
            lab.run("umount", "--lazy", staged, check=True)
            return


def attached(lab):
    cgroup = lab.cgroup()
    lab.egress("attach", "--cgroup", cgroup, "--allow", "a.test", "--id", "job", check=True)
    return cgroup


def under_run(lab):
    return lambda *words: run(lab, "env", "-u", "EBPF_EGRESS_BROKER", *words, user="root")


def below_an_attached_cgroup(lab):
    cgroup = make_cgroup(attached(lab) / "below")
    return lambda *words: lab.run(*words, cgroup=cgroup)


def in_an_attached_container(lab):
    cgroup = attached(lab)
    other_node = {"EBPF_EGRESS_CONFIG": "other.yaml"}
    return lambda *words: lab.run(*in_cgroup_namespace(*words), cgroup=cgroup, env=other_node)


def in_a_guest(lab):
    guest = lab.guest()
    lab.egress("attach", "--interface", guest.interface, "--allow", "a.test", check=True)
    variables = {"EBPF_EGRESS_BROKER": "http://192.0.0.8", "EBPF_EGRESS_CONFIG": "other.yaml"}
    return lambda *words: guest.run(*words, env=variables)


@pytest.mark.parametrize("kind", [under_run, below_an_attached_cgroup, in_an_attached_container, in_a_guest])
def test_each_command_says_why_or_works_offline(lab, kind):
    run_inside = kind(lab)
    done = run_inside(sys.executable, "-P", inside.__file__, *NEED_THE_NODE, *OFFLINE)
    assert done.returncode == 0, done.stderr
    for name, (status, said) in json.loads(done.stdout).items():
        expected = (0, False) if name in OFFLINE else (1, True)
        assert (status, "is inside a sandbox" in said) == expected, (name, said)

    earlier = lab.write("scratch/result.json", "earlier")
    done = run_inside(*lab.program, *run_words("echo", "started", flags=("--result-file", earlier)))
    assert (done.returncode, done.stdout, earlier.read_text()) == (125, "", "earlier")
    assert "is inside a sandbox" in done.stderr
    assert os.listdir(lab.inside("/var/lib")) == []
    assert lab.events(decision="deny") == []


def test_no_command_is_left_out():
    tried = {line.split()[0] for line in (*NEED_THE_NODE, *OFFLINE)}
    assert COMMANDS.keys() - tried == {"run", "import", "oci", "kubernetes"}


def test_a_command_that_was_refused_can_still_narrow_its_run(lab):
    flags = contract_flags(lab, {"id": "a", "destination": "a.test"})
    script = '"$@" run --allow a.test -- true; "$@" narrow --drop a'
    done = run(lab, "sh", "-c", script, "sh", *lab.program, flags=flags, user="root")
    assert (done.returncode, "is inside a sandbox" in done.stderr) == (0, True), done.stderr
    assert lab.events(event="narrowed")


def test_a_sandbox_cannot_start_the_daemon(node):
    cgroup = attached(node)
    node.kill_daemon()
    assert "is inside a sandbox" in node.egress("revoke", "job", cgroup=cgroup).stderr
    assert node.daemon_pid() is None


@pytest.mark.parametrize("rolled_back", [False, True])
def test_a_cgroup_that_was_detached_is_no_sandbox(node, rolled_back):
    cgroup = attached(node)
    if rolled_back:
        node.stop_daemon()
        OLD.start_daemon(node)
    for action in ("finish", "detach"):
        node.egress(action, "job", check=True)
    node.egress("status", cgroup=cgroup, check=True)
    assert bool(os.listxattr(cgroup)) == rolled_back


def test_an_orchestrator_may_have_a_sandboxs_variables(node):
    node.egress("status", env={"EBPF_EGRESS_BROKER": "http://192.0.0.8"}, check=True)
