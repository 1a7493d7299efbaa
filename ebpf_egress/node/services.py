"""Wires each sandbox to the resolver and the broker."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Awaitable
from dataclasses import dataclass, field

from ebpf_egress.config.settings import Settings
from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.orig_dst import OrigDstTable, Tickets
from ebpf_egress.model.reasons import Reason
from ebpf_egress.node.dns_policy import DnsPolicy
from ebpf_egress.node.listeners import listen
from ebpf_egress.node.workers import BrokerPool, Flow, Located, RunView, reset
from ebpf_egress.resolver.limits import Allowance
from ebpf_egress.resolver.service import Resolver
from ebpf_egress.resolver.upstream import Upstream, system_servers
from ebpf_egress.runs import changes, denials
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.records import Json
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.sandbox import Sandbox

DNS_PORT = 53
ACCEPTS_AT_A_TIME = 4
CONNECTIONS_A_SECOND = 1000  # for each sandbox, after a second's worth at once
OUT_OF_FILES_SECONDS = 0.1


@dataclass
class _Served:
    sandbox: Sandbox
    gate: DnsPolicy
    resolver: Resolver
    streams: list[socket.socket] = field(default_factory=list)
    view: RunView | None = None
    pace: Allowance = field(default_factory=lambda: Allowance(share=1, burst=1))


class Services:
    def __init__(self, registry: Registry, settings: Settings, pins: str) -> None:
        self._registry = registry
        self._loop = asyncio.get_running_loop()
        self._tickets = Tickets(pins)
        self._upstream = Upstream(list(settings.upstream_dns) or system_servers())
        self._served: dict[int, _Served] = {}
        self.broker = BrokerPool(
            self,
            workers=settings.broker_workers,
            pin_dir=pins,
            ca_dir=settings.ca_dir,
            credentials_dir=settings.credentials_dir,
            upstream_ca=settings.upstream_ca,
        )

    def open(self, sandbox: Sandbox) -> None:
        desk = OrigDstTable(self._tickets, sandbox.number)
        gate = DnsPolicy(self._registry, sandbox, desk)
        served = self._served[sandbox.number] = _Served(sandbox, gate, Resolver(self._upstream, gate))
        namespace, hosts = self._registry.hooks.listening_place(sandbox)
        entry = sandbox.entry
        for family, host in enumerate(hosts):
            try:
                with namespaces.entered(namespace):
                    datagrams = listen(host, socket.SOCK_DGRAM, entry.datagram_port[family])
                    served.resolver.serve_datagrams(datagrams)
                    served.streams.append(
                        stream := listen(host, socket.SOCK_STREAM, entry.stream_port[family])
                    )
            except OSError as error:
                if error.errno == errno.EAFNOSUPPORT:
                    continue  # a kernel without IPv6
                raise
            desk.claim(datagrams)
            desk.claim(stream)
            entry.datagram_port[family], entry.stream_port[family] = _port(datagrams), _port(stream)
            self._await_connections(served, stream)

    def close(self, sandbox: Sandbox) -> None:
        if served := self._served.pop(sandbox.number, None):
            served.resolver.close()
            for stream in served.streams:
                self._loop.remove_reader(stream.fileno())
                stream.close()
        self._tickets.forget(sandbox.number)

    def update(self, run: Run) -> Awaitable[None]:
        served = self._served.get(run.sandbox.number) if run.sandbox else None
        return self.broker.update(_view(served)) if served else asyncio.sleep(0)

    def end(self, run: Run) -> Awaitable[None]:
        return self.broker.end(run.number)

    def busy(self, run: Run) -> bool:
        served = self._served.get(run.sandbox.number) if run.sandbox else None
        for stream in served.streams if served else ():
            assert served
            self._accept(served, stream)  # what still waits there was sent, too
        return self.broker.busy(run.number)

    async def locate(self, run: int, host: str, port: int) -> Located:
        live = self._registry.runs.get(run)
        served = self._served.get(live.sandbox.number) if live and live.sandbox and live.active else None
        if served is None:
            return Located(Reason.RUN_ENDED, 0, [], 0)
        return await served.gate.locate(self._upstream, host, port)

    def record(self, run: int, events: list[Json]) -> None:
        live = self._registry.runs.get(run)
        if live is None:
            return
        for event in events:
            if event.get("decision") == "deny":
                live.denials.count(denials.row_of(event), event.get("count", 1))
                live.unsaved = True
        about = live.event("decision")
        self._registry.journal.emit_decisions([about | event for event in events])
        self.broker.set_log_writable(self._registry.journal.writable)

    async def narrow(self, run: int, drop: list[str]) -> None:
        await changes.narrow(self._registry, self._registry.runs[run], drop, {"by": "agent", "uid": None})

    def _await_connections(self, served: _Served, stream: socket.socket) -> None:
        if stream.fileno() >= 0:
            self._loop.add_reader(stream.fileno(), self._accept, served, stream)

    def _accept(self, served: _Served, stream: socket.socket) -> None:
        for _ in range(ACCEPTS_AT_A_TIME):
            try:
                connection, peer = stream.accept()
            except BlockingIOError:
                return
            except OSError:
                self._pause(served, stream, OUT_OF_FILES_SECONDS)
                return
            with contextlib.ExitStack() as unless_taken:
                unless_taken.callback(reset, connection)
                if served.gate.desk.check_connection(peer, connection) and served.sandbox.run.active:
                    unless_taken.pop_all()
                    self._pass_on(served, connection)
            served.pace.spend(1 / CONNECTIONS_A_SECOND, uptime())
            if delay := served.pace.delay(uptime()):
                self._pause(served, stream, delay)
                return

    def _pause(self, served: _Served, stream: socket.socket, seconds: float) -> None:
        """Its connections wait in the listener's queue, and past that in the sandbox's own connect()."""
        self._loop.remove_reader(stream.fileno())
        self._loop.call_later(seconds, self._await_connections, served, stream)

    def _pass_on(self, served: _Served, connection: socket.socket) -> None:
        ticket = served.gate.desk.last
        if ticket.port == DNS_PORT:
            served.resolver.serve_connection(connection)
            return
        process = ticket.process
        flow = Flow(
            str(ticket.address), ticket.port, process.pid, process.comm.decode(errors="backslashreplace")
        )
        self.broker.set_log_writable(self._registry.journal.writable)
        self.broker.hand_over(connection, _view(served), flow)


def _port(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def _view(served: _Served) -> RunView:
    run, view = served.sandbox.run, served.view
    if view is None or (view.number, view.revision) != (run.number, run.revision):
        record = run.record
        shares = {
            rule.id: run.rule_numbers[rule.id] for rule in run.policy.rules if rule.bytes_out is not None
        }
        view = served.view = RunView(
            run.number,
            run.id,
            tuple(record.aliases),
            run.policy,
            shares,
            record.clock_offset,
            record.observe,
            run.revision,
        )
    return view
