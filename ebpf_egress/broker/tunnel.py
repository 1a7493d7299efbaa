"""A TLS connection that is passed on undecrypted, once its ClientHello names a host that a tunnel allows."""

import asyncio
import math
import socket

from ebpf_egress.broker.accounting import FlowAccounting
from ebpf_egress.broker.downstream.connection import Caller
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.inspect.judge import guard_admits
from ebpf_egress.broker.transport.splice import Pump
from ebpf_egress.broker.upstream.dial import Place, dial
from ebpf_egress.model.reasons import Reason
from ebpf_egress.node.workers import reset
from ebpf_egress.policy.decide import verdict as rules


class Tunnel:
    def __init__(self, caller: Caller, sock: socket.socket, host: str, hello: bytes) -> None:
        self._caller = caller
        self._run = caller.run
        self._sockets = [sock]
        self._facts = rules.Request("https", host, caller.flow.port)
        self._pumps: list[Pump] = []
        self._stopped = False
        self._address: str | None = None
        self._choices: list[rules.Decision] = []
        self._receipt = FlowAccounting(caller, "tls", host, caller.flow.port, None)
        self._task: asyncio.Task[None] | None = None
        caller.abort = self._close
        caller.deadline = math.inf
        if reason := self._run.admit(self):
            self.stop(reason)
        elif self._passes():
            self._task = asyncio.create_task(self._open(hello))

    def each_second(self) -> None:
        pass

    def reconsider(self) -> None:
        self._passes()

    def stop(self, reason: Reason) -> None:
        if self._sockets and not self._stopped:
            self._stopped = True
            if reason is not Reason.RUN_ENDED or not self._pumps:
                self._receipt.deny(reason)
            self._halt()
            self._run.tell_agent(reason, self._close)

    def _passes(self) -> bool:
        run, caller, now = self._run, self._caller, self._run.now()
        decision = rules.decide(run.view.policy, self._facts, now)
        permitting = rules.candidates(run.view.policy, self._facts, now)
        if self._address:
            permitting = [rule for rule in permitting if guard_admits(rule, self._facts.host, self._address)]
            if decision.allowed and not permitting:
                decision = rules.refused(Reason.ADDRESS_GUARD, decision.rule, decision.capability)
        self._choices = [rules.allowed_by(rule, decision.capability) for rule in permitting] or [decision]
        self._receipt.decision = self._choices[0]
        if run.judge.passes(decision):
            return True
        reason = decision.reason
        if reason is Reason.HOST_NOT_ALLOWED:  # As the kernel words it for a tunnel of its own.
            reason = Reason.SERVER_NAME_MISMATCH if caller.server_name else Reason.SERVER_NAME_MISSING
        self.stop(reason)
        return False

    async def _open(self, hello: bytes) -> None:
        flow, loop = self._caller.flow, asyncio.get_running_loop()
        try:
            self._receipt.decision, located = await self._run.locate(
                self._facts.host, flow.port, self._choices
            )
            addresses = sorted(located.addresses, key=lambda address: address != flow.address)
            self._receipt.place = Place(located.name, addresses[0], flow.port)
            if not self._debit(len(hello)):
                return
            origin, self._address = await dial(addresses, flow.port)
            self._receipt.event["destination"]["ip"] = self._address
            self._sockets.append(origin)
            self._receipt.log()
            await loop.sock_sendall(origin, hello)
        except Refused as refused:
            self.stop(refused.reason)
        except OSError:
            self._close()
        else:
            agent, watch = self._sockets[0], self._run.node.watch
            self._pumps = [
                Pump(watch, agent, origin, self._debit, self._ended),
                Pump(watch, origin, agent, None, self._ended),
            ]

    def _debit(self, size: int) -> bool:
        if reason := self._receipt.debit(size):
            self.stop(reason)
        return not reason

    def _ended(self, orderly: bool) -> None:
        if self._stopped:
            return
        if not orderly or all(pump.done for pump in self._pumps):
            self._close(orderly)
        elif self._pumps[0].done:
            self._caller.drained()

    def _halt(self) -> None:
        self._run.open_flows.discard(self)
        if self._task:
            self._task.cancel()
        for pump in self._pumps:
            pump.stop()

    def _close(self, orderly: bool = False) -> None:
        self._halt()
        if self._task and not self._task.done():
            # It may be watching a socket, which must outlive that.
            self._task.add_done_callback(lambda _: self._close())
            return
        while self._sockets:
            (socket.socket.close if orderly else reset)(self._sockets.pop())
        self._caller.closed()
