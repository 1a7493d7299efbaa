"""Lets a lab run with no `cgroup_parent`, and still make no cgroup outside its own."""

from pathlib import Path

from ebpf_egress.lab import wait_for

MOUNT = "/sys/fs/cgroup"
_REMOUNT = f"umount --no-mtab --lazy --all --types cgroup2 && mount -t cgroup2 none {MOUNT}"


def in_cgroup_namespace(*words):
    """Give a command that sees its own cgroup as the whole hierarchy, as a container does."""
    return "unshare", "--cgroup", "--mount", "sh", "-c", f'{_REMOUNT} && exec "$@"', "sh", *words


def use_default_parent(lab):
    """Have the lab's `ebpf-egress` take a new cgroup for the root, and give that. Start commands under it."""
    root = lab.cgroup()
    holder = lab.popen(*in_cgroup_namespace("sh", "-c", "echo ready; exec cat"), cgroup=root)
    assert holder.stdout.readline() == "ready\n", holder.stderr.read()
    (lab.site.cgroup / "processes/cgroup.procs").write_text(str(holder.pid))
    enter = "nsenter", f"--target={holder.pid}", "--cgroup", "--mount", "env", "-C", lab.dir
    lab.program = [*enter, *lab.program]
    lab.configure(cgroup_parent=None)
    return root


def make_cgroup(path, **files):
    """Make a cgroup and those above it, and write its control files: `memory_max` is memory.max."""
    path.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (path / name.replace("_", ".")).write_text(str(value))
    return path


def cgroup_in(listing):
    """Give the cgroup2 path in the text of a /proc/PID/cgroup."""
    return next(line[3:] for line in listing.splitlines() if line.startswith("0::"))


def name_of_cgroup(pid):
    return Path(cgroup_in(Path(f"/proc/{pid}/cgroup").read_text())).name


def kill_cgroup(path):
    (path / "cgroup.kill").write_text("1")
    wait_for(lambda: "populated 0" in (path / "cgroup.events").read_text(), f"{path} to empty")
