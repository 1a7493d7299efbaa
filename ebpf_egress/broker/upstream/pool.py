"""One run's connections to origins. They are kept for reuse, and never serve another run."""

import asyncio
import ssl
from collections.abc import Callable
from functools import partial

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import Request
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.broker.upstream.dial import Place, dial, open_wire
from ebpf_egress.broker.upstream.http1 import OriginHttp1
from ebpf_egress.broker.upstream.http2 import OriginHttp2
from ebpf_egress.node.workers import Located
from ebpf_egress.policy.effective import Rule
from ebpf_egress.policy.names import Network

Origin = OriginHttp1 | OriginHttp2
# With the rule's `networks`: a private address that one rule admits must not serve another.
_Key = tuple[str, str, int, tuple[Network, ...] | None]


class Origins:
    def __init__(self, turns: FairScheduler, tls: Callable[[bool], ssl.SSLContext]) -> None:
        """`tls` gives the verifying context, offering HTTP/2 or not."""
        self._turns = turns
        self._tls = tls
        self._tick = 0
        self._idle: dict[_Key, list[OriginHttp1]] = {}
        self._idle_count = 0
        self._links: dict[_Key, list[OriginHttp2]] = {}
        self._without_http2: set[_Key] = set()
        self._opening: dict[_Key, asyncio.Event] = {}

    def take(self, request: Request, rule: Rule | None) -> Origin | None:
        """A connection that can carry the request now. Use it at once, or give it back with `spare`."""
        key = (request.scheme, request.host, request.port, rule.networks if rule else None)
        if request.http2 and key not in self._without_http2:
            for link in self._links.get(key, ()):
                if link.has_room:
                    link.idle_since = self._tick
                    return link
        elif idle := self._idle.get(key):
            self._idle_count -= 1
            return idle.pop()
        return None

    def spare(self, origin: Origin) -> None:
        if isinstance(origin, OriginHttp1):
            origin.close()

    async def open(self, request: Request, rule: Rule | None, located: Located) -> Origin:
        key = (request.scheme, request.host, request.port, rule.networks if rule else None)
        if origin := self.take(request, rule):
            return origin
        if not request.http2 or key in self._without_http2:
            return await self._open(key, located, http2=False)
        # A burst of streams shares the connection that the first of them opens.
        if first := self._opening.get(key):
            await first.wait()
            return self.take(request, rule) or await self._open(
                key, located, http2=key not in self._without_http2
            )
        self._opening[key] = asyncio.Event()
        try:
            return await self._open(key, located, http2=True)
        finally:
            self._opening.pop(key).set()

    def each_second(self) -> None:
        self._tick += 1
        self._close_idle(self._tick - limits.IDLE_ORIGIN_SECONDS)

    def close_idle(self) -> None:
        self._close_idle(self._tick + 1)

    async def _open(self, key: _Key, located: Located, *, http2: bool) -> Origin:
        scheme, host, port, _ = key
        sock, address = await dial(located.addresses, port)
        wire = await open_wire(self._turns, sock, self._tls(http2) if scheme == "https" else None, host)
        wire.hold(False)
        place = Place(located.name, address, port)
        if wire.tls and wire.tls.selected_alpn_protocol() != "h2" and http2:
            http2 = False
            if len(self._without_http2) >= limits.REQUESTS:
                self._without_http2.clear()
            self._without_http2.add(key)
        if not http2:
            return OriginHttp1(wire, place, partial(self._set_idle, key))
        link = OriginHttp2(wire, place)
        link.idle_since = self._tick
        self._links.setdefault(key, []).append(link)
        return link

    def _set_idle(self, key: _Key, origin: OriginHttp1, idle: bool) -> None:
        if not idle:
            if origin in self._idle.get(key, ()):
                self._idle[key].remove(origin)
                self._idle_count -= 1
        elif self._idle_count < limits.IDLE_ORIGINS:
            origin.idle_since = self._tick
            self._idle.setdefault(key, []).append(origin)
            self._idle_count += 1
        else:
            origin.close()

    def _close_idle(self, before: int) -> None:
        for key, idle in list(self._idle.items()):
            while idle and idle[0].idle_since < before:
                self._idle_count -= 1
                idle.pop(0).close()
            if not idle:
                del self._idle[key]
        spare = limits.IDLE_ORIGINS
        for key, links in list(self._links.items()):
            for link in links:
                spare -= not link.streams
                if not link.streams and (link.idle_since < before or spare < 0):
                    link.close()
            links[:] = [link for link in links if not link.closed]
            if not links:
                del self._links[key]
