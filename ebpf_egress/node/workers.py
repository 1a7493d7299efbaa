"""Starts the broker's worker processes, and passes them connections and policies."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from ebpf_egress.audit.decisions import decision_event
from ebpf_egress.errors import EgressError
from ebpf_egress.ipc.channel import Channel
from ebpf_egress.ipc.sockets import reset
from ebpf_egress.model.events import DecisionEvent, EventDestination, Process
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import (
    MAX_RUN_CONNECTIONS,
    WORKER_REPLY_SECONDS,
    CallDone,
    ConnectionCounts,
    ForgetHostAddresses,
    ForgetRun,
    HostAddresses,
    LocateAnswer,
    LocateQuestion,
    MessageFromWorker,
    MessageToWorker,
    NarrowAnswer,
    NarrowQuestion,
    OriginalDestination,
    RecordDecisions,
    RunView,
    ServeConnection,
    SetLogWritable,
    UpdateRun,
    WorkerSettings,
)
from ebpf_egress.policy.decide.verdict import refused

BATCH_SECONDS = 0.004
# By default glibc gives each freed buffer of a bulk transfer back to the kernel, and faults the next one in.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_TRIM_THRESHOLD_": str(8 << 20)}

_DECODER = msgspec.json.Decoder(MessageFromWorker)


class BrokerHost(Protocol):
    """The workers need these services of the daemon."""

    async def locate(self, run: int, host: str, port: int, process: Process | None) -> HostAddresses:
        """Resolve a host, debit its name and guard its addresses. The broker dials only these."""

    def record(self, run: int, events: list[DecisionEvent]) -> None:
        """Add the run's identity to decision events and log them. One with a `count` stands for that many."""

    async def narrow(self, run: int, drop: list[str]) -> None:
        """Narrow a run at its agent's request, and return once that is in force."""


@dataclass(eq=False)
class _WorkerProcess:
    process: subprocess.Popen[bytes]
    channel: Channel[MessageToWorker, MessageFromWorker] = field(init=False)
    runs: dict[int, "_WorkerAssignment"] = field(default_factory=dict)
    waiting: dict[int, asyncio.Future[None]] = field(default_factory=dict)


