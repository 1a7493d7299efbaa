"""Where a sandbox is, and how to know it again after a restart. These types are part of a run's record."""

from typing import NamedTuple, cast

from msgspec import Struct

from ebpf_egress.kernel.cgroups import Cgroup
from ebpf_egress.kernel.links.devices import Link
from ebpf_egress.model.status import Hook
from ebpf_egress.runs.processes import ProcessId


class CgroupId(NamedTuple):
    path: str
    id: int


class _AttachPoint(Struct, kw_only=True, tag_field="hook"):
    """A cgroup is None, and the links are empty, once the node has rebooted."""

    number: int = 0  # the sandbox's number in the kernel's maps, which is that of its first run

    @property
    def hook(self) -> Hook:
        return cast(Hook, self.__struct_config__.tag)


class LaunchedCgroup(_AttachPoint, kw_only=True, tag="run"):
    """A cgroup that we made for the command of a `run`, and that goes with it."""

    cgroup: CgroupId | None
    owner: ProcessId  # the `run` command


class AttachedCgroup(_AttachPoint, kw_only=True, tag="cgroup"):
    cgroup: CgroupId | None
    namespace: int | None = None  # the inode of its network namespace, if that is not the node's


class AttachedInterface(_AttachPoint, kw_only=True, tag="interface"):
    links: list[Link]
    processes: CgroupId | None = None  # it has no hooks, and is only killed or frozen
    addresses: list[str] = []  # a pod's; without them, the node's routes say what it may send from


class AttachedContainer(_AttachPoint, kw_only=True, tag="container"):
    cgroup: CgroupId | None
    links: list[Link]
    namespace: int | None = None


class NoSandbox(_AttachPoint, kw_only=True, tag="open"):
    """A run that `open` started has no processes. It has only names, which its children share."""

    cgroup: None = None


AttachPoint = LaunchedCgroup | AttachedCgroup | AttachedInterface | AttachedContainer | NoSandbox


def hooked_cgroup(point: AttachPoint) -> Cgroup | None:
    return None if isinstance(point, AttachedInterface) or not point.cgroup else Cgroup(*point.cgroup)


def hooked_links(point: AttachPoint) -> list[Link]:
    return point.links if isinstance(point, AttachedInterface | AttachedContainer) else []


def own_addresses(point: AttachPoint) -> list[str]:
    return point.addresses if isinstance(point, AttachedInterface) else []


def process_cgroup(point: AttachPoint) -> Cgroup | None:
    """Give the cgroup that `--on-terminal` kills or freezes."""
    found = point.processes if isinstance(point, AttachedInterface) else point.cgroup
    return Cgroup(*found) if found else None


def forget_after_reboot(point: AttachPoint) -> None:
    """Whatever now has the same path or index is not this sandbox."""
    hooked_links(point).clear()
    if isinstance(point, AttachedInterface):
        point.processes = None
    else:
        point.cgroup = None


def overlap(point: AttachPoint, other: AttachPoint) -> bool:
    ours, theirs = hooked_cgroup(point), hooked_cgroup(other)
    if ours and theirs and (ours.holds(theirs.path) or theirs.holds(ours.path)) and theirs.exists():
        return True
    return bool({link.index_ for link in hooked_links(point)} & {link.index_ for link in hooked_links(other)})


def same_place(point: AttachPoint, other: AttachPoint) -> bool:
    ours, theirs = hooked_cgroup(point), hooked_cgroup(other)
    return (ours and ours.id) == (theirs and theirs.id) and hooked_links(point) == hooked_links(other)
