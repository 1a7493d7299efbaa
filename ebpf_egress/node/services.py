"""Connects each sandbox to the resolver and the broker."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ebpf_egress.audit.journal import Journal
from ebpf_egress.config.settings import Settings
from ebpf_egress.ipc.sockets import reset
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.orig_dst import OrigDstMaps, OrigDstTable
from ebpf_egress.model.events import BrokerEvent, DecisionEvent, FlowAtEnd, Process
from ebpf_egress.model.outflow import Outflow
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import (
    HoldAnswer,
    HoldQuestion,
    HostAddresses,
    OriginalDestination,
    RunView,
    WorkerSettings,
)
from ebpf_egress.node import listeners
from ebpf_egress.node.addresses import OwnAddresses
from ebpf_egress.node.broker_events import log_left_requests
from ebpf_egress.node.credentials.issuer import node_issuer
from ebpf_egress.node.dns_policy import SandboxDnsPolicy
from ebpf_egress.node.fd_store import FdStore
from ebpf_egress.node.worker_handover import claim_workers
from ebpf_egress.node.workers import BrokerPool
from ebpf_egress.policy.shares import is_metered
from ebpf_egress.resolver.limits import TokenBucket
from ebpf_egress.resolver.names import NodeNames
from ebpf_egress.resolver.service import Resolver
from ebpf_egress.runs import unlisted
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.credential_use import masked_alert
from ebpf_egress.runs.decisions import true_destination
from ebpf_egress.runs.failures import count_failure
from ebpf_egress.runs.hooks import Hooks
from ebpf_egress.runs.lifecycle import Phase
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.sandbox import Sandbox
from ebpf_egress.runs.table import RunTable

DNS_PORT = 53
ACCEPTS_AT_A_TIME = 4
CONNECTIONS_A_SECOND = 1000  # for each sandbox, after a second's worth at once
OUT_OF_FILES_SECONDS = 0.1
LAST_ANSWERS_SECONDS = 1.0
# More connections may queue up during a restart than a run may have open. For this long, the rest wait.
CATCH_UP_SECONDS = 10.0
CATCH_UP_PAUSE_SECONDS = 0.01


@dataclass
class _Served:
    sandbox: Sandbox
    orig_dst: OrigDstTable
    dns_policy: SandboxDnsPolicy
    resolver: Resolver
    streams: list[socket.socket] = field(default_factory=list)
    view: RunView | None = None
    catch_up_until: float = 0
    accept_rate: TokenBucket = field(default_factory=lambda: TokenBucket(share=1, burst=1))


class SandboxServices:
    """It is the enforcer's `Services`, and the broker pool's `BrokerHost`."""

    def __init__(
        self,
        settings: Settings,
        pins: str,
        runs: RunTable,
        hooks: Hooks,
        journal: Journal,
        addresses: OwnAddresses,
        narrow: Callable[[Run, list[str], str | None], Awaitable[None]],
        store: FdStore,
        hold: Callable[[HoldQuestion], Awaitable[HoldAnswer]],
    ) -> None:
        """`narrow` carries out an agent's own request to drop reach, or a rule's `then_drop`."""
        self.store, self._hold = store, hold
        self.kept_listeners: set[int] = set()
        """These sandboxes have the last daemon's listeners, so their lookups and connections only waited."""
        self._accepting = True
        self._runs, self._hooks, self._journal = runs, hooks, journal
        self._addresses, self._narrow = addresses, narrow
        self._loop = asyncio.get_running_loop()
        self._ledger, self._orig_dst = Ledger(pins), OrigDstMaps(pins)
        self.names = NodeNames(settings.upstream_dns, settings.proxy, self._forget_answers)
        self._served: dict[int, _Served] = {}  # by the sandbox's number
        self._in_flight_dir = settings.in_flight_dir
        workers = WorkerSettings(
            pins,
            settings.ca_dir,
            settings.credentials_dir,
            settings.in_flight_dir,
            settings.upstream_ca,
            proxy=settings.proxy,
        )
        self.issuer = node_issuer(settings)
        workers = replace(workers, credential_sources=tuple(self.issuer.sources))
        self.broker = BrokerPool(self, settings.broker_workers, workers, self.issuer)

    def open(self, sandbox: Sandbox) -> None:
        orig_dst = OrigDstTable(self._orig_dst, sandbox.number)
        policy = SandboxDnsPolicy(
            sandbox, orig_dst, self._ledger, self._journal, self._addresses.current, self.names
        )
        served = _Served(sandbox, orig_dst, policy, Resolver(self.names, policy))
        self._served[sandbox.number] = served
        namespace, hosts = self._hooks.listening_place(sandbox)
        if sockets := listeners.claim_listeners(self.store, sandbox.number, namespace):
            self.kept_listeners.add(sandbox.number)
            served.catch_up_until = uptime() + CATCH_UP_SECONDS
        else:
            sockets = listeners.open_listeners(namespace, hosts, sandbox.entry)
        for listener in sockets:
            if listener.type == socket.SOCK_DGRAM:
                served.resolver.serve_datagrams(listener)
            else:
                served.streams.append(listener)
                self._await_connections(served, listener)
        for listener in sockets:
            orig_dst.register_listener(listener)
        sandbox.entry = listeners.with_ports(sandbox.entry, sockets)
        if not sandbox.cgroup and (steering := self._hooks.steering_namespace):
            listeners.store_steering(self.store, steering)
        listeners.store_listeners(self.store, sandbox.number, namespace, sockets)
        rules = sandbox.run.policy.rules if sandbox.run.life.phase is Phase.STARTING else ()
        if any(rule.inspects(to) for rule in rules for to in rule.destinations):
            self.broker.expect(sandbox.run.number)

    def close(self, sandbox: Sandbox) -> None:
        listeners.drop_listeners(self.store, sandbox.number)
        self.kept_listeners.discard(sandbox.number)
        if served := self._served.pop(sandbox.number, None):
            served.resolver.close()
            for stream in served.streams:
                self._loop.remove_reader(stream.fileno())
                stream.close()
        self._orig_dst.forget(sandbox.number)

    def resume(self) -> None:
        """Replace the last daemon's store and adopt its workers. Call this once its sandboxes are open."""
        left = claim_workers(self.store)
        self.store.start()
        self.record_left()
        if left:
            # If a narrowing reached only the kernel, the stored policy is wider than the worker's own.
            views = {
                served.sandbox.run.number: _view(served)
                for served in self._served.values()
                if (served.sandbox.run.active or served.sandbox.run.keeps_connections)
                and served.sandbox.entry.narrowings <= served.sandbox.run.record.narrowings
            }
            self.broker.adopt(*left, views)

    async def stop_accepting(self) -> None:
        """Leave new queries and connections in the listeners' queues, and answer the queries under way."""
        self._accepting = False
        for served in self._served.values():
            for stream in served.streams:
                self._loop.remove_reader(stream.fileno())
        await asyncio.gather(*(s.resolver.drain(LAST_ANSWERS_SECONDS) for s in self._served.values()))

    async def leave(self) -> None:
        """Leave the listeners and the workers for the next daemon."""
        self.store.maintain()
        await self.broker.leave(self.store)
        if not self._served:
            self.store.stop()

    def update(self, sandbox: Sandbox) -> Awaitable[None]:
        served = self._served.get(sandbox.number)
        if not served:
            return asyncio.sleep(0)
        served.dns_policy.reset_shared_tunnels()
        return self.broker.update(_view(served))

    def end(self, run: Run) -> Awaitable[None]:
        self.record_left()
        return self.broker.end(run.number)

    async def outflow(self, sandbox: Sandbox) -> Outflow:
        return await self.broker.outflow(sandbox.run.number)

    def busy(self, sandbox: Sandbox) -> bool:
        if self._accepting and (served := self._served.get(sandbox.number)):
            for stream in served.streams:
                self._accept(served, stream)  # What still waits in the listener's queue was sent, too.
        return self.broker.busy(sandbox.run.number)

    async def locate(self, run: int, host: str, port: int, process: Process | None) -> HostAddresses:
        asking = self._runs.open.get(run)
        point = asking.record.attach_point if asking and asking.active else None
        if served := point and self._served.get(point.number):
            return await served.dns_policy.locate(host, port, process)
        return HostAddresses(Reason.RUN_ENDED)

    async def reach_warnings(self, run: Run, rule_ids: list[str]) -> list[str]:
        point = run.record.attach_point
        served = point and self._served.get(point.number)
        return await served.dns_policy.finder.warnings(rule_ids) if served else []

    def record(self, run: int, events: Sequence[BrokerEvent]) -> None:
        owner = self._runs.open.get(run)
        if owner is None:
            return
        for event in events:
            owner.own(event)
            event.destination = true_destination(owner, event.destination)
            if isinstance(event, DecisionEvent) and event.decision == "deny":
                owner.denials.count(event)
                owner.unsaved = True
            count_failure(owner, event)
            if isinstance(event, DecisionEvent) and event.credential_owners:
                owner.credential_use.count(event)
                owner.unsaved = True
        self._journal.emit_decisions(events)
        self.broker.set_log_writable(self._journal.writable)

    def credential_masked(self, run: int, name: str, host: str) -> None:
        if owner := self._runs.open.get(run):
            self._journal.emit(owner.own(masked_alert(owner.id, name, host)))

    def record_cut(self, run: int, flow: FlowAtEnd) -> None:
        if owner := self._runs.open.get(run):
            owner.open_flows.append(flow)

    def record_left(self) -> None:
        log_left_requests(self._in_flight_dir, self._runs, self._journal)

    def log_seq(self) -> int:
        return self._journal.log.head.seq

    async def narrow(self, run: int, drop: list[str], rule: str | None) -> None:
        await self._narrow(self._runs.open[run], drop, rule)

    async def hold(self, question: HoldQuestion) -> HoldAnswer:
        return await self._hold(question)

    def _forget_answers(self) -> None:
        self.broker.forget_host_addresses()
        for served in self._served.values():
            served.sandbox.reach.grants.epoch += 1

    def _await_connections(self, served: _Served, stream: socket.socket) -> None:
        if self._accepting and stream.fileno() >= 0:
            self._loop.add_reader(stream.fileno(), self._accept, served, stream)

    def _accept(self, served: _Served, stream: socket.socket) -> None:
        for _ in range(ACCEPTS_AT_A_TIME):
            if delay := served.resolver.accept_pause():
                self._pause(served, stream, delay)
                return
            if uptime() < served.catch_up_until and self.broker.is_full(served.sandbox.run.number):
                self._pause(served, stream, CATCH_UP_PAUSE_SECONDS)
                return
            try:
                connection, peer = stream.accept()
            except BlockingIOError:
                return
            except OSError:
                self._pause(served, stream, OUT_OF_FILES_SECONDS)
                return
            with contextlib.ExitStack() as unless_taken:
                unless_taken.callback(reset, connection)
                destination = served.orig_dst.verify_connection(peer, connection)
                if destination and (served.sandbox.run.active or served.sandbox.run.keeps_connections):
                    unless_taken.pop_all()
                    self._dispatch(served, connection, destination)
            served.accept_rate.spend(1 / CONNECTIONS_A_SECOND, uptime())
            if delay := served.accept_rate.delay(uptime()):
                self._pause(served, stream, delay)
                return

    def _pause(self, served: _Served, stream: socket.socket, seconds: float) -> None:
        """Its connections wait in the listener's queue, and past that in the sandbox's own connect()."""
        self._loop.remove_reader(stream.fileno())
        self._loop.call_later(seconds, self._await_connections, served, stream)

    def _dispatch(self, served: _Served, connection: socket.socket, destination: OriginalDestination) -> None:
        if destination.port == DNS_PORT:
            served.resolver.serve_connection(connection, destination.process)
        else:
            sandbox = served.sandbox
            if names := sandbox.reach.names_at(destination.address, destination.port):
                destination = replace(destination, names=names)
            if host := sandbox.reach.relayed_host(sandbox.run, destination.address, destination.port):
                destination = OriginalDestination(
                    destination.address, destination.port, destination.process, host
                )
            elif served.sandbox.run.record.recovery.explains:
                host = unlisted.host_at(served.sandbox.reach.grants, destination.address, destination.port)
                destination = replace(destination, unlisted_host=host)
            self.broker.set_log_writable(self._journal.writable)
            self.broker.hand_over(connection, _view(served), destination)


def _view(served: _Served) -> RunView:
    run, view, shared = served.sandbox.run, served.view, served.sandbox.reach.coalescing.shared
    state = run.number, run.revision, shared, run.stalls, run.keeps_connections
    if view is None or (view.number, view.revision, view.shared, view.stalls, view.paused) != state:
        budgeted = (
            rule.id for rule in (*run.policy.rules, *run.denials.once) if is_metered(run.policy.budget, rule)
        )
        view = served.view = RunView(
            number=run.number,
            id=run.id,
            aliases=tuple(run.record.aliases),
            policy=run.policy.to_stored(),
            budgeted_rules={rule_id: run.rule_numbers[rule_id] for rule_id in budgeted},
            clock_offset=run.record.clock_offset,
            observe=run.record.observe,
            revision=run.revision,
            shared=shared,
            asks=run.record.recovery.on_deny == "hold" or run.denials.once.offered,
            hold_for=run.record.recovery.hold_for,
            narrowings=run.record.narrowings,
            stalls=run.stalls,
            paused=run.keeps_connections,
            follows=run.record.took_connections_of,
        )
    return view
