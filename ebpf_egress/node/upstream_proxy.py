"""Follows the addresses of the upstream proxy, and checks the proxy once a run has failed to use it."""

import asyncio
import contextlib
from collections.abc import Callable

from ebpf_egress.model.events import DecisionEvent, Event
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.remedies import REMEDIES
from ebpf_egress.node.health.checks import NamedCheck
from ebpf_egress.node.health.findings import HealthFinding
from ebpf_egress.proxy import connector
from ebpf_egress.proxy.connector import ProxyConnector
from ebpf_egress.proxy.messages import ProxyFailure
from ebpf_egress.runs.proxy_routing import ProxyRouting

PROBE_HOST = "doctor.ebpf-egress.test"  # It is reserved, so the proxy has nowhere to connect to.
PROBE_SECONDS = 10.0
LOOKUP_SECONDS = 3.0
ADDRESS_SECONDS = 10.0  # between two lookups of the proxy's name
# A proxy that is failing is probed again after this long. Many logins with a wrong password lock an account.
_REPEAT_SECONDS = {Reason.PROXY_UNREACHABLE.slug: 2.0, Reason.PROXY_AUTH_FAILED.slug: 300.0}
_PAUSE_SECONDS = 2.0  # at least, between two probes that runs' failures start


async def probe(proxy: ProxyConnector) -> list[HealthFinding]:
    """Ask for a tunnel to a reserved name. Any answer in HTTP but a 407 shows that the proxy serves us."""
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            (await proxy.tunnel(PROBE_HOST, 443)).close()
    except ProxyFailure as failure:
        if failure.reason.slug in _REPEAT_SECONDS:
            return [_finding(failure.reason, failure.cause)]
    except TimeoutError:
        cause = f"the proxy {proxy.proxy} did not answer CONNECT in {PROBE_SECONDS:.0f} s"
        return [_finding(Reason.PROXY_UNREACHABLE, cause)]
    return []


def _finding(reason: Reason, cause: str) -> HealthFinding:
    return HealthFinding("fail", cause, REMEDIES[reason], reason.slug)


class ProxyWatch:
    """A run's failure says when to probe, and the probe gives the verdict. A sound proxy is never probed."""

    def __init__(self, routing: ProxyRouting, upstream_ca: str | None) -> None:
        self.check = NamedCheck("upstream-proxy", f"no failure at {routing.proxy}", lambda: self._findings)
        self._findings: list[HealthFinding] = []
        self._routing = routing
        self._connector = ProxyConnector(routing.proxy, upstream_ca)
        self._in_doubt = asyncio.Event()

    def observe(self, event: Event) -> None:
        if isinstance(event, DecisionEvent) and event.error in _REPEAT_SECONDS:
            self._in_doubt.set()

    async def learn_addresses(self) -> bool:
        """Say whether the proxy has an address that no sandbox is yet kept from."""
        with contextlib.suppress(ProxyFailure, TimeoutError):
            async with asyncio.timeout(LOOKUP_SECONDS):
                return self._routing.learn(await connector.look_up(self._routing.proxy))
        return False

    async def follow_addresses(self, on_new_address: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(ADDRESS_SECONDS)
            if await self.learn_addresses():
                on_new_address()

    async def follow_health(self) -> None:
        while True:
            await self._in_doubt.wait()
            self._findings = await probe(self._connector)
            while self._findings:
                await asyncio.sleep(_REPEAT_SECONDS[self._findings[0].subject])
                await self.probe_if_failing()
            self._in_doubt.clear()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def probe_if_failing(self) -> None:
        if self._findings:
            self._findings = await probe(self._connector)
