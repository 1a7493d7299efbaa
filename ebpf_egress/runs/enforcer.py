"""Puts runs in force in the kernel and the services, and takes them out again. It decides nothing."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import NamedTuple, Protocol

from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.tables import MapContents, Tables
from ebpf_egress.model.dimensions import END_REASONS
from ebpf_egress.model.outflow import Outflow, total
from ebpf_egress.runs import accounts, placement
from ebpf_egress.runs.attach_points import AttachPoint, NoSandbox
from ebpf_egress.runs.clock import wall_time
from ebpf_egress.runs.grants import Grants
from ebpf_egress.runs.hooks import Hooks
from ebpf_egress.runs.lifecycle import End
from ebpf_egress.runs.listed_hosts import Hosts
from ebpf_egress.runs.proxy_routing import ProxyRouting
from ebpf_egress.runs.reach import KernelReach
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.sandbox import Sandbox

EMPTYING_SECONDS = 5.0
POLL_SECONDS = 0.005


class Services(Protocol):
    """These are the resolver and the broker."""

    def open(self, sandbox: Sandbox) -> None:
        """Listen for a sandbox, and put the ports in its entry."""

    def close(self, sandbox: Sandbox) -> None: ...

    def update(self, sandbox: Sandbox) -> Awaitable[None]:
        """It is done when the new policy of the sandbox's run is in force."""

    def end(self, run: Run) -> Awaitable[None]:
        """It is done when the run's last event has been logged."""

    async def outflow(self, sandbox: Sandbox) -> Outflow:
        """Say what the broker has taken from the sandbox and has yet to deliver."""

    def busy(self, sandbox: Sandbox) -> bool:
        """Say whether something that the sandbox sent may still be on its way through the broker."""


class SandboxOptions(NamedTuple):
    own_addresses: Collection[str]  # the node's, which change in place
    splice_tunnels: bool
    grant_quota: int
    routing: ProxyRouting | None = None
    node_hosts: Callable[[], Hosts] = dict


