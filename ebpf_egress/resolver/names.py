"""Finds a name's addresses for the node: in its hosts file, or else upstream, or else left to its proxy."""

import asyncio
from collections.abc import Callable, Sequence

from ebpf_egress.model.proxy import UpstreamProxy
from ebpf_egress.policy.decide.synthetic import UNKNOWN
from ebpf_egress.policy.names import is_localhost
from ebpf_egress.resolver import system
from ebpf_egress.resolver.limits import Cache
from ebpf_egress.resolver.upstream import Lookup, UpstreamDns, clock
from ebpf_egress.resolver.wire import NOERROR, NXDOMAIN, SERVFAIL

FAMILIES = (4, 6)
HOSTS_TTL = 5.0
# Once one family has addresses, the other gets this long. RFC 8305 calls it the resolution delay.
OTHER_FAMILY_SECONDS = 0.05
# A sandbox's AAAA query gets this long after the A record has come, until the upstream has dropped one.
AAAA_SECONDS = 1.0
# Behind a proxy, a lookup gets this long. A name that got no answer is not waited for again for a while.
PROXIED_SECONDS = 1.0
SILENT_NAME_SECONDS = 3600.0
SILENT_NAMES = 16384
UNKNOWN_TTL = 30.0

_LOOPBACK = ["127.0.0.1", "::1"]
_LATE = Lookup(SERVFAIL, [], 0)

_Lookups = dict[int, Lookup]  # by family


