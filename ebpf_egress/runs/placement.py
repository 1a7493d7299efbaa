"""Makes the cgroup for the command of a `run`, where the limits of its caller still bind it."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import cgroup_limits, cgroup_tree, mounts
from ebpf_egress.kernel.cgroup_limits import CgroupLimit
from ebpf_egress.kernel.cgroups import DEPTH_LIMIT, Cgroup
from ebpf_egress.runs import processes
from ebpf_egress.runs.attach_points import CgroupId, LaunchedCgroup

# systemd sets these to 1 on the cgroup of a unit with Delegate=yes.
_DELEGATION_ATTRIBUTES = ("trusted.delegate", "user.delegate")


@contextlib.contextmanager
def new_cgroup(configured: str | None, owner: int) -> Iterator[LaunchedCgroup]:
    """Make a cgroup for the `run` command with pid `owner`. It is removed again if the run does not start."""
    parent = cgroup_tree.parent_of_ours(configured)
    path, limits = _beside_caller(owner, parent) if configured is None else (_make(parent), [])
    cgroup = Cgroup(path)
    try:
        cgroup_limits.impose(os.path.dirname(path), limits)
        identified = processes.identify(owner) or processes.ProcessId(0, 0)
        yield LaunchedCgroup(cgroup=CgroupId(os.path.realpath(path), cgroup.id), owner=identified)
    except BaseException:
        remove(cgroup)
        raise


def remove(cgroup: Cgroup) -> bool:
    """Remove a cgroup that `new_cgroup` made. Return False while processes are still in it."""
    removed = cgroup.remove()
    cgroup_tree.remove_if_unused(os.path.dirname(cgroup.path))
    return removed


def _beside_caller(pid: int, parent: str) -> tuple[str, list[CgroupLimit]]:
    """Make a cgroup in the caller's, or else under the default `parent`. Give also the limits to copy."""
    try:
        lineage = cgroup_tree.lineage(Cgroup.path_of(pid, os.path.dirname(parent)))
        if not lineage:
            raise CannotEnforce(
                f"the caller's cgroup is not under {mounts.cgroup_root()}, so its limits cannot be read; "
                "set cgroup_parent"
            )
        caller = Cgroup(lineage[0])
        if _may_nest(lineage):
            with contextlib.suppress(OSError):  # It may be at its cgroup.max.depth or max.descendants.
                return cgroup_tree.make_child(caller.path, "run"), []
        limits = cgroup_limits.tightest(lineage[:-1])  # The root's limits bind our parent too.
    except OSError as error:
        raise CannotEnforce(
            f"cannot read the caller's limits in {error.filename}: {error.strerror}; set cgroup_parent"
        ) from None
    if limits:
        # A caller's runs share one copy of its limits, or each further run would add to what it may use.
        parent += f"/caller-{hashlib.sha256(repr((caller.id, limits)).encode()).hexdigest()[:16]}"
    return _make(parent), limits


def _may_nest(lineage: list[str]) -> bool:
    return (
        any(map(_is_delegated, lineage))
        and all(map(_is_roots, lineage))
        and 1 < len(lineage) <= DEPTH_LIMIT
        # A new child of any other type cannot hold a process.
        and Path(lineage[0], "cgroup.type").read_text() == "domain\n"
    )


def _is_delegated(folder: str) -> bool:
    return any(os.getxattr(folder, a) == b"1" for a in os.listxattr(folder) if a in _DELEGATION_ATTRIBUTES)


def _is_roots(folder: str) -> bool:
    """Whoever can write to an ancestor's cgroup.procs can move a process out of the run."""
    files = (os.stat(folder), os.stat(f"{folder}/cgroup.procs"))
    return not any(file.st_uid or file.st_mode & (stat.S_IWGRP | stat.S_IWOTH) for file in files)


def _make(parent: str) -> str:
    try:
        return cgroup_tree.make_child(parent, "run")
    except OSError as error:
        cgroup_tree.remove_if_unused(parent)
        raise CannotEnforce(
            f"cannot make a cgroup in {parent}: {error.strerror}; set cgroup_parent"
        ) from None
