"""Our hooks on a sandbox, of whichever kinds it has."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.cgroups import Cgroup, CgroupHooks
from ebpf_egress.kernel.links import devices, steering
from ebpf_egress.kernel.links.devices import Link
from ebpf_egress.kernel.links.hooks import LinkHooks
from ebpf_egress.kernel.programs import Programs
from ebpf_egress.runs.records import Site
from ebpf_egress.runs.sandbox import Sandbox

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


def links_of(site: Site) -> list[Link]:
    return [Link(*values) for values in site.links]


class Hooks:
    def __init__(self, programs: Programs) -> None:
        self.signature = programs.signature
        self._programs = programs
        self._cgroups = CgroupHooks(programs)
        self._links = LinkHooks(programs)
        self._thread = ThreadPoolExecutor(1, "links")  # pyroute2 cannot run on our loop, and takes its time

    async def prepare(self, site: Site) -> None:
        """Make the place where its listeners will be."""
        if site.hook == "interface":
            await self._aside(self._links.start_steering)

    def listening_place(self, sandbox: Sandbox) -> tuple[int | None, tuple[str, str]]:
        """The network namespace and the addresses to which a sandbox's traffic is steered."""
        if sandbox.cgroup:
            return sandbox.namespace, ("127.0.0.1", "::1")
        assert self._links.steering
        return self._links.steering.namespace, steering.HOSTS

    async def attach(self, site: Site) -> None:
        for link in links_of(site):
            await self._aside(self._links.attach, link, site.number)
        if site.cgroup:
            self._cgroups.attach(Cgroup(*site.cgroup), site.number)

    async def detach(self, site: Site) -> None:
        if site.cgroup:
            self._cgroups.detach(Cgroup(*site.cgroup))
        for link in links_of(site):
            await self._aside(self._links.detach, link)

    async def cut(self, site: Site) -> None:
        for link in links_of(site):
            await self._aside(self._links.cut, link)

    def is_gone(self, site: Site) -> bool:
        if site.cgroup:
            return not Cgroup(*site.cgroup).exists()
        return not any(link.exists() for link in links_of(site))

    async def displaced(self, sandboxes: list[Sandbox]) -> list[Sandbox]:
        """Those on whose links we are no longer first. We are put first again, if that can be done."""
        owners = {link: sandbox for sandbox in sandboxes for link in links_of(sandbox.site)}
        lost = await self._aside(self._links.displaced, list(owners)) if owners else []
        for link in lost:
            if not owners[link].leaving:
                with contextlib.suppress(OSError):
                    await self._aside(self._links.put_first, link)
        return [owners[link] for link in lost]

    def has_new_devices(self, sandbox: Sandbox) -> bool:
        if sandbox.site.hook != "container" or sandbox.namespace is None:
            return False
        with namespaces.entered(sandbox.namespace):
            present = {index for index, _ in socket.if_nameindex()}
        known, sandbox.devices = sandbox.devices, present
        return not present <= known

    async def attach_new_links(self, sandbox: Sandbox) -> None:
        """For a container that has been connected to another network. Raises CannotEnforce."""
        site, namespace = sandbox.site, sandbox.namespace
        assert namespace is not None
        try:
            found = await self._aside(devices.peers_of, namespace)
        except OSError as error:
            raise CannotEnforce(f"cannot list the container's interfaces: {error}") from error
        for link in found:
            if not sandbox.leaving and link.index_ not in {known.index_ for known in links_of(site)}:
                await self._aside(self._links.attach, link, site.number)
                site.links.append(list(link))

    async def upgrade(self, sites: list[Site]) -> set[int]:
        """Switch every sandbox to these programs, or none. Gives those that were found without a hook."""
        displaced = await self._aside(self._swap, sites)
        for site in sites:
            await self.prepare(site)
        return displaced

    def _swap(self, sites: list[Site]) -> set[int]:
        displaced = set()
        with contextlib.ExitStack() as undo:
            for site in sites:
                intact = [self._swap_link(link, site.number, undo) for link in links_of(site)]
                with contextlib.suppress(FileNotFoundError):
                    intact += (
                        [self._cgroups.swap(Cgroup(*site.cgroup), site.number, undo)] if site.cgroup else []
                    )
                if not all(intact):
                    displaced.add(site.number)
            self._programs.pin()
        self._cgroups.sweep({site.number for site in sites})
        self._links.sweep([link for site in sites for link in links_of(site)])
        return displaced

    def _swap_link(self, link: Link, sandbox: int, undo: contextlib.ExitStack) -> bool:
        """One link that has gone, or that another tool now holds, is no reason to refuse all the others."""
        try:
            return self._links.swap(link, sandbox, undo)
        except OSError as error:
            if link.exists() and error.errno != errno.EBUSY:
                raise
            return not link.exists()

    async def _aside(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)
