"""The daemon's side of the broker: it starts the workers and passes them connections and policies."""

from __future__ import annotations

import asyncio
import itertools
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ebpf_egress.broker import limits
from ebpf_egress.errors import EgressError
from ebpf_egress.ipc.channel import Channel
from ebpf_egress.model.reasons import Reason

if TYPE_CHECKING:
    from ebpf_egress.policy.effective import Policy

API_ADDRESS = "192.0.0.8"
BATCH_SECONDS = 0.004
# By default glibc gives each freed buffer of a bulk transfer back to the kernel, and faults the next one in.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(limits.MIB), "MALLOC_TRIM_THRESHOLD_": str(8 * limits.MIB)}


class Flow(NamedTuple):
    """Where the client asked to connect, and which process asked, as the kernel saw it."""

    address: str
    port: int
    pid: int = 0
    comm: str = ""


class Located(NamedTuple):
    reason: Reason
    name: int
    addresses: list[str]
    ttl: float


@dataclass(frozen=True)
class RunView:
    """What a worker knows of a run. `revision` rises with each change."""

    number: int
    id: str
    aliases: tuple[str, ...]
    policy: Policy
    shares: dict[str, int]
    clock_offset: float
    observe: bool
    revision: int

    def to_wire(self) -> dict[str, Any]:
        return {**vars(self), "aliases": list(self.aliases), "policy": self.policy.to_json()}


class BrokerHost(Protocol):
    async def locate(self, run: int, host: str, port: int) -> Located:
        """Resolve a host, debit its name and guard its addresses. The broker dials only these."""

    def record(self, run: int, events: list[dict[str, Any]]) -> None:
        """Log decision events. One with a `count` stands for that many."""

    async def narrow(self, run: int, drop: list[str]) -> None:
        """Narrow a run at its agent's request, and return once that is in force."""


