"""Keeps one run's upstream connections for reuse. They never serve another run."""

import asyncio
import ssl
from collections.abc import Callable
from functools import partial
from time import monotonic

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.interfaces import PoolClient
from ebpf_egress.broker.http.messages import RequestHead
from ebpf_egress.broker.http.windows import WindowBudget
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.broker.upstream.destination import LedgerDestination
from ebpf_egress.broker.upstream.dialer import Dialer
from ebpf_egress.broker.upstream.forwarded import FORWARDABLE, ForwardedHttp1, can_be_forwarded
from ebpf_egress.broker.upstream.handshake import open_transport
from ebpf_egress.broker.upstream.http1 import UpstreamHttp1
from ebpf_egress.broker.upstream.http2 import UpstreamHttp2
from ebpf_egress.model.worker import HostAddresses
from ebpf_egress.policy.names import Network
from ebpf_egress.policy.rules import Rule

UpstreamConnection = UpstreamHttp1 | UpstreamHttp2
# The key is the scheme, the host, the port and the rule's `networks`. Those decide which addresses pass the
# address guard, so a connection that one rule opened never serves a rule that could not have opened it.
# The client certificate is last, since every request on a connection acts with it.
_PoolKey = tuple[str, str, int, tuple[Network, ...] | None, bytes | None]


