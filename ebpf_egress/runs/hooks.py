"""Our hooks on a sandbox, of whichever kind it has."""

import contextlib
from enum import Enum

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel.cgroups import Cgroup, CgroupHooks
from ebpf_egress.kernel.programs import Programs
from ebpf_egress.runs.records import Site
from ebpf_egress.runs.sandbox import Sandbox


class Presence(Enum):
    ENFORCED = "enforced"
    GONE = "gone"
    DISPLACED = "displaced"


class Hooks:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._cgroups = CgroupHooks(programs)

    async def attach(self, site: Site) -> None:
        if site.links:
            raise CannotEnforce("this release cannot enforce on an interface")
        if site.cgroup:
            self._cgroups.attach(Cgroup(*site.cgroup), site.number)

    async def detach(self, site: Site) -> None:
        if site.cgroup:
            self._cgroups.detach(Cgroup(*site.cgroup))

    def presence(self, site: Site) -> Presence:
        if site.cgroup and not Cgroup(*site.cgroup).exists():
            return Presence.GONE
        return Presence.ENFORCED

    def listening_place(self, sandbox: Sandbox) -> tuple[int | None, tuple[str, str]]:
        """The network namespace and the addresses to which a sandbox's traffic is steered."""
        return sandbox.namespace, ("127.0.0.1", "::1")

    def close(self) -> None:
        pass

    def upgrade(self, sites: list[Site]) -> set[int]:
        """Switch every sandbox to these programs, or none. Gives those that were found without a hook."""
        displaced = set()
        with contextlib.ExitStack() as undo:
            for site in sites:
                with contextlib.suppress(FileNotFoundError):
                    if site.cgroup and not self._cgroups.swap(Cgroup(*site.cgroup), undo):
                        displaced.add(site.number)
            self._programs.pin()
        self._cgroups.sweep({site.number for site in sites})
        return displaced
