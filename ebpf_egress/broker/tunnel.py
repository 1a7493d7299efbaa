"""Passes a connection on unread, if a rule allows a tunnel to the host that its SNI or its address names."""

import asyncio
import math
import socket

from ebpf_egress.broker.accounting import FlowAccounting
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.transport.splice import SplicePump
from ebpf_egress.broker.upstream.destination import LedgerDestination
from ebpf_egress.ipc.sockets import finish, reset
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.decide.guard import may_connect
from ebpf_egress.policy.decide.verdict import Decision, allowed_by, candidates, decide, refused
from ebpf_egress.policy.request import RequestFacts


class Tunnel:
    def __init__(
        self, connection: DownstreamConnection, sock: socket.socket, host: str, hello: bytes = b""
    ) -> None:
        """`hello` is all that has been read from `sock`, which begins with the ClientHello.

        With none, only a `tcp://` rule can permit the connection.
        """
        port = connection.destination.port
        self._connection = connection
        self._run = connection.run
        self._sockets = [sock]
        self._facts = RequestFacts("https" if hello else "tcp", host, port)
        self._pumps: list[SplicePump] = []
        self._stopped = False
        self._address: str | None = None
        self._own_addresses: tuple[str, ...] = ()
        self._choices: list[Decision] = []
        self._accounting = FlowAccounting(connection, "tls" if hello else "connect", host, port, None)
        self._task: asyncio.Task[None] | None = None
        connection.abort = self._close
        connection.deadline = math.inf
        if reason := self._run.admit(self):
            self.stop(reason)
        elif self._passes():
            self._task = asyncio.create_task(self._open(hello))

    def each_second(self) -> None:
        pass

    def log_now(self) -> None:
        """A tunnel is logged before its first byte leaves, so nothing is left to do."""

    def reconsider(self) -> None:
        self._passes()

    def stop(self, reason: Reason) -> None:
        if self._sockets and not self._stopped:
            self._stopped = True
            if reason is not Reason.RUN_ENDED or not self._pumps:
                self._accounting.deny(reason)
            self._halt()
            self._run.schedule_refusal(reason, self._close)

    def _passes(self) -> bool:
        """Judge the tunnel, with its address once that is known, and stop it if it is not permitted."""
        run, facts, now = self._run, self._facts, self._run.now()
        decision = decide(run.policy, facts, now)
        permitting = candidates(run.policy, facts, now)
        if address := self._address:
            permitting = [r for r in permitting if may_connect(r, facts.host, address, self._own_addresses)]
            if decision.allowed and not permitting:
                decision = refused(Reason.ADDRESS_GUARD, decision.rule, decision.capability)
        original = self._connection.destination
        if decision.allowed and (original.address, original.port) in run.view.shared:
            decision, permitting = refused(Reason.ADDRESS_SHARED, decision.rule, decision.capability), []
        self._choices = [allowed_by(rule, decision.capability) for rule in permitting] or [decision]
        self._accounting.decision = self._choices[0]
        if run.judge.passes(decision):
            return True
        reason = decision.reason
        if reason is Reason.HOST_NOT_ALLOWED:  # The kernel gives these reasons for the tunnels it checks.
            named = self._connection.server_name
            reason = Reason.SERVER_NAME_MISMATCH if named else Reason.SERVER_NAME_MISSING
        self.stop(reason)
        return False

    async def _open(self, hello: bytes) -> None:
        run, host, original = self._run, self._facts.host, self._connection.destination
        await run.context.daemon_up.wait()
        choices = self._choices
        try:
            self._accounting.decision, located = await run.locator.locate(
                host, original.port, original.process, choices
            )
            addresses = sorted(located.addresses, key=lambda address: address != original.address)
            self._accounting.destination = LedgerDestination(located.name_number, addresses[0], original.port)
            if not self._debit(len(hello)):
                return
            upstream, self._address = await run.context.dialer.dial(host, original.port, addresses)
            self._accounting.address, self._own_addresses = self._address, located.own
            self._sockets.append(upstream)
            await run.context.daemon_up.wait()
            # If the policy changed meanwhile, the rule that admitted this address may be gone.
            if self._choices is not choices and not self._passes():
                return
            self._accounting.log()
            await asyncio.get_running_loop().sock_sendall(upstream, hello)
        except Refused as refusal:
            self._accounting.cause = refusal.cause
            self.stop(refusal.reason)
        except OSError:
            self._close()
        else:
            downstream, watcher = self._sockets[0], run.context.watcher
            self._pumps = [
                SplicePump(watcher, downstream, upstream, self._debit, self._ended),
                SplicePump(watcher, upstream, downstream, None, self._ended),
            ]

    def _debit(self, size: int) -> bool:
        if reason := self._accounting.debit(size):
            self.stop(reason)
        return not reason

    def _ended(self, orderly: bool) -> None:
        if self._stopped:
            return
        if not orderly or all(pump.done for pump in self._pumps):
            self._close(orderly)
        elif self._pumps[0].done:
            self._connection.drained()

    def _halt(self) -> None:
        self._accounting.close(complete=False)
        self._run.open_flows.discard(self)
        if self._task:
            self._task.cancel()
        for pump in self._pumps:
            pump.stop()

    def _close(self, orderly: bool = False) -> None:
        self._halt()
        if self._task and not self._task.done():
            # The task may be watching a socket, which must stay open until it has stopped.
            self._task.add_done_callback(lambda _: self._close())
            return
        while self._sockets:
            (finish if orderly else reset)(self._sockets.pop())
        self._connection.closed()
