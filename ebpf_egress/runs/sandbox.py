"""What is enforced on: a cgroup, links or both. It outlives a run that is reauthorized."""

import contextlib
import os
import socket

from ebpf_egress.kernel import sockets, structs
from ebpf_egress.kernel.cgroups import Cgroup
from ebpf_egress.kernel.structs import SandboxFlag
from ebpf_egress.kernel.tables import Tables
from ebpf_egress.runs.reach import Reach
from ebpf_egress.runs.records import Site
from ebpf_egress.runs.run import Run


class Sandbox:
    def __init__(
        self, site: Site, run: Run, reach: Reach, tables: Tables, namespace: int | None, splices: bool
    ) -> None:
        """Takes over `namespace`, a descriptor for the network namespace of its processes."""
        self.site, self.run, self.reach, self.namespace = site, run, reach, namespace
        self.cgroup = Cgroup(*site.cgroup) if site.cgroup else None
        self.processes = Cgroup(*site.processes) if site.processes else self.cgroup
        self.entry = tables.sandbox(site.number) or structs.Sandbox(number=site.number)
        self.leaving = False
        self.devices: set[int] = set()  # in its network namespace, when we last looked
        self._tables, self._splices = tables, splices

    @property
    def number(self) -> int:
        return self.site.number

    def sync(self) -> None:
        """Put the current run, and all that it may reach, in force."""
        self.reach.sync(self.run)
        record = self.run.record
        flags = {
            SandboxFlag.OBSERVE: record.observe,
            SandboxFlag.NETWORKS: self.reach.names_addresses,
            SandboxFlag.FREEZES: record.on_terminal == "freeze",
            SandboxFlag.ADOPTED: self.site.hook != "run",
            SandboxFlag.LINK_DEBITS: bool(self.site.links),
            # Behind a link the TCP stack is not ours, and the kernel cannot match a name against `deny`.
            SandboxFlag.SPLICES: self._splices or bool(self.site.links) or record.observe,
        }
        self.entry.cgroup_id = self.cgroup.id if self.cgroup else 0
        self.entry.run, self.entry.narrowings = record.number, record.narrowings
        self.entry.flags = sum(flag for flag, holds in flags.items() if holds)
        if bytes(self._tables.sandbox(self.number) or b"") != bytes(self.entry):
            self._tables.put_sandbox(self.entry)

    def clear(self) -> None:
        """Take it out of the maps. Hooks that are still on it then deny everything."""
        self._tables.remove_sandbox(self.number)
        self.reach.clear()
        if self.namespace is not None:
            os.close(self.namespace)
            self.namespace = None

    def reset_flows(self, protocols: tuple[int, ...] = (socket.IPPROTO_TCP,)) -> None:
        """Reset its connections to anything but itself and our listeners, which close their own.

        Where that fails, as on a kernel that cannot destroy sockets, they stall.
        """
        with contextlib.suppress(OSError), self._socket_table() as table:
            for protocol in protocols:
                for connection in self._outward(table, protocol):
                    table.destroy(connection)

    def reset_flow(self, flow: structs.SocketId) -> None:
        with contextlib.suppress(OSError), self._socket_table() as table:
            table.destroy(sockets.Connection.of(flow))

    def is_sending(self) -> bool:
        """Has it written something that its peer has not yet acknowledged?"""
        with contextlib.suppress(OSError), self._socket_table() as table:
            return any(connection.unsent for connection in self._outward(table, socket.IPPROTO_TCP))
        return False

    def _outward(self, table: sockets.SocketTable, protocol: int) -> list[sockets.Connection]:
        if not self.cgroup:
            return []
        ours = set(zip(sockets.LOOPBACKS, self.entry.stream_port, strict=True))
        found = sockets.outward(table.connections(self.cgroup.family_ids(), protocol))
        return [connection for connection in found if connection.end(remote=True) not in ours]

    def _socket_table(self) -> contextlib.closing[sockets.SocketTable]:
        return contextlib.closing(sockets.SocketTable(self.namespace))
