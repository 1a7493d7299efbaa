"""Asks the upstream DNS servers for the whole node, with a cache, shared lookups and failover."""

import asyncio
import math
import socket
import time
from dataclasses import dataclass
from typing import NamedTuple, cast

from ebpf_egress.config.servers import parse_server
from ebpf_egress.errors import InvalidInput
from ebpf_egress.kernel.orig_dst import SocketAddress
from ebpf_egress.resolver.limits import Cache
from ebpf_egress.resolver.replies import MAX_ALIASES, MAX_TTL, UpstreamReply, is_host_name
from ebpf_egress.resolver.transport import DnsServerAddress, exchange
from ebpf_egress.resolver.wire import NXDOMAIN, SERVFAIL

CACHE_BYTES = 8 << 20
# Under the five seconds that libc waits, so that a client hears SERVFAIL and not silence.
LOOKUP_SECONDS = 4.0
RETRY_SECONDS = 0.8
DEMOTION_SECONDS = 30.0
CROWDED_LOOKUPS = 1024
FAILING_DOMAINS = 3  # `failing_domains` counts no further than this.

_ENTRY_BYTES = 600
_ADDRESS_BYTES = 100


class Lookup(NamedTuple):
    rcode: int
    addresses: list[str]
    ttl: float
    records: tuple[bytes, ...] = ()


@dataclass(eq=False)
class UpstreamServer:
    """This is one server, with what real lookups have shown of it. The times are those of `clock`."""

    text: str
    address: DnsServerAddress
    demoted_until: float = 0.0  # Until then it is tried last.
    answered_at: float = -math.inf
    missed_at: float = -math.inf  # It last failed a query then, or was too slow with one.


