"""Passes a connection on unread, if a rule allows a tunnel to the host that its SNI or its address names."""

import asyncio
import math
import select
import socket

from ebpf_egress.broker.accounting import FlowAccounting
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.holding import FlowHold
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
        self,
        connection: DownstreamConnection,
        sock: socket.socket,
        host: str,
        hello: bytes = b"",
        *,
        tls: bool = True,
    ) -> None:
        """`hello` is all that has been read from `sock`, which begins with the ClientHello.

        With none, or without `tls`, only a `tcp://` rule can permit the connection.
        """
        port = connection.destination.port
        self._connection = connection
        self._run = connection.run
        self._sockets = [sock]
        tls = tls and bool(hello)
        self._hello = hello
        self._hold: FlowHold | None = None
        self._is_held = self._paused = False
        self._facts = RequestFacts("https" if tls else "tcp", host, port)
        self._pumps: list[SplicePump] = []
        self._stopped = self._has_sent = False
        self._address: str | None = None
        self._own_addresses: tuple[str, ...] = ()
        self._choices: list[Decision] = []
        self._accounting = FlowAccounting(connection, "tls" if tls else "connect", host, port, None)
        self._task: asyncio.Task[None] | None = None
        connection.abort = self._close
        connection.deadline = math.inf
        if reason := self._run.admit(self):
            self.stop(reason)
        elif self._run.view.paused:
            self.pause(Reason.RUN_ENDED)
        else:
            self._begin()

    def each_second(self) -> None:
        if self._is_held and self._client_has_gone():
            self._accounting.held = "abandoned"
            self.stop(self._accounting.decision.reason)

    def log_now(self) -> None:
        """A tunnel is logged before its first byte leaves, so nothing is left to do."""

    def reconsider(self) -> None:
        if not self._is_held and not self._paused:
            self._passes()

    def stop(self, reason: Reason) -> None:
        if self._run.pauses_for(reason):
            self.pause(reason)
        elif self._sockets and not self._stopped:
            self._stopped = True
            if reason is not Reason.RUN_ENDED or not (self._pumps or self._paused):
                self._accounting.deny(reason)
            self._halt()
            self._run.schedule_refusal(reason, self._close)

    def pause(self, reason: Reason) -> None:
        if not self._paused and not self._stopped:
            self._paused, self._is_held = True, False
            self._accounting.pause(reason, under_way=self._has_sent)
            if self._task and not self._has_sent:
                self._task.cancel()

    def carry_on(self) -> None:
        if not self._paused or self._run.view.paused:
            return
        if self._task and not self._task.done():  # It may be watching the upstream socket.
            self._task.add_done_callback(lambda _: self.carry_on())
            return
        if self not in self._run.open_flows:
            return
        self._paused = False
        self._accounting.reopen(under_way=self._has_sent)
        if not self._has_sent:
            while len(self._sockets) > 1:
                reset(self._sockets.pop())
            self._hold = self._address = None
            self._begin()
        elif self._passes() and self._debit(0):
            self._accounting.log()
            self._pumps[0].resume()

    def _begin(self) -> None:
        run, connection = self._run, self._connection
        if connection.destination.unlisted_host is not None:
            self._accounting.decision = decision = decide(run.policy, self._facts, run.now())
            self._hold = FlowHold.of(connection, decision, self._facts, None)
        if self._hold:
            self._is_held, self._task = True, asyncio.create_task(self._await_decision(self._hold))
        elif self._passes():
            self._task = asyncio.create_task(self._open(self._hello))

    async def _await_decision(self, hold: FlowHold) -> None:
        approved = await hold.wait()
        self._is_held, self._accounting.held = False, hold.outcome
        if approved and self._client_has_gone():
            self._accounting.held, approved = "abandoned", False
        if not approved:
            self.stop(self._accounting.decision.reason)
        elif self._passes():
            await self._open(self._hello)

    def _client_has_gone(self) -> bool:
        closed = select.poll()
        closed.register(self._sockets[0], select.POLLRDHUP)
        return bool(closed.poll(0))

    def _passes(self) -> bool:
        """Judge the tunnel, with its address once that is known, and stop it if it is not permitted."""
        run, facts, now = self._run, self._facts, self._run.now()
        policy = ((self._hold and self._hold.judge) or run.judge).policy
        decision = decide(policy, facts, now)
        permitting = candidates(policy, facts, now)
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
        if reason is Reason.HOST_NOT_ALLOWED and original.unlisted_host is None:
            # The kernel gives these reasons for the tunnels it checks.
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
            if run.policy.dropping_rules:
                await run.drop_on_use(
                    run.pending_drops(self._facts, self._accounting.decision.rule), self._passes
                )
                if self._stopped:
                    return
            addresses = sorted(located.addresses, key=lambda address: address != original.address)
            self._accounting.destination = LedgerDestination(located.name_number, addresses[0], original.port)
            if not self._debit(len(hello)):
                return
            upstream, self._address = await run.dialer.dial(host, original.port, addresses)
            self._accounting.address, self._own_addresses = self._address, located.own
            self._sockets.append(upstream)
            await run.context.daemon_up.wait()
            # If the policy changed meanwhile, the rule that admitted this address may be gone.
            if self._choices is not choices and not self._passes():
                return
            self._accounting.log()
            self._has_sent = True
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

    def _debit(self, size: int) -> bool | None:
        """Give None if the bytes must wait for the next run."""
        reason = None if self._paused else self._accounting.debit(size)
        if reason:
            self.stop(reason)
        return None if self._paused else not reason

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
