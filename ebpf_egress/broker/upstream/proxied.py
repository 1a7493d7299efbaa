"""Reaches origins through the node's upstream proxy, but for those in `no_proxy`."""

import socket
from collections.abc import Awaitable, Sequence

from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.transport.tcp import set_tcp_options
from ebpf_egress.broker.upstream.dialer import Dialer
from ebpf_egress.broker.upstream.direct import DirectDialer
from ebpf_egress.model.proxy import UpstreamProxy
from ebpf_egress.model.worker import WorkerSettings
from ebpf_egress.proxy.connector import ProxyConnector
from ebpf_egress.proxy.messages import ProxyFailure


def dialer_for(settings: WorkerSettings) -> Dialer:
    if not settings.proxy:
        return DirectDialer()
    return ProxyDialer(ProxyConnector(settings.proxy, settings.upstream_ca))


class ProxyDialer:
    def __init__(self, connector: ProxyConnector) -> None:
        self._connector = connector
        self._direct = DirectDialer()

    async def dial(self, host: str, port: int, addresses: Sequence[str]) -> tuple[socket.socket, str]:
        """The proxy does not say which address it chose, so the log gets the first that the node knows."""
        if not self._connector.proxy.carries(host, addresses):
            return await self._direct.dial(host, port, addresses)
        return await _opened(self._connector.tunnel(host, port)), addresses[0]

    async def dial_forwarder(
        self, host: str, addresses: Sequence[str]
    ) -> tuple[socket.socket, UpstreamProxy] | None:
        proxy = self._connector.proxy
        return (await _opened(self._connector.open()), proxy) if proxy.carries(host, addresses) else None


async def _opened(opening: Awaitable[socket.socket]) -> socket.socket:
    try:
        sock = await opening
    except ProxyFailure as failure:
        raise Refused(failure.reason, failure.cause) from None
    set_tcp_options(sock)
    return sock
