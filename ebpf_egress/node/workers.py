"""Passes connections and policies to the broker's workers, and the workers from one daemon to the next."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import msgspec

from ebpf_egress.audit.decisions import decision_event
from ebpf_egress.errors import EgressError
from ebpf_egress.ipc.sockets import reset
from ebpf_egress.model.cookies import CookieDigests
from ebpf_egress.model.events import BrokerEvent, EventDestination, FlowAtEnd, Process
from ebpf_egress.model.outflow import NO_OUTFLOW, Outflow, total
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import (
    MAX_RUN_CONNECTIONS,
    ConnectionCounts,
    CredentialMasked,
    FlowCut,
    ForgetHostAddresses,
    ForgetRun,
    HoldAnswer,
    HoldQuestion,
    HoldWithdrawn,
    HostAddresses,
    LeftWorker,
    LocateAnswer,
    LocateQuestion,
    LoggedAnswer,
    LoggedQuestion,
    MeasureOutflow,
    MessageFromWorker,
    MessageToWorker,
    NarrowAnswer,
    NarrowQuestion,
    OriginalDestination,
    OutflowMeasured,
    RecordDecisions,
    ResumeWorker,
    RunView,
    ServeConnection,
    SetLogWritable,
    ShareCookies,
    SuspendWorker,
    TokenAnswer,
    TokenQuestion,
    UpdateRun,
    WorkerHandover,
    WorkerSettings,
)
from ebpf_egress.node.credentials.issuer import TokenIssuer
from ebpf_egress.node.fd_store import FdStore
from ebpf_egress.node.worker_handover import leave_workers
from ebpf_egress.node.worker_health import WorkerHealth
from ebpf_egress.node.worker_process import WorkerHandle, WorkerProcess, spawn_worker
from ebpf_egress.policy.decide.verdict import refused

MAX_DRAINING_WORKERS = 32
# Every run waits while the workers are suspended or resumed, so one that takes longer than this is killed.
HANDOVER_SECONDS = 5
# A draining worker outlives its last run by this long, so that a client can read why it was refused.
RETIRE_SECONDS = 2


class BrokerHost(Protocol):
    """The workers need these services of the daemon."""

    async def locate(self, run: int, host: str, port: int, process: Process | None) -> HostAddresses:
        """Resolve a host, debit its name and guard its addresses. The broker dials only these."""

    def record(self, run: int, events: Sequence[BrokerEvent]) -> None:
        """Add the run's identity to decision events and log them. One with a `count` stands for that many."""

    def record_cut(self, run: int, flow: FlowAtEnd) -> None:
        """Keep a flow for the run's `run_ended` event."""

    def record_left(self) -> None:
        """Log the requests that dead workers left on record."""

    def log_seq(self) -> int:
        """Give the number of the log's last record."""

    def credential_masked(self, run: int, name: str, host: str) -> None:
        """Raise the alert for an origin that echoed a credential."""

    async def narrow(self, run: int, drop: list[str], rule: str | None) -> None:
        """Narrow a run at its agent's request or on a rule's first use, and return once that is in force."""

    async def hold(self, question: HoldQuestion) -> HoldAnswer:
        """Answer once a denial is not, or no longer, held."""


@dataclass
class _WorkerAssignment:
    """This ties one run to a worker, and counts the run's connections there."""

    worker: WorkerProcess
    connections: int = 0
    drained: int = 0
    revision: int = -1
    refused: int = 0
    outflow: Outflow = NO_OUTFLOW


