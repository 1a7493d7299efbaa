"""This finds where cgroup2 is mounted, and the bpffs in which our maps are pinned."""

import ctypes
import hashlib
import os
import re
import shutil

from ebpf_egress.errors import CannotEnforce

SYSTEM_BPFFS = "/sys/fs/bpf"
MNT_DETACH = 2


def mount_points(kind: str) -> list[str]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        rows = [line.split(" - ") for line in table]
    return [
        re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), place.split()[4])
        for place, source in rows
        if source.split()[0] == kind
    ]


def cgroup_root() -> str:
    """Find cgroup2. It is not always at /sys/fs/cgroup: the hybrid layout has it one level down."""
    for path in mount_points("cgroup2"):
        if os.path.exists(f"{path}/cgroup.procs"):
            return path
    raise CannotEnforce(
        "cgroup2 is not mounted; mount it, such as with `mount -t cgroup2 none /sys/fs/cgroup/unified`"
    )


def pin_root(state_dir: str, mount: bool = True) -> str:
    """Return this node's folder in a bpffs, which is mounted under `state_dir` if the system has none."""
    state_dir = os.path.realpath(state_dir)
    own, mounted = f"{state_dir}/bpf", mount_points("bpf")
    if own not in mounted:
        if SYSTEM_BPFFS in mounted:
            return f"{SYSTEM_BPFFS}/ebpf-egress-{hashlib.sha256(os.fsencode(state_dir)).hexdigest()[:12]}"
        if mount:
            _mount_bpffs(own)
    return f"{own}/pins"


def _mount_bpffs(path: str) -> None:
    os.makedirs(path, mode=0o700, exist_ok=True)
    if ctypes.CDLL(None, use_errno=True).mount(b"bpf", os.fsencode(path), b"bpf", 0, b"mode=700"):
        raise CannotEnforce(
            f"cannot mount a bpffs at {path}: {os.strerror(ctypes.get_errno())}; "
            f"mount one with `mount -t bpf bpf {SYSTEM_BPFFS}`"
        )


def remove_pins(root: str) -> None:
    if os.path.exists(root):  # It is made only once the programs have been loaded.
        shutil.rmtree(root)
    parent = os.path.dirname(root)
    if parent != SYSTEM_BPFFS and not ctypes.CDLL(None).umount2(os.fsencode(parent), MNT_DETACH):
        os.rmdir(parent)
