"""Checks the upstream DNS servers. Real lookups say when to probe a server, and the probe gives the verdict.

A failed lookup alone proves nothing about the server, since an agent can ask for a name in a broken domain.
"""

import asyncio
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from ebpf_egress.model.proxy import UpstreamProxy
from ebpf_egress.node.health.findings import HealthFinding
from ebpf_egress.node.health.reserve import OUT_OF_DESCRIPTORS
from ebpf_egress.resolver.transport import ask
from ebpf_egress.resolver.upstream import FAILING_DOMAINS, UpstreamDns, UpstreamServer, clock

PROBE_DOMAIN = "health.ebpf-egress.test"
PROBE_ATTEMPTS = 3
ATTEMPT_SECONDS = 1.5
REPEAT_SECONDS = 2.0
IDLE_SECONDS = 60.0

_ERRORS = "answers only with errors"
_REMEDY = "mend that server or the route to it, or list others under upstream_dns and restart the daemon"


@dataclass
class _ServerProbes:
    """This is what the probes of one server have shown."""

    began: float
    ended: float = -math.inf
    failure: str | None = None
    # A server for internal names only may give every probe an error, and yet answer real lookups.
    rejects_probes: bool = False
    under_way: asyncio.Task[None] | None = None


class DnsCheck:
    def __init__(self, upstream: UpstreamDns, proxy: UpstreamProxy | None = None) -> None:
        self._upstream, self._proxy = upstream, proxy
        self._known = {server: _ServerProbes(began=clock()) for server in upstream.servers}

    @property
    def servers(self) -> str:
        return ", ".join(server.text for server in self._probes)

    @property
    def when_ok(self) -> str:
        return f"the proxy {self._proxy} resolves names" if self._proxy else f"no failure at {self.servers}"

    @property
    def _probes(self) -> dict[UpstreamServer, _ServerProbes]:
        """The servers change with resolv.conf."""
        if list(self._known) != self._upstream.servers:
            self._known = {server: _ServerProbes(began=clock()) for server in self._upstream.servers}
        return self._known

    def findings(self) -> Iterator[HealthFinding]:
        """Behind a proxy, only the names in `no_proxy` need DNS, and outside names are expected to fail."""
        if not self._proxy:
            yield from self._failures()
        elif self._proxy.direct_domains and all(
            self._is_failing(server) and probes.failure != _ERRORS for server, probes in self._probes.items()
        ):
            cause = (
                f"no upstream DNS server answers ({self.servers}), so the names in no_proxy do not resolve"
            )
            yield HealthFinding("warn", cause, _REMEDY)

    def _failures(self) -> Iterator[HealthFinding]:
        failing = [server for server in self._probes if self._is_failing(server)]
        for server in failing:
            cause = f"the upstream DNS server {server.text} {self._probes[server].failure}"
            if len(failing) == len(self._probes):
                yield HealthFinding("fail", f"{cause}, so lookups fail", _REMEDY, server.text)
            else:
                yield HealthFinding("warn", f"{cause}, so lookups depend on the others", _REMEDY, server.text)
        if not failing and self._upstream.failing_domains(IDLE_SECONDS) >= FAILING_DOMAINS:
            # One agent with a wide rule can cause this, so it is only a warning.
            yield HealthFinding(
                "warn",
                f"the latest upstream DNS lookups all failed, in {FAILING_DOMAINS} or more domains",
                "if the server is a forwarder, check the servers behind it",
            )

    def start_due_probes(self) -> None:
        if self._proxy and not self._proxy.direct_domains:
            return
        now = clock()
        for server, probes in self._probes.items():
            in_doubt = probes.failure and not probes.rejects_probes
            missed = server.missed_at > max(server.answered_at, probes.began)
            idle = now - max(server.answered_at, probes.began) >= IDLE_SECONDS
            if (in_doubt or missed or idle) and now - probes.ended >= REPEAT_SECONDS:
                self._start(server)

    async def probe_all(self) -> None:
        if not self._proxy or self._proxy.direct_domains:
            await asyncio.wait([self._start(server) for server in self._probes])

    def _is_failing(self, server: UpstreamServer) -> bool:
        probes = self._probes[server]
        return bool(probes.failure) and not probes.rejects_probes and server.answered_at < probes.began

    def _start(self, server: UpstreamServer) -> asyncio.Task[None]:
        probes = self._probes[server]
        if probes.under_way is None or probes.under_way.done():
            probes.under_way = asyncio.create_task(self._probe(server, probes))
        return probes.under_way

    async def _probe(self, server: UpstreamServer, probes: _ServerProbes) -> None:
        began = clock()
        try:
            failure = await _failure_of(server)
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                return  # This says nothing about the server.
            failure = f"cannot be reached ({error.strerror or error})"
        finally:
            probes.ended = clock()
        answered_between = server.answered_at > probes.began
        probes.rejects_probes = failure == probes.failure == _ERRORS and (
            probes.rejects_probes or answered_between
        )
        probes.began, probes.failure = began, failure


async def _failure_of(server: UpstreamServer) -> str | None:
    """Ask for a reserved name. Its first label is random, so that a forwarder's cache cannot answer."""
    for _ in range(PROBE_ATTEMPTS):
        try:
            async with asyncio.timeout(ATTEMPT_SECONDS):
                reply = await ask(server.address, f"{secrets.token_hex(4)}.{PROBE_DOMAIN}", 4)
        except TimeoutError:
            continue
        return None if reply else _ERRORS
    return "does not answer"