class UpstreamPool:
    """An origin may close an idle connection just as a request is sent on it. A read is then sent again.

    A write cannot be, so it gets only a connection that its own client was the last to use. That is the one
    which the client would have had with no broker, so it runs no risk that it would not have run alone.
    """

    def __init__(
        self, scheduler: FairScheduler, dialer: Dialer, tls: Callable[[bool, bytes | None], ssl.SSLContext]
    ) -> None:
        """`tls` returns the context that verifies origins, given `http2` and any client certificate."""
        self.windows = WindowBudget()
        self._scheduler = scheduler
        self._dialer = dialer
        self._tls = tls
        self._tick = 0
        self._idle: dict[_PoolKey, list[UpstreamHttp1]] = {}
        self._idle_count = 0
        self._sessions: dict[_PoolKey, list[UpstreamHttp2]] = {}
        self._without_http2: set[_PoolKey] = set()
        self._opening: dict[tuple[_PoolKey, PoolClient], asyncio.Event] = {}

    def take(self, request: RequestHead, rule: Rule | None, client: PoolClient) -> UpstreamConnection | None:
        """Return a connection that can carry the request now. Use it at once, or `discard` it."""
        key = _key(request, rule)
        if request.http2 and key not in self._without_http2:
            for session in self._sessions.get(key, ()):
                if session.has_room and (request.can_repeat or client in session.clients):
                    session.idle_since = self._tick
                    session.clients.add(client)
                    return session
        elif idle := self._idle.get(key):
            if not request.can_repeat and not self._bring_forward(idle, client, request.http2):
                return None
            self._idle_count -= 1
            idle[-1].client = client
            return idle.pop()
        return None

    def discard(self, connection: UpstreamConnection) -> None:
        """Give up a connection that was taken and not used. An HTTP/2 one stays in the pool."""
        if isinstance(connection, UpstreamHttp1):
            connection.close()

    async def open(
        self, request: RequestHead, rule: Rule | None, located: HostAddresses, client: PoolClient
    ) -> UpstreamConnection:
        """Return a connection for the request, dialling if need be. `located` has passed `rule`'s guard."""
        key = _key(request, rule)
        if connection := self.take(request, rule, client):
            return connection
        if not request.http2 or key in self._without_http2:
            return await self._open(key, located, client, http2=False)
        for session in self._sessions.get(key, ()):
            if not session.streams and all(other.closing for other in session.clients):
                session.close()
        # A burst of streams shares the connection that the first of them opens.
        if first := self._opening.get((key, client)):
            await first.wait()
            return self.take(request, rule, client) or await self._open(
                key, located, client, http2=key not in self._without_http2
            )
        self._opening[key, client] = asyncio.Event()
        try:
            return await self._open(key, located, client, http2=True)
        finally:
            self._opening.pop((key, client)).set()

    def each_second(self) -> None:
        self._tick += 1
        self._close_idle(self._tick - limits.IDLE_ORIGIN_SECONDS)

    def close_idle(self) -> None:
        self._close_idle(self._tick + 1)

    def _bring_forward(self, idle: list[UpstreamHttp1], client: PoolClient, http2: bool) -> bool:
        """Make the last of the idle connections the client's own, and say whether it has one.

        An HTTP/2 client would see a dead connection as a failed stream, which it does not retry. So its own
        must also have been used more lately than any origin's keep-alive time.
        """
        if own := next((connection for connection in reversed(idle) if connection.client is client), None):
            idle.remove(own)
            if not http2 or monotonic() - own.idle_at < limits.FRESH_SECONDS:
                idle.append(own)
                return True
            self._idle_count -= 1
            own.close()
        # An origin may serve one connection at a time, and clients that have left would hold none.
        for left in [connection for connection in idle if connection.client and connection.client.closing]:
            self._idle_count -= 1
            idle.remove(left)
            left.close()
        return False

    async def _open(
        self, key: _PoolKey, located: HostAddresses, client: PoolClient, *, http2: bool
    ) -> UpstreamConnection:
        scheme, host, port, _, certificate = key
        if scheme == FORWARDABLE and (
            forwarder := await self._dialer.dial_forwarder(host, located.addresses)
        ):
            transport = await open_transport(self._scheduler, forwarder[0], None, host)
            transport.set_paused(False)
            destination = LedgerDestination(located.name_number, located.addresses[0], port)
            forwarded = ForwardedHttp1(transport, destination, partial(self._set_idle, key), forwarder[1])
            forwarded.client = client
            return forwarded
        sock, address = await self._dialer.dial(host, port, located.addresses)
        transport = await open_transport(
            self._scheduler, sock, self._tls(http2, certificate) if scheme == "https" else None, host
        )
        transport.set_paused(False)
        destination = LedgerDestination(located.name_number, address, port)
        if transport.tls and transport.tls.selected_alpn_protocol() != "h2" and http2:
            http2 = False
            if len(self._without_http2) >= limits.REQUESTS:
                self._without_http2.clear()
            self._without_http2.add(key)
        if not http2:
            connection = UpstreamHttp1(transport, destination, partial(self._set_idle, key))
            connection.client = client
            return connection
        session = UpstreamHttp2(transport, destination, self.windows)
        session.idle_since = self._tick
        session.clients.add(client)
        self._sessions.setdefault(key, []).append(session)
        return session

    def _set_idle(self, key: _PoolKey, connection: UpstreamHttp1, idle: bool) -> None:
        if not idle:
            if connection in self._idle.get(key, ()):
                self._idle[key].remove(connection)
                self._idle_count -= 1
        elif self._idle_count < limits.IDLE_ORIGINS:
            connection.idle_since, connection.idle_at = self._tick, monotonic()
            self._idle.setdefault(key, []).append(connection)
            self._idle_count += 1
        else:
            connection.close()

    def _close_idle(self, before: int) -> None:
        for key, idle in list(self._idle.items()):
            while idle and idle[0].idle_since < before:
                self._idle_count -= 1
                idle.pop(0).close()
            if not idle:
                del self._idle[key]
        spare = limits.IDLE_ORIGINS
        for key, sessions in list(self._sessions.items()):
            for session in sessions:
                spare -= not session.streams
                if not session.streams and (session.idle_since < before or spare < 0):
                    session.close()
            sessions[:] = [session for session in sessions if not session.closed]
            if not sessions:
                del self._sessions[key]


def _key(request: RequestHead, rule: Rule | None) -> _PoolKey:
    networks = rule.networks if rule else None
    scheme = FORWARDABLE if can_be_forwarded(request) else request.scheme
    return scheme, request.host, request.port, networks, request.client_certificate
