"""Runs a broker worker. Standard input is its channel to the daemon, and it exits when that closes."""

import asyncio
import gc
import os
import resource
import socket
import sys
import time
import traceback
from functools import partial

import msgspec
import uvloop

from ebpf_egress.broker import limits
from ebpf_egress.broker.credentials.tokens import TokenCache
from ebpf_egress.broker.downstream.sniffer import ProtocolSniffer
from ebpf_egress.broker.in_flight import InFlightRecords
from ebpf_egress.broker.questions import DaemonChannel, DaemonQuestions
from ebpf_egress.broker.run import BrokerRun, RunContext
from ebpf_egress.broker.transport.tls import TlsContexts
from ebpf_egress.broker.upstream.proxied import dialer_for
from ebpf_egress.ipc.channel import Channel
from ebpf_egress.ipc.readiness import ReadinessWatcher
from ebpf_egress.ipc.sockets import reset
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.model.worker import (
    CallDone,
    ConnectionCounts,
    ForgetHostAddresses,
    ForgetRun,
    HoldAnswer,
    IssuedToken,
    LocateAnswer,
    LoggedAnswer,
    MeasureOutflow,
    MessageToWorker,
    NarrowAnswer,
    OriginalDestination,
    OutflowMeasured,
    ResumeWorker,
    RunView,
    ServeConnection,
    SetLogWritable,
    ShareCookies,
    SuspendWorker,
    TokenAnswer,
    UpdateRun,
    WorkerSettings,
    WorkerSuspended,
)


class BrokerWorker:
    _context: RunContext

    def __init__(self, sock: socket.socket) -> None:
        decode = msgspec.json.Decoder(MessageToWorker).decode
        # Exiting at once resets every connection, and waits for no thread.
        self._channel: DaemonChannel = Channel(sock, decode, self._receive, lambda: os._exit(0))
        self._daemon_up = asyncio.Event()
        self._daemon_up.set()
        self._questions = DaemonQuestions(self._channel, self._daemon_up)
        self._runs: dict[int, BrokerRun] = {}

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(limits.TICK_SECONDS)
            for run in list(self._runs.values()):
                run.each_second()

    def _receive(self, message: MessageToWorker) -> None:
        match message:
            case ServeConnection(number, destination):
                self._accept(number, destination)
            case LocateAnswer() | NarrowAnswer() | HoldAnswer() | TokenAnswer():
                self._questions.receive(message)
            case UpdateRun(view, call):
                self._update(view)
                if call is not None:
                    self._channel.send(CallDone(call))
            case ForgetRun(call, number):
                if run := self._runs.pop(number, None):
                    run.end()
                self._channel.send(CallDone(call))
            case LoggedAnswer():
                self._context.in_flight.confirmed(message)
            case IssuedToken():
                self._context.tokens.receive(message)
            case MeasureOutflow(call, number):
                if run := self._runs.get(number):
                    self._channel.send(OutflowMeasured(number, run.dialer.outflow()))
                self._channel.send(CallDone(call))
            case SetLogWritable(writable):
                self._context.log_writable = writable
            case ForgetHostAddresses():
                for run in self._runs.values():
                    run.locator.forget()
            case ShareCookies(number, digests):
                if run := self._runs.get(number):
                    run.share_cookies(digests)
            case SuspendWorker(call):
                self._suspend(call)
            case ResumeWorker(call, views):
                self._resume({view.number: view for view in views})
                self._channel.send(CallDone(call))
            case WorkerSettings():
                try:
                    self._configure(message)
                except Exception:  # A worker that stayed would reset every connection, and look healthy.
                    traceback.print_exc()
                    os._exit(1)

    def _suspend(self, call: int) -> None:
        self._daemon_up.clear()
        for run in self._runs.values():
            run.suspend()
        self._channel.send(WorkerSuspended(call, sum(len(run.open_flows) for run in self._runs.values())))
        self._channel.hold()

    def _resume(self, views: dict[int, RunView]) -> None:
        self._channel.release()
        self._context.draining = True
        for number, run in list(self._runs.items()):
            if view := views.get(number):
                run.resume(view)
            else:
                self._runs.pop(number).end()
        self._questions.repeat()
        self._daemon_up.set()

    def _configure(self, settings: WorkerSettings) -> None:
        self._context = RunContext(
            channel=self._channel,
            questions=self._questions,
            watcher=ReadinessWatcher(),
            tls=TlsContexts(settings.ca_dir, settings.upstream_ca),
            dialer=dialer_for(settings),
            ledger=Ledger.open(settings.pin_dir),
            in_flight=InFlightRecords(settings.in_flight_dir, self._channel),
            credentials_dir=settings.credentials_dir,
            tokens=TokenCache(
                settings.credential_sources,
                self._questions.renew_token,
                partial(time.clock_gettime, time.CLOCK_BOOTTIME),
            ),
            daemon_up=self._daemon_up,
        )
        asyncio.get_running_loop().call_soon(self._context.tls.warm_up)

    def _accept(self, number: int, destination: OriginalDestination) -> None:
        sock, run = self._channel.take_socket(), self._runs.get(number)
        if sock and run:
            ProtocolSniffer(run, sock, destination)
            return
        if sock:
            reset(sock)
        self._channel.send(ConnectionCounts(number, closed=1, drained=0))

    def _update(self, view: RunView) -> None:
        if run := self._runs.get(view.number):
            run.update(view)
        elif run := self._runs.pop(view.follows, None):
            self._runs[view.number] = run
            run.carry_on(view)
        else:
            self._runs[view.number] = BrokerRun(self._context, view)


async def _main() -> None:
    await BrokerWorker(socket.socket(fileno=os.dup(0))).serve()


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold credentials and the CA's key.
    sys.setswitchinterval(limits.TIME_SLICE_SECONDS)  # A thread that judges a body must not stall the loop.
    gc.freeze()
    gc.set_threshold(20_000)  # Requests free themselves, so a collection mostly walks live connections.
    uvloop.run(_main())
