"""Finds the place that an attached run is enforced on."""

import asyncio
import contextlib
import os
from typing import Self

from ebpf_egress.errors import CannotEnforce, InvalidInput
from ebpf_egress.kernel import mounts, namespaces
from ebpf_egress.kernel.cgroups import Cgroup
from ebpf_egress.kernel.links import devices
from ebpf_egress.runs.attach_points import (
    AttachedCgroup,
    AttachedContainer,
    AttachedInterface,
    AttachPoint,
    CgroupId,
)

_VETH_REMEDY = "give the pod a network whose plugin makes a veth (for Cilium, set bpf.datapathMode=veth)"


class FoundSandbox:
    """It holds a descriptor for the sandbox's network namespace, which is closed unless it is taken."""

    def __init__(self, point: AttachPoint, namespace: int | None) -> None:
        self.point, self._namespace = point, namespace

    def take_namespace(self) -> int | None:
        namespace, self._namespace = self._namespace, None
        return namespace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._namespace is not None:
            os.close(self._namespace)


async def existing(
    cgroup: str | None, interface: str | None, pid: int | None, killable: str | None
) -> FoundSandbox:
    """Find a cgroup, an interface, or the cgroup and interfaces of the container that holds `pid`."""
    if bool(interface) == bool(cgroup or pid):
        raise InvalidInput("name one sandbox: --cgroup PATH, --interface NAME or --container ID")
    if interface:
        link = await asyncio.to_thread(devices.find, interface)
        return FoundSandbox(
            AttachedInterface(links=[link], processes=_checked(killable) if killable else None), None
        )

    try:
        found = _checked(cgroup or Cgroup.path_of(pid or 0, mounts.cgroup_root()))
        member = pid or next(iter(Cgroup(*found).pids()), None)
        namespace = namespaces.open_of(member) if member else None
    except (FileNotFoundError, ProcessLookupError):
        raise CannotEnforce("the sandbox's process exited while it was being attached; try again") from None
    inode = None if namespace is None else os.fstat(namespace).st_ino
    if not pid:
        return FoundSandbox(AttachedCgroup(cgroup=found, namespace=inode), namespace)
    container = AttachedContainer(cgroup=found, links=[], namespace=inode)
    with contextlib.ExitStack() as on_failure:
        sandbox = on_failure.enter_context(FoundSandbox(container, namespace))
        if namespace is not None:
            container.links += await asyncio.to_thread(devices.peers_of, namespace)
        on_failure.pop_all()
    return sandbox


async def network_of(pid: int, killable: str | None) -> FoundSandbox:
    """Find every link that leads out of the network namespace of a pod's process, and the pod's addresses."""
    try:
        namespace = namespaces.open_of(pid)
    except (FileNotFoundError, ProcessLookupError):
        raise CannotEnforce(f"the daemon cannot see process {pid}; it needs hostPID") from None
    if namespace is None:
        raise CannotEnforce("the pod is in the node's own network namespace; turn off hostNetwork")
    try:
        links = await asyncio.to_thread(devices.peers_of, namespace, _VETH_REMEDY)
        addresses = await asyncio.to_thread(devices.addresses_in, namespace)
    finally:
        os.close(namespace)
    if not links:
        raise CannotEnforce(f"the pod has no veth to this node; {_VETH_REMEDY}")
    processes = _checked(killable) if killable else None
    return FoundSandbox(AttachedInterface(links=links, processes=processes, addresses=addresses), None)


def _checked(path: str) -> CgroupId:
    cgroup = Cgroup.existing(path)
    if cgroup.holds(Cgroup.path_of(os.getpid(), mounts.cgroup_root())):
        raise CannotEnforce(f"{cgroup.path} holds the daemon itself; name the sandbox's own cgroup")
    return CgroupId(cgroup.path, cgroup.id)