class NodeNames:
    """It has the methods of `UpstreamDns` that a resolver uses.

    A name that goes through the proxy, and that the node cannot resolve, has the addresses `UNKNOWN`.
    """

    def __init__(
        self,
        servers: Sequence[str],
        proxy: UpstreamProxy | None,
        on_new_servers: Callable[[], None] = lambda: None,
        resolv_conf: str = system.RESOLV_CONF,
        hosts: str = system.HOSTS,
    ) -> None:
        """With no `servers`, it follows those of resolv.conf."""
        self.hosts = system.WatchedFile(hosts, system.parse_hosts)
        self._resolv_conf = system.WatchedFile(resolv_conf, system.parse_resolv_conf)
        self._follows, self._proxy = not servers, proxy
        self._on_new_servers = on_new_servers
        self.upstream = UpstreamDns(list(servers) or self._resolv_conf.value.servers)
        self._silent: Cache[str, bool] = Cache(SILENT_NAMES)
        self._drops_aaaa = False

    @property
    def crowded(self) -> bool:
        return self.upstream.crowded

    def before_search_domains(self, name: str) -> list[str]:
        """Give each name that one of the node's search domains would turn into this one."""
        domains = self._resolv_conf.value.search_domains
        return [name.removesuffix(f".{domain}") for domain in domains if name.endswith(f".{domain}")]

    def current_hosts(self) -> system.HostsTable:
        self.hosts.refresh()
        return self.hosts.value

    def follow_resolv_conf(self) -> None:
        if self._resolv_conf.refresh() and self._follows:
            self.upstream.use_servers(self._resolv_conf.value.servers)
            self._silent.clear()
            self._drops_aaaa = False
            self._on_new_servers()

    def cached(self, name: str, family: int) -> Lookup | None:
        if family not in FAMILIES:
            return self.upstream.cached(name, family)
        lookups = self._known(name)
        if self._may_be_proxied(name):
            return self._behind_proxy(name, lookups)[family] if len(lookups) == len(FAMILIES) else None
        return lookups.get(family)

    async def addresses(self, name: str, family: int) -> Lookup:
        if hit := self.cached(name, family):
            return hit
        self.follow_resolv_conf()
        if family in FAMILIES and self._may_be_proxied(name):
            return (await self.both(name))[family]
        return await (self._ipv6(name) if family == 6 else self.upstream.addresses(name, family))

    async def both(self, name: str, usable: Callable[[str], bool] = bool) -> _Lookups:
        """Look up both families, and do not wait for a slow one once the other has a usable address."""
        lookups = self._known(name)
        if len(lookups) < len(FAMILIES):
            self.follow_resolv_conf()
            lookups = await self._race(name, usable)
        return self._behind_proxy(name, lookups) if self._may_be_proxied(name) else lookups

    def failure(self, name: str, rcode: int) -> str:
        """Say why a lookup gave no address."""
        servers = ", ".join(server.text for server in self.upstream.servers)
        if rcode == SERVFAIL:
            return f"the node's DNS ({servers}) failed or gave no answer for {name}"
        found = "does not exist" if rcode == NXDOMAIN else "has no address"
        return f"the node's DNS ({servers}) says that {name} {found}"

    def _known(self, name: str) -> _Lookups:
        if listed := _LOOPBACK if is_localhost(name) else self.hosts.value.get(name):
            return {f: Lookup(NOERROR, [a for a in listed if _family(a) == f], HOSTS_TTL) for f in FAMILIES}
        return {family: hit for family in FAMILIES if (hit := self.upstream.cached(name, family))}

    async def _race(self, name: str, usable: Callable[[str], bool]) -> _Lookups:
        """A lookup that is not waited for carries on, and its answer is in the cache for the next time."""
        lookups = {family: self.upstream.start(name, family) for family in FAMILIES}
        patience = None
        if self._may_be_proxied(name):
            silent = self._silent.get(name, clock()) or self.upstream.has_never_answered
            patience = OTHER_FAMILY_SECONDS if silent else PROXIED_SECONDS
        loop, waiting = asyncio.get_running_loop(), set(lookups.values())
        deadline = None if patience is None else loop.time() + patience
        while waiting:
            timeout = None if deadline is None else max(deadline - loop.time(), 0)
            done, waiting = await asyncio.wait(waiting, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                break
            if any(usable(address) for lookup in done for address in lookup.result().addresses):
                deadline = loop.time() + OTHER_FAMILY_SECONDS
        if patience is not None:
            self._note_silence(name, len(waiting) == len(FAMILIES), lookups[4])
        return {family: lookup.result() if lookup.done() else _LATE for family, lookup in lookups.items()}

    def _note_silence(self, name: str, silent: bool, lookup: asyncio.Future[Lookup]) -> None:
        def forget_if_answered(done: asyncio.Future[Lookup]) -> None:
            if not done.cancelled() and done.result().rcode != SERVFAIL:
                self._silent.put(name, False, 1, clock(), 0)

        if silent:
            self._silent.put(name, True, 1, clock(), SILENT_NAME_SECONDS)
        lookup.add_done_callback(forget_if_answered)

    async def _ipv6(self, name: str) -> Lookup:
        """Clients wait for both of their queries. If only A is answered, say that there is no AAAA record."""
        six = self.upstream.start(name, 6)
        await asyncio.wait([six], timeout=OTHER_FAMILY_SECONDS if self._drops_aaaa else AAAA_SECONDS)
        if not six.done():
            four = self.upstream.start(name, 4)
            await asyncio.wait([four, six], return_when=asyncio.FIRST_COMPLETED)
            if four.done() and four.result().addresses:
                await asyncio.wait([six], timeout=OTHER_FAMILY_SECONDS)
                if not six.done():
                    self._drops_aaaa = True
                    six.add_done_callback(self._note_aaaa)
                    return Lookup(NOERROR, [], 0)
        six.add_done_callback(self._note_aaaa)
        return await asyncio.shield(six)

    def _note_aaaa(self, lookup: asyncio.Future[Lookup]) -> None:
        if not lookup.cancelled() and lookup.result().rcode != SERVFAIL:
            self._drops_aaaa = False

    def _may_be_proxied(self, name: str) -> bool:
        return self._proxy is not None and not self._proxy.is_direct_name(name)

    def _behind_proxy(self, name: str, lookups: _Lookups) -> _Lookups:
        """A name that has an address in `no_proxy` is reached at those addresses alone."""
        assert self._proxy
        found = [address for lookup in lookups.values() for address in lookup.addresses]
        if found:
            kept = set(filter(self._proxy.is_direct_address, found)) or set(found)
            return {
                family: Lookup(NOERROR, [a for a in lookup.addresses if a in kept], lookup.ttl)
                for family, lookup in lookups.items()
            }
        # A client tries each search domain in turn, and would stop at the first if every name resolved.
        if lookups[4].rcode == NXDOMAIN and any("." in short for short in self.before_search_domains(name)):
            return lookups
        return {family: Lookup(NOERROR, [UNKNOWN[family]], UNKNOWN_TTL) for family in FAMILIES}


def _family(address: str) -> int:
    return 6 if ":" in address else 4
