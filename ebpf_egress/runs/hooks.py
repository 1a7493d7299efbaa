"""Attaches, replaces and detaches our hooks on a sandbox, of whichever kinds it has."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.cgroups import CgroupHooks
from ebpf_egress.kernel.links import devices, steering
from ebpf_egress.kernel.links.devices import Link
from ebpf_egress.kernel.links.hooks import LinkHooks
from ebpf_egress.kernel.programs import Programs
from ebpf_egress.kernel.rollback import Rollback
from ebpf_egress.runs.attach_points import (
    AttachedContainer,
    AttachedInterface,
    AttachPoint,
    NoSandbox,
    hooked_cgroup,
    hooked_links,
    own_addresses,
)
from ebpf_egress.runs.sandbox import Sandbox

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Hooks:
    def __init__(self, programs: Programs, inherited: steering.Steering | None = None) -> None:
        self.signature = programs.signature
        self._programs = programs
        self._cgroups = CgroupHooks(programs)
        self._links = LinkHooks(programs, inherited)
        self._thread = ThreadPoolExecutor(1, "links")  # pyroute2 is slow, and cannot run on our loop.

    @property
    def steering_namespace(self) -> steering.Steering | None:
        return self._links.steering

    async def prepare(self, point: AttachPoint) -> None:
        """Make the network namespace for an interface's listeners."""
        if isinstance(point, AttachedInterface):
            await self._in_thread(self._links.start_steering)

    def listening_place(self, sandbox: Sandbox) -> tuple[int | None, tuple[str, str]]:
        """Give the network namespace and the addresses to which a sandbox's traffic is steered."""
        if sandbox.cgroup:
            return sandbox.namespace, ("127.0.0.1", "::1")
        assert self._links.steering
        return self._links.steering.namespace, steering.HOSTS

    async def attach(self, point: AttachPoint) -> None:
        for link in hooked_links(point):
            await self._in_thread(self._links.attach, link, point.number, own_addresses(point))
        if cgroup := hooked_cgroup(point):
            self._cgroups.attach(cgroup, point.number)

    async def detach(self, point: AttachPoint) -> None:
        if cgroup := hooked_cgroup(point):
            self._cgroups.detach(cgroup)
        for link in hooked_links(point):
            await self._in_thread(self._links.detach, link)

    async def cut(self, point: AttachPoint) -> None:
        """Have the interface hook look again at idle connections, and reset those that may not pass."""
        for link in hooked_links(point):
            await self._in_thread(self._links.cut, link)

    def is_gone(self, point: AttachPoint) -> bool:
        if cgroup := hooked_cgroup(point):
            return not cgroup.exists()
        return not isinstance(point, NoSandbox) and not any(link.exists() for link in hooked_links(point))

    async def displaced(self, sandboxes: list[Sandbox]) -> list[Sandbox]:
        """Find the sandboxes on whose links we are no longer first, and try to be first again."""
        owners = {link: sandbox for sandbox in sandboxes for link in hooked_links(sandbox.point)}
        lost = await self._in_thread(self._links.displaced, list(owners)) if owners else []
        for link in lost:
            if owners[link].run.life.keeps_sandbox:
                with contextlib.suppress(OSError):
                    await self._in_thread(self._links.put_first, link)
        return [owners[link] for link in lost]

    def has_new_devices(self, sandbox: Sandbox) -> bool:
        if not isinstance(sandbox.point, AttachedContainer) or sandbox.namespace is None:
            return False
        with namespaces.entered(sandbox.namespace):
            present = {index for index, _ in socket.if_nameindex()}
        known, sandbox.devices = sandbox.devices, present
        return not present <= known

    async def attach_new_links(self, sandbox: Sandbox) -> None:
        """Hook the links of a container that has joined another network, or raise CannotEnforce."""
        point, namespace = sandbox.point, sandbox.namespace
        assert namespace is not None
        try:
            found = await self._in_thread(devices.peers_of, namespace)
        except OSError as error:
            raise CannotEnforce(f"cannot list the container's interfaces: {error}") from error
        for link in found:
            if sandbox.run.life.keeps_sandbox and link.index_ not in {
                known.index_ for known in hooked_links(point)
            }:
                await self._in_thread(self._links.attach, link, point.number)
                hooked_links(point).append(link)

    async def upgrade(self, points: list[AttachPoint]) -> set[int]:
        """Switch every sandbox to these programs, or none. Give those that were found without a hook."""
        displaced = await self._in_thread(self._swap, points)
        for point in points:
            await self.prepare(point)
        return displaced

    def _swap(self, points: list[AttachPoint]) -> set[int]:
        displaced = set()
        with Rollback() as undo:
            for point in points:
                intact = [self._swap_link(link, point, undo) for link in hooked_links(point)]
                with contextlib.suppress(FileNotFoundError):
                    if cgroup := hooked_cgroup(point):
                        intact.append(self._cgroups.swap(cgroup, point.number, undo))
                if not all(intact):
                    displaced.add(point.number)
            self._programs.pin()
        self._cgroups.sweep({point.number for point in points})
        self._links.sweep([link for point in points for link in hooked_links(point)])
        return displaced

    def _swap_link(self, link: Link, point: AttachPoint, undo: Rollback) -> bool:
        """One link that has gone, or that another tool now holds, is no reason to refuse all the others."""
        try:
            return self._links.swap(link, point.number, own_addresses(point), undo)
        except OSError as error:
            if link.exists() and error.errno != errno.EBUSY:
                raise
            return not link.exists()

    async def _in_thread(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)
