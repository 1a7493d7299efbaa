"""What is enforced on: a cgroup, links or both. It outlives a run that is reauthorized."""

import contextlib
import os
import socket
from collections.abc import Collection
from ipaddress import IPv6Address

from ebpf_egress.kernel import sockets
from ebpf_egress.kernel.source_addresses import source_addresses
from ebpf_egress.kernel.tables import SandboxEntry, Tables
from ebpf_egress.runs.attach_points import (
    AttachPoint,
    LaunchedCgroup,
    hooked_cgroup,
    hooked_links,
    process_cgroup,
)
from ebpf_egress.runs.reach import KernelReach
from ebpf_egress.runs.run import Run


class Sandbox:
    def __init__(
        self,
        point: AttachPoint,
        run: Run,
        reach: KernelReach,
        tables: Tables,
        namespace: int | None,
        splice_tunnels: bool,
    ) -> None:
        """It takes over `namespace`, a descriptor for the network namespace of its processes."""
        self.point, self.run, self.reach, self.namespace = point, run, reach, namespace
        self.cgroup, self.processes = hooked_cgroup(point), process_cgroup(point)
        self.entry = tables.sandbox(point.number) or SandboxEntry(point.number)
        self.devices: set[int] = set()  # those in its network namespace when we last looked
        self._tables, self._splice_tunnels = tables, splice_tunnels

    @property
    def number(self) -> int:
        return self.point.number

    @property
    def launched(self) -> bool:
        """Whether `run` made it, so that nothing in it is older than our hooks."""
        return isinstance(self.point, LaunchedCgroup)

    def sync(self) -> None:
        """Put the current run, and all that it may reach, in force."""
        if self.cgroup:
            self.reach.sources = source_addresses(self.namespace)
        self.reach.sync(self.run)
        record, has_links = self.run.record, bool(hooked_links(self.point))
        self.entry = self.entry._replace(
            run=record.number,
            cgroup_id=self.cgroup.id if self.cgroup else 0,
            narrowings=record.narrowings,
            observe=record.observe,
            has_network_rules=self.reach.has_network_rules,
            freezes=self.run.stalls,
            carries_on=bool(record.took_connections_of),
            adopted=not self.launched,
            link_debits=has_links,
            # Behind a link the TCP stack is not ours, and the kernel cannot match a name against `deny`.
            splices=self._splice_tunnels or has_links or record.observe,
        )
        self._tables.put_sandbox(self.entry)

    def sync_stalling(self) -> None:
        """Tell the hooks whether to hold back, or to refuse, what meets the end of the run."""
        if self.entry.freezes != self.run.stalls and self.run.life.keeps_sandbox:
            self.entry = self.entry._replace(freezes=self.run.stalls)
            self._tables.put_sandbox(self.entry)

    def clear(self) -> None:
        """Remove its entry. Hooks that are still on it then deny everything, whatever it was granted."""
        self._tables.remove_sandbox(self.number)
        if self.namespace is not None:
            os.close(self.namespace)
            self.namespace = None

    def apply_on_terminal(self) -> None:
        """Kill or freeze its processes, if its run asked for that. A run that completed is not frozen."""
        action = self.run.record.on_terminal
        if self.processes and action == "kill" and not self.run.superseded:
            self.processes.kill()
        elif self.processes and action == "freeze" and self.run.life.state != "completed":
            self.processes.freeze()

    def thaw(self) -> None:
        if self.processes and self.run.record.on_terminal == "freeze":
            with contextlib.suppress(OSError):  # A cgroup that cannot be thawed was never frozen.
                self.processes.freeze(False)

    def reset_flows(self, protocols: tuple[int, ...] = (socket.IPPROTO_TCP,)) -> None:
        """Reset its connections to anything but itself and our listeners, which close their own.

        Where that fails, as on a kernel that cannot destroy sockets, they stall.
        """
        with contextlib.suppress(OSError), self._socket_table() as table:
            for protocol in protocols:
                for connection in self._outward(table, protocol):
                    table.destroy(connection)

    def reset_flow(self, connection: sockets.InetSocket) -> None:
        with contextlib.suppress(OSError), self._socket_table() as table:
            table.destroy(connection)

    def reset_flows_to(self, peers: Collection[tuple[str, int]]) -> list[tuple[str, int]]:
        """Reset its TCP connections to these addresses and ports, and give the peer of each."""
        found = []
        if peers:
            with contextlib.suppress(OSError), self._socket_table() as table:
                for connection in self._outward(table, socket.IPPROTO_TCP):
                    packed, port = connection.end(remote=True)
                    address = IPv6Address(packed)
                    if (peer := (str(address.ipv4_mapped or address), port)) in peers:
                        table.destroy(connection)
                        found.append(peer)
        return found

    def unsent(self) -> int:
        """Count the bytes that it has written and that its peers have not yet acknowledged."""
        with contextlib.suppress(OSError), self._socket_table() as table:
            return sum(connection.unsent for connection in self._outward(table, socket.IPPROTO_TCP))
        return 0

    def open_connections(self) -> list[sockets.InetSocket]:
        """Give its TCP connections to anything but itself and our listeners."""
        with contextlib.suppress(OSError), self._socket_table() as table:
            return self._outward(table, socket.IPPROTO_TCP)
        return []

    def _outward(self, table: sockets.SocketTable, protocol: int) -> list[sockets.InetSocket]:
        if not self.cgroup:
            return []
        ours = set(zip(sockets.LOOPBACKS, self.entry.stream_ports, strict=True))
        found = sockets.outward(table.connections(self.cgroup.family_ids(), protocol))
        return [connection for connection in found if connection.end(remote=True) not in ours]

    def _socket_table(self) -> contextlib.closing[sockets.SocketTable]:
        return contextlib.closing(sockets.SocketTable(self.namespace))
