"""Follows the hosts files that sandboxes read. A client finds a name there without asking the resolver."""

import asyncio
import contextlib
import os
import re
import stat
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ebpf_egress.kernel.cgroups import Cgroup
from ebpf_egress.resolver.system import HOSTS, HostsTable, WatchedFile, parse_hosts
from ebpf_egress.runs.sandbox import Sandbox

FILE_BYTES = 64 << 10
MOUNTS_BYTES = 1 << 20
MOST_CGROUPS = 16
FIRST_READ_SECONDS = 2.0
LOOKS_PER_READ = 10  # of a sandbox's own file

_HOSTS_MOUNT = re.compile(rb"^(?:\S+ ){4}(\S*/etc/hosts) ", re.MULTILINE)


class HostsFiles:
    def __init__(self, node: WatchedFile[HostsTable], sync: Callable[[list[Sandbox]], None]) -> None:
        """`sync` brings the grants of some sandboxes in line with the files."""
        self._node, self._sync = node, sync
        self._synced, self._looks = node.value, 0
        self._reading: dict[Sandbox, asyncio.Future[HostsTable]] = {}

    def look(self, sandboxes: list[Sandbox]) -> None:
        """Act on what has changed since the last call."""
        self._node.refresh()
        if self._node.value != self._synced:
            self._synced = self._node.value
            self._sync(sandboxes)
        self._looks += 1
        for sandbox in sandboxes:
            if sandbox.reach.hosts.follows_own and (self._looks + sandbox.number) % LOOKS_PER_READ == 0:
                self._start(sandbox)

    async def read_first(self, sandbox: Sandbox | None) -> None:
        """Return once a new sandbox's own file is in force, so that its first connection works."""
        if sandbox and (reading := self._start(sandbox)):
            await asyncio.wait([reading], timeout=FIRST_READ_SECONDS)

    def _start(self, sandbox: Sandbox) -> asyncio.Future[HostsTable] | None:
        """An agent can make a read hang, so each has a thread of its own, and a sandbox has one at a time."""
        cgroup = sandbox.processes
        if sandbox.launched or not cgroup or not sandbox.run.active:
            return None
        if sandbox not in self._reading:
            read: Future[HostsTable] = Future()
            threading.Thread(target=lambda: read.set_result(own_hosts(cgroup)), daemon=True).start()
            self._reading[sandbox] = asyncio.wrap_future(read)
            self._reading[sandbox].add_done_callback(lambda _: self._finish(sandbox))
        return self._reading[sandbox]

    def _finish(self, sandbox: Sandbox) -> None:
        table = self._reading.pop(sandbox).result()
        run = sandbox.run
        changed = table and run.active and run.life.keeps_sandbox and sandbox.reach.take_own_hosts(run, table)
        if changed and sandbox.reach.hosts.follows_own:
            self._sync([sandbox])  # A tunnel's name may have come to share an address with an inspected one.


def own_hosts(cgroup: Cgroup) -> HostsTable:
    """Read the hosts file of the first process in each of a sandbox's cgroups, as a pod has several."""
    table: HostsTable = {}
    with contextlib.suppress(OSError):
        for path in cgroup.family()[:MOST_CGROUPS]:
            with contextlib.suppress(OSError, ValueError), open(f"{path}/cgroup.procs") as procs:
                table = parse_hosts(_hosts_of(int(procs.readline()))) | table
    return table


def _hosts_of(pid: int) -> str:
    """When an OCI hook runs, the container's file is mounted, but its root is still the node's."""
    with open(f"/proc/{pid}/mountinfo", "rb") as mounts:
        mounted = _HOSTS_MOUNT.findall(mounts.read(MOUNTS_BYTES))
    path = os.fsdecode(mounted[-1]) if mounted else HOSTS
    descriptor = os.open(f"/proc/{pid}/root{path}", os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):  # Opening a device or a FIFO has effects.
            return ""
        with open(f"/proc/self/fd/{descriptor}", "rb") as file:
            return file.read(FILE_BYTES).decode("utf-8-sig", "replace")
    finally:
        os.close(descriptor)