@dataclass
class _WorkerAssignment:
    """This ties one run to its worker, and counts the run's connections there."""

    worker: _WorkerProcess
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
        self._settings = WorkerSettings(pin_dir, ca_dir, credentials_dir, upstream_ca)
        self._workers: list[_WorkerProcess] = []
        self._runs: dict[int, _WorkerAssignment] = {}
        self._log_writable = True
        self._calls = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def hand_over(self, sock: socket.socket, view: RunView, destination: OriginalDestination) -> None:
        """Give a steered connection to the run's worker. The socket is no longer the caller's."""
        run = view.number
        try:
            assignment = self._runs.get(run) or self._assign(run)
        except OSError:
            reset(sock)
            self._record_refusal(run, Reason.SERVICE_DOWN, destination, 1)
            return
        if assignment.connections >= MAX_RUN_CONNECTIONS:
            reset(sock)
            assignment.refused += 1
            if assignment.refused == 1:
                asyncio.get_running_loop().call_later(1, self._report_refused, run, assignment, destination)
            return
        if view.revision > assignment.revision:
            assignment.revision = view.revision
            assignment.worker.channel.send(UpdateRun(view))
        assignment.connections += 1
        assignment.worker.channel.send(ServeConnection(run, destination), sock)

    async def update(self, view: RunView) -> None:
        """Return once the new policy is in force, and the open flows that it does not permit are cut."""
        if assignment := self._runs.get(view.number):
            assignment.revision = max(assignment.revision, view.revision)
            call = next(self._calls)
            await self._call(assignment.worker, call, UpdateRun(view, call))

    def end(self, run: int) -> asyncio.Future[None]:
        """Reset the run's connections and forget it. The future is done once its last event is recorded."""
        assignment = self._runs.pop(run, None)
        if assignment is None:
            done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            done.set_result(None)
            return done
        del assignment.worker.runs[run]
        self._report_refused(run, assignment, None)
        call = next(self._calls)
        return self._call(assignment.worker, call, ForgetRun(call, run))

    def set_log_writable(self, writable: bool) -> None:
        if writable != self._log_writable:
            self._log_writable = writable
            self._broadcast(SetLogWritable(writable))

    def forget_host_addresses(self) -> None:
        """Make the workers locate every host again. Call this when the node gains an address."""
        self._broadcast(ForgetHostAddresses())

    def busy(self, run: int) -> bool:
        """Say whether something that the run sent may still be on its way through the broker."""
        assignment = self._runs.get(run)
        return assignment is not None and assignment.connections > assignment.drained

    async def close(self) -> None:
        await asyncio.gather(*(self.end(run) for run in list(self._runs)))
        for worker in list(self._workers):
            worker.channel.close()

    def _broadcast(self, message: MessageToWorker) -> None:
        for worker in self._workers:
            worker.channel.send(message)

    def _assign(self, run: int) -> _WorkerAssignment:
        worker = min(self._workers, key=lambda worker: len(worker.runs), default=None)
        if worker is None or (worker.runs and len(self._workers) < self._size):
            worker = self._start()
        assignment = self._runs[run] = worker.runs[run] = _WorkerAssignment(worker)
        return assignment

    def _start(self) -> _WorkerProcess:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "ebpf_egress.broker.worker"]
            # It gets its own process group, so that Ctrl-C reaches only the daemon, which ends it in order.
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | MALLOC,
                process_group=0,
            )
        worker = _WorkerProcess(process)
        worker.channel = Channel(
            ours,
            _DECODER.decode,
            lambda message: self._receive(worker, message),
            lambda: self._lost(worker),
            BATCH_SECONDS,
        )
        worker.channel.send(self._settings)
        worker.channel.send(SetLogWritable(self._log_writable))
        self._workers.append(worker)
        return worker

    def _lost(self, worker: _WorkerProcess) -> None:
        """Reap a worker and log the connections that died with it. The next connection starts another."""
        self._workers.remove(worker)
        worker.process.kill()
        worker.process.wait()
        for run, assignment in worker.runs.items():
            del self._runs[run]
            if assignment.connections:
                self._record_refusal(run, Reason.SERVICE_DOWN, None, assignment.connections)
        for future in worker.waiting.values():
            if not future.done():
                future.set_result(None)
        worker.waiting.clear()

    def _call(self, worker: _WorkerProcess, call: int, message: MessageToWorker) -> asyncio.Future[None]:
        """Send a message that needs a reply. A silent worker is killed, lest it serve under an old policy."""
        loop = asyncio.get_running_loop()
        future = worker.waiting[call] = loop.create_future()
        loop.call_later(
            WORKER_REPLY_SECONDS, lambda: worker.channel.close() if call in worker.waiting else None
        )
        worker.channel.send(message)
        return future

    def _receive(self, worker: _WorkerProcess, message: MessageFromWorker) -> None:
        match message:
            case RecordDecisions(run, events):
                self._host.record(run, events)
            case ConnectionCounts(run, closed, drained):
                if assignment := worker.runs.get(run):
                    assignment.connections -= closed
                    assignment.drained += drained
            case CallDone(call):
                future = worker.waiting.pop(call, None)
                if future and not future.done():
                    future.set_result(None)
            case LocateQuestion():
                self._spawn(self._locate(worker, message))
            case NarrowQuestion():
                self._spawn(self._narrow(worker, message))

    def _spawn(self, work: Coroutine[object, object, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _locate(self, worker: _WorkerProcess, question: LocateQuestion) -> None:
        located = HostAddresses(Reason.SERVICE_DOWN)
        try:
            located = await self._host.locate(question.run, question.host, question.port, question.process)
        finally:
            worker.channel.send(LocateAnswer(question.call, located))

    async def _narrow(self, worker: _WorkerProcess, question: NarrowQuestion) -> None:
        problem: str | None = "the node could not narrow this run"
        try:
            await self._host.narrow(question.run, question.drop)
            problem = None
        except EgressError as error:
            problem = str(error)
        finally:
            worker.channel.send(NarrowAnswer(question.call, problem))

    def _report_refused(
        self, run: int, assignment: _WorkerAssignment, destination: OriginalDestination | None
    ) -> None:
        if assignment.refused:
            self._record_refusal(run, Reason.RATE_LIMITED, destination, assignment.refused)
            assignment.refused = 0

    def _record_refusal(self, run: int, reason: Reason, to: OriginalDestination | None, count: int) -> None:
        """Log one denial for `count` connections that no worker judged."""
        destination = EventDestination(None, to.address, to.port) if to else EventDestination()
        event = decision_event(refused(reason), layer="connect", protocol="tcp", destination=destination)
        event.class_ = msgspec.UNSET  # The policy was not consulted, so it is absent rather than "unknown".
        event.count = count
        self._host.record(run, [event])