def clock() -> float:
    """Read a clock that counts a suspend, and ignores the wall clock."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _server(text: str) -> DnsServerAddress | None:
    try:
        family, _, _, _, address = socket.getaddrinfo(*parse_server(text), flags=socket.AI_NUMERICHOST)[0]
    except (ValueError, OSError):
        return None
    return DnsServerAddress(family, cast(SocketAddress, address))


class UpstreamDns:
    def __init__(self, servers: list[str]) -> None:
        self._cache: Cache[tuple[str, int], Lookup] = Cache(CACHE_BYTES)
        self._pending: dict[tuple[str, int], asyncio.Task[Lookup]] = {}
        self._failed: dict[str, float] = {}  # This has when each domain failed, since the last answer.
        self.use_servers(servers)

    def use_servers(self, servers: list[str]) -> None:
        """Forget all that the former servers said, since a VPN's may answer the same name differently."""
        listed: dict[DnsServerAddress, UpstreamServer] = {}
        for text in servers:
            server = _server(text.strip())
            if server is None:
                raise InvalidInput(
                    f"upstream_dns: {text!r} is not an address; "
                    "write 203.0.113.53, 203.0.113.53:5353 or [2001:db8::53]:5353"
                )
            listed.setdefault(server, UpstreamServer(text.strip(), server))
        self.servers = list(listed.values())
        if not self.servers:
            raise InvalidInput("upstream_dns: name at least one server, or leave the setting out")
        self._cache.clear()
        self._pending.clear()
        self._failed.clear()

    @property
    def has_never_answered(self) -> bool:
        """Each server has been asked, and none has ever given an answer."""
        return all(server.answered_at == -math.inf < server.missed_at for server in self.servers)

    @property
    def crowded(self) -> bool:
        """So many lookups hold sockets that a sandbox with several under way should start no more."""
        return len(self._pending) >= CROWDED_LOOKUPS

    def failing_domains(self, seconds: float) -> int:
        """Count the domains in which a lookup has failed, within this long and since any was answered."""
        return sum(clock() - failed_at < seconds for failed_at in self._failed.values())

    def cached(self, name: str, family: int) -> Lookup | None:
        hit = self._cache.get((name, family), clock())
        return Lookup(hit[0].rcode, list(hit[0].addresses), hit[1], hit[0].records) if hit else None

    async def addresses(self, name: str, family: int) -> Lookup:
        """Look up a normalised name. Failure is the rcode SERVFAIL, within LOOKUP_SECONDS."""
        # Others may wait for the same lookup, so one caller's end must not cancel it.
        lookup = await asyncio.shield(self.start(name, family))
        return lookup._replace(addresses=list(lookup.addresses))

    def start(self, name: str, family: int) -> asyncio.Future[Lookup]:
        """Give the lookup, which may be done or shared with others. Neither cancel it nor change it."""
        if hit := self.cached(name, family) if is_host_name(name) else Lookup(NXDOMAIN, [], 0):
            known = asyncio.get_running_loop().create_future()
            known.set_result(hit)
            return known
        if (name, family) not in self._pending:
            self._pending[name, family] = asyncio.create_task(self._look_up(name, family))
        return self._pending[name, family]

    async def _look_up(self, name: str, family: int) -> Lookup:
        servers = self.servers
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                lookup = await self._follow_aliases(name, family)
        except TimeoutError:
            lookup = Lookup(SERVFAIL, [], 0)
        finally:
            if servers is self.servers:
                self._pending.pop((name, family), None)
        if servers is not self.servers:
            return lookup._replace(ttl=0)
        self._note_outcome(name, lookup)
        size = (
            _ENTRY_BYTES
            + _ADDRESS_BYTES * len(lookup.addresses)
            + sum(_ADDRESS_BYTES + len(r) for r in lookup.records)
        )
        self._cache.put((name, family), lookup, size, clock(), lookup.ttl)
        return lookup

    def _note_outcome(self, name: str, lookup: Lookup) -> None:
        if lookup.rcode != SERVFAIL:
            self._failed.clear()
            return
        self._failed[".".join(name.split(".")[-2:])] = clock()
        if len(self._failed) > FAILING_DOMAINS:
            del self._failed[min(self._failed, key=self._failed.__getitem__)]

    async def _follow_aliases(self, name: str, family: int) -> Lookup:
        aliases, ttl = 0, MAX_TTL
        while found := await self._ask_servers(name, family):
            aliases, ttl = aliases + found.aliases, min(ttl, found.ttl)
            if aliases > MAX_ALIASES:
                break
            if found.next_name is None:
                return Lookup(found.rcode, found.addresses, ttl, found.records)
            name = found.next_name
        return Lookup(SERVFAIL, [], 0)

    async def _ask_servers(self, name: str, family: int) -> UpstreamReply | None:
        """Bring in the next server when one fails or is slow. A slow one may still win."""
        now = clock()
        queue = sorted(self.servers, key=lambda server: server.demoted_until > now)
        attempts: dict[asyncio.Task[UpstreamReply | None], UpstreamServer] = {}
        try:
            while queue:
                server = queue.pop(0)
                attempts[asyncio.create_task(exchange(server.address, name, family))] = server
                queue.append(server)  # In case its datagram is lost.
                while attempts:
                    done, _ = await asyncio.wait(
                        attempts, timeout=RETRY_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
                    for task in done:
                        if found := task.result():
                            self._demote_those_overtaken(attempts, task)
                            return found
                        failed = attempts.pop(task)
                        failed.missed_at = clock()
                        queue = [other for other in queue if other is not failed]
                    if queue:
                        break
            return None
        except asyncio.CancelledError:  # The lookup's time is up.
            for server in attempts.values():
                server.missed_at = clock()
            raise
        finally:
            for task in attempts:
                task.cancel()

    def _demote_those_overtaken(
        self,
        attempts: dict[asyncio.Task[UpstreamReply | None], UpstreamServer],
        winner: asyncio.Task[UpstreamReply | None],
    ) -> None:
        now = clock()
        for task, server in attempts.items():
            if task is winner:
                break
            server.demoted_until, server.missed_at = now + DEMOTION_SECONDS, now
        attempts[winner].demoted_until, attempts[winner].answered_at = 0.0, now
