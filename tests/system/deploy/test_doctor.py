import json
import os

import pytest

from ebpf_egress.cli import checks as doctor
from ebpf_egress.kernel import libbpf

# Attaches one of the node's own programs to a cgroup, as another tool would attach its own.
ATTACH_ALONE = """
import os, sys
from ebpf_egress.kernel import libbpf, mounts, programs
folder, cgroup, flags = sys.argv[1:]
loaded = programs.load(mounts.pin_root(folder))
(program,) = [p for p in loaded.by_name.values() if p.section == "cgroup/connect4"]
libbpf.attach(program.fd, os.open(cgroup, os.O_RDONLY), program.hook, int(flags))
"""


def examine(lab, *prefix, **options):
    done = lab.run(*prefix, *lab.program, "doctor", "--json", **options)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    assert all(check["remedy"] for check in report["checks"] if check["level"] != "ok")
    return {check["name"]: check for check in report["checks"]}


def failed(checks):
    return {name for name, check in checks.items() if check["level"] == "fail"}


def test_a_sound_node_passes_and_is_left_as_it_was(lab, world):
    def traces():
        return lab.run("sh", "-c", "grep bpf /proc/mounts; ls /sys/fs/bpf; ls -A $0", lab.scratch).stdout

    before = traces()
    checks = examine(lab, env={"TMPDIR": str(lab.scratch)})
    assert not failed(checks)
    assert {
        "kernel",
        "btf",
        "cgroup2",
        "bpffs",
        "libbpf",
        "programs",
        "reset",
        "cgroup-hooks",
    } <= checks.keys()
    assert world.dns.names == {doctor.PROBE_NAME}
    assert traces() == before
    assert not lab.state_dir.exists()


def test_each_fault_is_found_with_its_remedy(lab, world):
    lab.configure(upstream_dns=[world.new_address()], programs=lab.write("broken.o", "no object"))
    checks = examine(lab, env={"HTTPS_PROXY": "http://proxy.test:3128"})
    assert failed(checks) == {"upstream-dns", "programs"}
    assert checks["proxy"]["level"] == "warn"


def test_missing_btf_cgroup2_and_libbpf_are_found(lab):
    libbpf.library()
    with open("/proc/self/maps") as maps:
        library = next(line.split()[-1] for line in maps if "/libbpf.so" in line)
    hide = """set -e; mount -t tmpfs none /sys/fs/cgroup; mount -t tmpfs none /sys/kernel/btf
        mount --bind /dev/null "$0"; exec "$@" """
    assert failed(examine(lab, "unshare", "--mount", "sh", "-c", hide, library)) == {
        "btf",
        "cgroup2",
        "libbpf",
    }


@pytest.mark.parametrize(("flags", "level"), [(0, "fail"), (libbpf.ALLOW_MULTI, "warn")])
def test_another_program_on_our_hooks_is_named(lab, flags, level):
    lab.run(lab.program[0], "-c", ATTACH_ALONE, lab.dir / "other", lab.cgroup_parent, flags, check=True)
    check = examine(lab)["cgroup-hooks"]
    assert check["level"] == level
    assert f"cgroup/connect4 of {lab.cgroup_parent}" in check["detail"]


def test_a_link_on_which_we_cannot_be_first_is_named(lab):
    interface = lab.guest().interface
    lab.run("tc", "qdisc", "add", "dev", interface, "ingress", check=True)
    check = examine(lab)["link-hooks"]
    has_tcx = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 6)
    assert (check["level"], interface in check["detail"]) == (("ok", False) if has_tcx else ("warn", True))


def test_a_dead_daemon_with_runs_is_a_failure(node):
    node.egress("attach", "--cgroup", node.cgroup(), "--allow", "api.test", check=True)
    node.kill_daemon()
    assert failed(examine(node)) == {"daemon"}


def test_bad_settings_are_shown_with_their_line(lab):
    lab.config.write_text("upstream_dns: [203.0.113.53]\nstate_dri: /x\n")
    done = lab.egress("doctor")
    assert done.returncode == 1
    assert f"{lab.config}:2" in done.stdout and "remedy: " in done.stdout


@pytest.mark.parametrize(
    ("release", "level"),
    [("5.15.0-91-generic", "fail"), ("6.0.19", "fail"), ("6.1.0-59-amd64", "ok"), ("6.12.1+deb12", "ok")],
)
def test_the_oldest_kernel(release, level):
    assert doctor.kernel(release).level == level