def reset(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


@dataclass(eq=False)
class _Worker:
    process: subprocess.Popen[bytes]
    channel: Channel = field(init=False)
    runs: dict[int, _Placed] = field(default_factory=dict)
    waiting: dict[int, asyncio.Future[None]] = field(default_factory=dict)


@dataclass
class _Placed:
    worker: _Worker
    revision: int = -1
    connections: int = 0
    drained: int = 0
    refused: int = 0


class BrokerPool:
    """Each run sticks to one worker. Workers start on first need and exit when their channel closes."""

    def __init__(
        self,
        host: BrokerHost,
        *,
        workers: int,
        pin_dir: str,
        ca_dir: str,
        credentials_dir: str,
        upstream_ca: str | None,
    ) -> None:
        self._host = host
        self._size = max(1, workers)
        self._settings = {
            "pin_dir": pin_dir,
            "ca_dir": ca_dir,
            "credentials_dir": credentials_dir,
            "upstream_ca": upstream_ca,
        }
        self._workers: list[_Worker] = []
        self._runs: dict[int, _Placed] = {}
        self._log_writable = True
        self._calls = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def hand_over(self, sock: socket.socket, view: RunView, flow: Flow) -> None:
        """Give a steered connection to the run's worker. The socket is no longer the caller's."""
        try:
            placed = self._runs.get(view.number) or self._place(view.number)
        except OSError:
            reset(sock)
            self._record_refusal(view.number, Reason.SERVICE_DOWN, flow, 1)
            return
        if placed.connections >= limits.CONNECTIONS:
            reset(sock)
            placed.refused += 1
            if placed.refused == 1:
                asyncio.get_running_loop().call_later(1, self._report_refused, view.number, placed, flow)
            return
        if view.revision > placed.revision:
            placed.revision = view.revision
            placed.worker.channel.send(["view", None, view.to_wire()])
        placed.connections += 1
        placed.worker.channel.send(["connection", view.number, *flow], sock)

    async def update(self, view: RunView) -> None:
        """Return once the new policy is in force, and the open flows that it does not permit are cut."""
        if placed := self._runs.get(view.number):
            placed.revision = max(placed.revision, view.revision)
            await self._call(placed.worker, "view", view.to_wire())

    def end(self, run: int) -> asyncio.Future[None]:
        """Reset the run's connections and forget it. The future is done once its last event is recorded."""
        placed = self._runs.pop(run, None)
        if placed is None:
            done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            done.set_result(None)
            return done
        del placed.worker.runs[run]
        self._report_refused(run, placed, None)
        return self._call(placed.worker, "end", run)

    def set_log_writable(self, writable: bool) -> None:
        if writable != self._log_writable:
            self._log_writable = writable
            for worker in self._workers:
                worker.channel.send(["log", writable])

    def busy(self, run: int) -> bool:
        """Whether something that the run sent may still be on its way through the broker."""
        placed = self._runs.get(run)
        return placed is not None and placed.connections > placed.drained

    async def close(self) -> None:
        await asyncio.gather(*(self.end(run) for run in list(self._runs)))
        for worker in list(self._workers):
            worker.channel.close()

    def _place(self, run: int) -> _Placed:
        worker = min(self._workers, key=lambda worker: len(worker.runs), default=None)
        if worker is None or (worker.runs and len(self._workers) < self._size):
            worker = self._start()
        placed = self._runs[run] = worker.runs[run] = _Placed(worker)
        return placed

    def _start(self) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "ebpf_egress.broker.worker"]
            # In its own process group, so that Ctrl-C reaches only the daemon, which then ends it in order.
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | MALLOC,
                process_group=0,
            )
        worker = _Worker(process)
        worker.channel = Channel(
            ours, lambda message: self._receive(worker, message), lambda: self._lost(worker), BATCH_SECONDS
        )
        worker.channel.send(["settings", self._settings])
        worker.channel.send(["log", self._log_writable])
        self._workers.append(worker)
        return worker

    def _lost(self, worker: _Worker) -> None:
        """Its connections died with it. The next one starts another worker."""
        self._workers.remove(worker)
        worker.process.kill()
        worker.process.wait()
        for run, placed in worker.runs.items():
            del self._runs[run]
            if placed.connections:
                self._record_refusal(run, Reason.SERVICE_DOWN, None, placed.connections)
        for future in worker.waiting.values():
            if not future.done():
                future.set_result(None)
        worker.waiting.clear()

    def _call(self, worker: _Worker, name: str, argument: object) -> asyncio.Future[None]:
        """A worker that does not answer is killed: it must not go on serving under an old policy."""
        loop = asyncio.get_running_loop()
        call = next(self._calls)
        future = worker.waiting[call] = loop.create_future()
        loop.call_later(
            limits.WORKER_SECONDS, lambda: worker.channel.close() if call in worker.waiting else None
        )
        worker.channel.send([name, call, argument])
        return future

    def _receive(self, worker: _Worker, message: list[Any]) -> None:
        match message:
            case ["events", run, events]:
                self._host.record(run, events)
            case ["connections", run, closed, drained]:
                if placed := worker.runs.get(run):
                    placed.connections -= closed
                    placed.drained += drained
            case ["done", call]:
                future = worker.waiting.pop(call, None)
                if future and not future.done():
                    future.set_result(None)
            case ["locate", call, run, host, port]:
                self._spawn(self._locate(worker, call, run, host, port))
            case ["narrow", call, run, drop]:
                self._spawn(self._narrow(worker, call, run, drop))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _locate(self, worker: _Worker, call: int, run: int, host: str, port: int) -> None:
        located = Located(Reason.SERVICE_DOWN, 0, [], 0)
        try:
            located = await self._host.locate(run, host, port)
        finally:
            worker.channel.send(["answer", call, list(located)])

    async def _narrow(self, worker: _Worker, call: int, run: int, drop: list[str]) -> None:
        problem: str | None = "the node could not narrow this run"
        try:
            await self._host.narrow(run, drop)
            problem = None
        except EgressError as error:
            problem = str(error)
        finally:
            worker.channel.send(["answer", call, problem])

    def _report_refused(self, run: int, placed: _Placed, flow: Flow | None) -> None:
        if placed.refused:
            self._record_refusal(run, Reason.RATE_LIMITED, flow, placed.refused)
            placed.refused = 0

    def _record_refusal(self, run: int, reason: Reason, flow: Flow | None, count: int) -> None:
        event = {
            "event": "decision",
            "decision": "deny",
            "reason": reason.slug,
            "layer": "connect",
            "protocol": "tcp",
            "destination": {"host": None, "ip": flow and flow.address, "port": flow and flow.port},
            "rule": None,
            "debit": {"bytes_out": 0, "destinations": 0},
            "count": count,
        }
        self._host.record(run, [event])
