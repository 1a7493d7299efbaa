"""A broker worker: a child of the daemon, whose standard input is their channel. It ends with that."""

import asyncio
import gc
import itertools
import os
import resource
import socket
import sys
from typing import Any

import uvloop

from ebpf_egress.broker import limits
from ebpf_egress.broker.downstream.sniffer import ProtocolSniffer
from ebpf_egress.broker.run import Run
from ebpf_egress.broker.transport.tls import Contexts
from ebpf_egress.ipc.channel import Channel
from ebpf_egress.ipc.readiness import Watch
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.node.workers import Flow, RunView, reset
from ebpf_egress.policy.effective import Policy


class Worker:
    contexts: Contexts
    credentials_dir: str
    ledger: Ledger

    def __init__(self, sock: socket.socket) -> None:
        self.log_writable = False
        self.watch = Watch()
        # Leaving at once resets every connection, and waits for no thread.
        self.channel = Channel(sock, self._receive, lambda: os._exit(0))
        self._runs: dict[int, Run] = {}
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(limits.TICK_SECONDS)
            for run in list(self._runs.values()):
                run.each_second()

    async def ask(self, question: str, *arguments: object) -> Any:
        number = next(self._numbers)
        self._questions[number] = asyncio.get_running_loop().create_future()
        self.channel.send([question, number, *arguments])
        try:
            return await self._questions[number]
        finally:
            del self._questions[number]

    def _receive(self, message: list[Any]) -> None:
        match message:
            case ["connection", number, *flow]:
                self._accept(number, Flow(*flow))
            case ["answer", number, answer]:
                if (future := self._questions.get(number)) and not future.done():
                    future.set_result(answer)
            case ["view", call, view]:
                self._update(RunView(**{**view, "policy": Policy.from_json(view["policy"])}))
                self.channel.send(["done", call])
            case ["end", call, number]:
                if run := self._runs.pop(number, None):
                    run.end()
                self.channel.send(["done", call])
            case ["log", writable]:
                self.log_writable = writable
            case ["settings", settings]:
                self.contexts = Contexts(settings["ca_dir"], settings["upstream_ca"])
                self.credentials_dir = settings["credentials_dir"]
                self.ledger = Ledger.open(settings["pin_dir"])

    def _accept(self, number: int, flow: Flow) -> None:
        sock, run = self.channel.take_socket(), self._runs.get(number)
        if sock and run:
            ProtocolSniffer(run, sock, flow)
            return
        if sock:
            reset(sock)
        self.channel.send(["connections", number, 1, 0])

    def _update(self, view: RunView) -> None:
        run = self._runs.get(view.number)
        if run is None:
            self._runs[view.number] = Run(self, view)
        elif view.revision >= run.view.revision:
            run.update(view)


async def _main() -> None:
    await Worker(socket.socket(fileno=os.dup(0))).serve()


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Its memory holds credentials and the CA's key.
    sys.setswitchinterval(limits.TURN_SECONDS)  # A thread that classifies must not keep the loop waiting.
    gc.freeze()
    gc.set_threshold(20_000)  # Requests free themselves, so a collection mostly walks live connections.
    uvloop.run(_main())
