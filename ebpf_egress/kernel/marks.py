"""Marks an enforced cgroup with an extended attribute, by which a command can tell that it is inside one.

Enforcement does not depend on the mark. Every command imports this, so it stays light.
"""

import os

from ebpf_egress.errors import CannotEnforce

ATTRIBUTE = "user.ebpf-egress"
_USUAL_MOUNTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/unified")
_CONNECT4_HOOK = 10


def marked_around_us() -> bool:
    """Say whether this process is in a marked cgroup, or under one."""
    try:
        with open("/proc/self/cgroup", "rb") as listing:
            names = os.fsdecode((b"\n" + listing.read()).partition(b"\n0::/")[2].rstrip(b"\n")).split("/")
    except OSError:
        names = []
    # A container may have only its own cgroup mounted, so the mount itself counts too.
    folders = [
        "/".join([mount, *names[:depth]]) for mount in _USUAL_MOUNTS for depth in range(len(names) + 1)
    ]
    return any(_is_marked(folder) and _may_be_hooked(folder) for folder in folders)


def _is_marked(folder: str) -> bool:
    try:
        return ATTRIBUTE in os.listxattr(folder)
    except OSError:
        return False


def _may_be_hooked(folder: str) -> bool:
    """The first release leaves the mark on when it detaches, so ask the kernel if we have the right to."""
    from ebpf_egress.kernel import libbpf

    try:
        target = os.open(folder, os.O_RDONLY)
        try:
            return bool(libbpf.attached(target, _CONNECT4_HOOK))
        finally:
            os.close(target)
    except (OSError, CannotEnforce):
        return True