class BrokerPool:
    """A run's new connections all go to one worker. Workers start when a run may need one.

    After a restart, the last daemon's workers drain: they serve the connections that they have, and exit.
    """

    def __init__(self, host: BrokerHost, size: int, settings: WorkerSettings, issuer: TokenIssuer) -> None:
        self._issuer, issuer.publish = issuer, self._broadcast
        self.handed_over = False
        """The last daemon passed its workers on, so the connections that were open have survived."""
        self._host, self._size, self._settings = host, max(1, size), settings
        self._workers: dict[WorkerProcess, dict[int, _WorkerAssignment]] = {}  # The oldest comes first.
        self._runs: dict[int, _WorkerAssignment] = {}  # These take the new connections.
        self._expected: set[int] = set()  # These have inspected rules, whether or not they have connected.
        self._cookies: dict[int, CookieDigests] = {}  # Only a run that has met a restart has any.
        self._resuming: list[asyncio.Future[None]] = []
        self._health = WorkerHealth()
        self._log_writable = True
        self._leaving = False
        self._successors: dict[int, int] = {}  # A worker's message may still name the earlier run.
        self._unconfirmed: dict[WorkerProcess, LoggedAnswer] = {}  # These wait until the log is writable.
        self._tasks: set[asyncio.Task[None]] = set()
        self._held: dict[tuple[WorkerProcess, int], asyncio.Task[None]] = {}  # by the question's call

    @property
    def pids(self) -> list[int]:
        return [worker.handle.pid for worker in self._workers]

    @property
    def problem(self) -> str | None:
        """This says why inspected requests fail, if workers cannot start or keep dying."""
        return self._health.problem(time.monotonic())

    def expect(self, run: int) -> None:
        """Start the worker that a new run would get, so that it is ready by the run's first request."""
        self._expected.add(run)
        current = sum(not worker.draining for worker in self._workers)
        if current < self._size and current < len(self._expected.union(self._runs)):
            with contextlib.suppress(OSError):  # Its first connection tries again, and reports the failure.
                self._add(spawn_worker())

    def hand_over(self, sock: socket.socket, view: RunView, destination: OriginalDestination) -> None:
        """Give a steered connection to the run's worker. The socket is no longer the caller's."""
        run = view.number
        self._carry_on(view)
        try:
            assignment = self._runs.get(run) or self._assign(view)
        except OSError as error:
            self._health.cannot_start(error, time.monotonic())
            reset(sock)
            self._record_refusal(run, Reason.SERVICE_DOWN, destination, 1)
            return
        if self.is_full(run):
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
        self._carry_on(view)
        calls = []
        for assignment in self._assignments(view.number):
            assignment.revision = max(assignment.revision, view.revision)
            calls.append(assignment.worker.call(partial(UpdateRun, view)))
        await _all_done(calls)

    async def end(self, run: int) -> None:
        """Reset the run's connections and forget it. Return once its last event is recorded."""
        self._runs.pop(run, None)
        self._expected.discard(run)
        self._cookies.pop(run, None)
        self._successors = {old: new for old, new in self._successors.items() if new != run}
        calls = []
        for assignment in list(self._assignments(run)):
            del self._workers[assignment.worker][run]
            self._report_refused(run, assignment, None)
            calls.append(assignment.worker.call(partial(ForgetRun, run=run)))
            if assignment.worker.draining:
                asyncio.get_running_loop().call_later(
                    RETIRE_SECONDS, self._retire_if_drained, assignment.worker
                )
        await _all_done([*self._resuming, *calls])

    def set_log_writable(self, writable: bool) -> None:
        if writable != self._log_writable:
            self._log_writable = writable
            self._broadcast(SetLogWritable(writable))
        while writable and self._unconfirmed:
            worker, answer = self._unconfirmed.popitem()
            worker.channel.send(answer)

    def forget_host_addresses(self) -> None:
        """Make the workers locate every host again. Call this when the node gains an address."""
        self._broadcast(ForgetHostAddresses())

    def is_full(self, run: int) -> bool:
        """Say whether the run's next connection would be reset for being one too many."""
        return sum(each.connections for each in self._assignments(run)) >= MAX_RUN_CONNECTIONS

    def busy(self, run: int) -> bool:
        """Say whether something that the run sent may still be on its way through the broker."""
        return any(each.connections > each.drained for each in self._assignments(run))

    async def outflow(self, run: int) -> Outflow:
        """Ask the run's workers what their upstream connections have yet to deliver."""
        assignments = [each for each in self._assignments(run) if each.connections]
        await _all_done([each.worker.call(partial(MeasureOutflow, run=run)) for each in assignments])
        return total(each.outflow for each in assignments)

    async def leave(self, store: FdStore) -> None:
        """Suspend the workers and record their events. Leave those that have connections in the store.

        A call that is made after this never returns, since only the next daemon can carry it out.
        """
        self._leaving = True
        await _all_done([worker.call(SuspendWorker, HANDOVER_SECONDS) for worker in self._workers])
        for run, assignment in self._runs.items():
            self._report_refused(run, assignment, None)
        # A backlog may end in half a message, which the next daemon could not finish.
        wanted = [w for w in self._workers if self._has_connections(w) and not w.channel.backlog]
        # Past the limit, those with only idle connections go first, and then the oldest.
        wanted = sorted(wanted, key=lambda worker: worker.open_flows > 0)[-MAX_DRAINING_WORKERS:]
        kept = [worker for worker in self._workers if worker in wanted]
        counts = [{run: (a.connections, a.drained) for run, a in self._workers[w].items()} for w in kept]
        left = [LeftWorker(worker.handle.pid, runs) for worker, runs in zip(kept, counts, strict=True)]
        cookies = {run: list(digests) for run, digests in self._cookies.items()}
        stored = leave_workers(store, WorkerHandover(left, cookies), [w.handle for w in kept])
        for worker in list(self._workers):
            if stored and worker in kept:
                worker.channel.detach()
            else:
                worker.kill()

    def adopt(self, handover: WorkerHandover, handles: list[WorkerHandle], views: dict[int, RunView]) -> None:
        """Resume the last daemon's workers under these views. They end every run that has none."""
        self.handed_over = True
        self._cookies = {run: CookieDigests(given) for run, given in handover.cookies.items() if run in views}
        for left, handle in zip(handover.workers, handles, strict=True):
            worker = self._add(handle)
            runs = [run for run in left.connections if run in views]
            self._workers[worker] = {run: _WorkerAssignment(worker, *left.connections[run]) for run in runs}
            resume = partial(ResumeWorker, views=[views[run] for run in runs])
            self._resuming.append(worker.call(resume, HANDOVER_SECONDS))
            self._retire_if_drained(worker)

    async def resumed(self) -> None:
        """Return once each adopted worker has put its views in force and sent the events that it held."""
        await _all_done(self._resuming)
        self._resuming = []

    def _carry_on(self, view: RunView) -> None:
        """Give a run the connections of the one that it follows, if that has not been done."""
        old, new = view.follows, view.number
        for assignment in list(self._assignments(old)) if old else ():
            runs = self._workers[assignment.worker]
            runs[new], assignment.revision = runs.pop(old), view.revision
            assignment.worker.channel.send(UpdateRun(view))
            self._successors = {k: new if v == old else v for k, v in self._successors.items()} | {old: new}
        self._expected.discard(old)
        if old in self._runs:
            self._runs[new] = self._runs.pop(old)
        if old in self._cookies:
            self._cookies[new] = self._cookies.pop(old)

    def _assignments(self, run: int) -> Iterator[_WorkerAssignment]:
        return (runs[run] for runs in self._workers.values() if run in runs)

    def _has_connections(self, worker: WorkerProcess) -> bool:
        return any(assignment.connections for assignment in self._workers[worker].values())

    def _broadcast(self, message: MessageToWorker) -> None:
        for worker in self._workers:
            worker.channel.send(message)

    def _assign(self, view: RunView) -> _WorkerAssignment:
        run, current = view.number, [worker for worker in self._workers if not worker.draining]
        worker = min(current, key=lambda worker: len(self._workers[worker]), default=None)
        if worker is None or (self._workers[worker] and len(current) < self._size):
            worker = self._add(spawn_worker())
        worker.channel.send(UpdateRun(view))
        if run in self._cookies or any(self._assignments(run)):
            worker.channel.send(ShareCookies(run, list(self._cookies.get(run, ()))))
        self._runs[run] = self._workers[worker][run] = _WorkerAssignment(worker, revision=view.revision)
        return self._runs[run]

    def _add(self, handle: WorkerHandle) -> WorkerProcess:
        worker = WorkerProcess(handle, self._receive, self._lost)
        if not worker.draining:
            worker.channel.send(self._settings)
        worker.channel.send(SetLogWritable(self._log_writable))
        for token in self._issuer.tokens:
            worker.channel.send(token)
        self._workers[worker] = {}
        return worker

    def _retire_if_drained(self, worker: WorkerProcess) -> None:
        """Suspending a worker makes it send its last events, after which it can be killed."""
        if worker.draining and worker in self._workers and not self._has_connections(worker):
            worker.call(SuspendWorker).add_done_callback(lambda _: worker.kill())

    def _lost(self, worker: WorkerProcess) -> None:
        """Log the connections that died with a worker. The next connection starts another."""
        if child := worker.handle.child:
            self._health.died(child.returncode, time.monotonic())
        self._host.record_left()
        for key in [key for key in self._held if key[0] is worker]:
            self._held.pop(key).cancel()
        for run, assignment in self._workers.pop(worker).items():
            if child:
                del self._runs[run]
            if assignment.connections:
                self._record_refusal(run, Reason.SERVICE_DOWN, None, assignment.connections)

    def _receive(self, worker: WorkerProcess, message: MessageFromWorker) -> None:
        match message:
            case RecordDecisions(run, events):
                self._host.record(self._successors.get(run, run), events)
                if not worker.draining:
                    self._health.served()
            case LoggedQuestion(call):
                self._unconfirmed[worker] = LoggedAnswer(call, self._host.log_seq())
                self.set_log_writable(self._log_writable)
            case FlowCut(run, flow):
                self._host.record_cut(run, flow)
            case ConnectionCounts(run, closed, drained):
                if assignment := self._workers[worker].get(self._successors.get(run, run)):
                    assignment.connections -= closed
                    assignment.drained += drained
                    self._retire_if_drained(worker)
            case OutflowMeasured(run, outflow) if run in self._workers[worker]:
                self._workers[worker][run].outflow = outflow
            case ShareCookies(run) if run in self._workers[worker]:
                self._share_cookies(worker, message)
            case LocateQuestion():
                self._spawn(self._locate(worker, message))
            case TokenQuestion():
                self._spawn(self._renew_token(worker, message))
            case CredentialMasked(run, name, host):
                self._host.credential_masked(run, name, host)
            case NarrowQuestion():
                self._spawn(self._narrow(worker, message))
            case HoldQuestion(call):
                self._held[worker, call] = asyncio.create_task(self._hold(worker, message))
            case HoldWithdrawn(call) if (worker, call) in self._held:
                self._held.pop((worker, call)).cancel()

    def _share_cookies(self, source: WorkerProcess, message: ShareCookies) -> None:
        self._cookies.setdefault(message.run, CookieDigests()).add(message.digests)
        for assignment in self._assignments(message.run):
            if assignment.worker is not source:
                assignment.worker.channel.send(message)

    def _spawn(self, work: Coroutine[object, object, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _locate(self, worker: WorkerProcess, question: LocateQuestion) -> None:
        located = HostAddresses(Reason.SERVICE_DOWN)
        try:
            located = await self._host.locate(question.run, question.host, question.port, question.process)
        finally:
            worker.channel.send(LocateAnswer(question.call, located))

    async def _hold(self, worker: WorkerProcess, question: HoldQuestion) -> None:
        answer = HoldAnswer(question.call, None)
        try:
            answer = await self._host.hold(question)
        finally:
            # A daemon that is stopping leaves the question to the next.
            if self._held.pop((worker, question.call), None) and not self._leaving:
                worker.channel.send(answer)

    async def _renew_token(self, worker: WorkerProcess, question: TokenQuestion) -> None:
        try:
            await self._issuer.renew(question.name, question.identity, question.rejected)
        finally:
            if not self._leaving:  # Otherwise the worker asks the next daemon.
                worker.channel.send(TokenAnswer(question.call))

    async def _narrow(self, worker: WorkerProcess, question: NarrowQuestion) -> None:
        problem: str | None = "the node could not narrow this run"
        try:
            await self._host.narrow(question.run, question.drop, question.rule)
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
        too_many = f"the run has {MAX_RUN_CONNECTIONS} connections open to the broker"
        event.cause = too_many if reason is Reason.RATE_LIMITED else "a broker worker died or could not start"
        self._host.record(run, [event])


async def _all_done(calls: list[asyncio.Future[None]]) -> None:
    if calls:
        await asyncio.wait(calls)
