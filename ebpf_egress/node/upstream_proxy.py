"""Follows the addresses of the node's upstream proxy, and checks that it takes the node's connections."""

import asyncio
import contextlib
from collections.abc import Callable

from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.remedies import REMEDIES
from ebpf_egress.node.health.checks import NamedCheck
from ebpf_egress.node.health.findings import HealthFinding
from ebpf_egress.proxy import connector
from ebpf_egress.proxy.connector import ProxyConnector
from ebpf_egress.proxy.messages import ProxyFailure
from ebpf_egress.runs.proxy_routing import ProxyRouting

PROBE_HOST = "doctor.ebpf-egress.test"  # It is reserved, so the proxy has nowhere to connect to.
PROBE_SECONDS = 5.0
HEALTHY_SECONDS, FAILING_SECONDS = 30.0, 2.0  # between two looks at the proxy

_FAULTS = (Reason.PROXY_UNREACHABLE, Reason.PROXY_AUTH_FAILED)


async def probe(proxy: ProxyConnector) -> list[HealthFinding]:
    """Ask for a tunnel to a reserved name. Any answer in HTTP but a 407 shows that the proxy serves us."""
    try:
        async with asyncio.timeout(PROBE_SECONDS + connector.CONNECT_SECONDS):
            (await proxy.tunnel(PROBE_HOST, 443)).close()
    except ProxyFailure as failure:
        if failure.reason in _FAULTS:
            return [HealthFinding("fail", failure.cause, REMEDIES[failure.reason])]
    except TimeoutError:
        cause = f"the proxy {proxy.proxy} did not answer a CONNECT in time"
        return [HealthFinding("fail", cause, REMEDIES[Reason.PROXY_UNREACHABLE])]
    return []


class ProxyWatch:
    def __init__(self, routing: ProxyRouting, upstream_ca: str | None) -> None:
        self.findings: list[HealthFinding] = []
        self._routing = routing
        self._connector = ProxyConnector(routing.proxy, upstream_ca)
        self.check = NamedCheck("upstream-proxy", f"{routing.proxy} takes connections", lambda: self.findings)

    async def learn_addresses(self) -> bool:
        """Say whether the proxy has an address that no sandbox is yet kept from."""
        with contextlib.suppress(ProxyFailure, TimeoutError):
            async with asyncio.timeout(PROBE_SECONDS):
                return self._routing.learn(await connector.look_up(self._routing.proxy))
        return False

    async def follow(self, on_new_address: Callable[[], None]) -> None:
        """This only opens a connection. Logins with a wrong password would get the account locked."""
        while True:
            try:
                (await self._connector.open()).close()
            except ProxyFailure as failure:
                self.findings = [HealthFinding("fail", failure.cause, REMEDIES[failure.reason])]
            else:
                self.findings = []
            await asyncio.sleep(FAILING_SECONDS if self.findings else HEALTHY_SECONDS)
            if await self.learn_addresses():
                on_new_address()