class Enforcer:
    def __init__(
        self, ledger: Ledger, tables: Tables, hooks: Hooks, services: Services, options: SandboxOptions
    ) -> None:
        self._ledger, self._tables, self._hooks = ledger, tables, hooks
        self._services, self._options = services, options
        self._sandboxes: dict[int, Sandbox] = {}  # by the number of the run that is in it
        # The ledger's tallies are by name, so a sandbox's names stay for as long as its last run's ledger.
        self._dismantled: dict[int, KernelReach] = {}

    @property
    def sandboxes(self) -> list[Sandbox]:
        return list(self._sandboxes.values())

    @property
    def routing(self) -> ProxyRouting | None:
        return self._options.routing

    def sandbox_of(self, run: Run) -> Sandbox | None:
        return self._sandboxes.get(run.number)

    def open_ledger(self, run: Run) -> None:
        """A ledger that an earlier daemon opened is kept, with all that it has counted."""
        if self._ledger.read(run.number):
            return
        accounts.enter_classes(self._ledger, run)
        limits = accounts.own_limits(run, run.record.started_boot)
        self._ledger.create(run.number, limits, [above.number for above in accounts.ancestors(run)])

    def close_ledger(self, run: Run, wanted: End) -> End:
        """Give the end that stands, which is the kernel's if that came first."""
        self._ledger.end(run.number, wanted.state)
        return self._ledger_end(run, wanted) or wanted

    def check_ledger(self, run: Run) -> End | None:
        """Give the run's end, if the kernel has ended it or its window is over."""
        self._ledger.expire_if_due(run.number)
        return self._ledger_end(run, None)

    def remove_ledger(self, run: Run) -> None:
        self._ledger.remove(run.number, run.rules_entered, len(run.policy.budget.classes))
        run.rules_entered.clear()
        if reach := self._dismantled.pop(run.number, None):
            reach.clear()

    def add_sandbox(self, run: Run, point: AttachPoint, namespace: int | None, held: MapContents) -> Sandbox:
        """`held` is what the maps have for it already. The sandbox takes over the descriptor `namespace`."""
        own, splice_tunnels, quota, routing, hosts = self._options
        reach = KernelReach(
            self._tables,
            self._ledger,
            point.number,
            run,
            held,
            own=own,
            quota=quota,
            routing=routing,
            node_hosts=hosts,
        )
        sandbox = Sandbox(point, run, reach, self._tables, namespace, splice_tunnels)
        self._sandboxes[run.number], run.names = sandbox, reach.grants
        return sandbox

    def pass_sandbox(self, old: Run, new: Run) -> None:
        sandbox = self._sandboxes[new.number] = self._sandboxes.pop(old.number)
        sandbox.run, new.names = new, sandbox.reach.grants
        new.rules_carried = set(old.rules_entered) if new.record.took_connections_of else set()

    def serve(self, sandbox: Sandbox) -> None:
        if not isinstance(sandbox.point, NoSandbox):
            self._services.open(sandbox)

    async def attach(self, sandbox: Sandbox) -> None:
        """Start to enforce on a new sandbox. The hooks go on last, when all that they look for is there."""
        self.open_ledger(sandbox.run)
        await self._hooks.prepare(sandbox.point)
        self.serve(sandbox)
        sandbox.sync()
        await self._hooks.attach(sandbox.point)
        if not sandbox.launched:
            sandbox.reset_flows((socket.IPPROTO_TCP, socket.IPPROTO_UDP))

    async def recheck_flows(self, sandbox: Sandbox) -> None:
        """Return once the open flows that the run's policy no longer permits have been stopped."""
        await self._services.update(sandbox)
        await self._hooks.cut(sandbox.point)

    async def outflow(self, sandbox: Sandbox) -> Outflow | None:
        """Measure what the sandbox has written that has yet to leave. None means that nothing can have."""
        busy = self._services.busy(sandbox)
        entry = self._ledger.read(sandbox.run.number)
        direct = sandbox.unsent() if entry and entry.used["destinations"] else 0
        outflow = total([Outflow(direct, -direct), await self._services.outflow(sandbox)])
        return outflow if busy or outflow.unsent else None

    def stop_serving(self, run: Run) -> Awaitable[None]:
        """Have the broker reset an ended run's connections, or pause them if they may carry on."""
        if sandbox := self.sandbox_of(run):
            sandbox.sync_stalling()
            if run.keeps_connections:
                return self._services.update(sandbox)
        return self._services.end(run)

    async def reset_flows(self, sandbox: Sandbox) -> None:
        sandbox.reset_flows()
        await self._hooks.cut(sandbox.point)

    async def dismantle(self, sandbox: Sandbox) -> None:
        if sandbox.entry.freezes:
            await self._services.end(sandbox.run)
        if sandbox.cgroup and sandbox.launched:
            # Its hooks are never taken off: they go with the cgroup, after its last socket.
            deadline = time.monotonic() + EMPTYING_SECONDS
            while not placement.remove(sandbox.cgroup) and time.monotonic() < deadline:
                sandbox.cgroup.kill()
                await asyncio.sleep(POLL_SECONDS)
        else:
            if sandbox.run.life.stated_end:
                # A flow that could not be reset at the end still holds what was refused, and would send it.
                sandbox.reset_flows()
            await self._hooks.detach(sandbox.point)
            sandbox.thaw()
        self._remove(sandbox)

    def forget_sandbox(self, run: Run) -> None:
        """Drop what is left of a start that failed. A hook that could not be taken off denies everything."""
        if sandbox := self.sandbox_of(run):
            self._remove(sandbox)
        run.record.attach_point, run.record.aliases = None, []

    def sweep(self, strays: dict[int, MapContents], open_runs: Iterable[int]) -> None:
        """Remove these sandboxes from the maps, and the ledger of every run but these."""
        for number, held in strays.items():
            self._tables.remove_sandbox(number)
            Grants(self._tables, number, held).clear()
            for key in held.networks:
                self._tables.remove_network(key)
        self._ledger.sweep(set(open_runs))

    def _remove(self, sandbox: Sandbox) -> None:
        self._services.close(sandbox)
        sandbox.clear()
        self._dismantled[sandbox.run.number] = self._sandboxes.pop(sandbox.run.number).reach

    def _ledger_end(self, run: Run, wanted: End | None) -> End | None:
        entry = self._ledger.read(run.number)
        if entry is None or entry.ended_at is None:
            return None
        reason = wanted.reason if wanted and wanted.state == entry.state else None
        return End(entry.state, END_REASONS.get(entry.reason, reason), wall_time(entry.ended_at))
