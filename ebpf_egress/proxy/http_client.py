"""Connects the requests that the node makes itself, such as webhooks, through the proxy if there is one."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from http.client import HTTPConnection, HTTPResponse
from urllib.parse import urlsplit

from ebpf_egress.model.proxy import UpstreamProxy, authority
from ebpf_egress.proxy.connector import ProxyConnector, verifying_context
from ebpf_egress.proxy.messages import authorization, own_answer


def http_connection(
    url: str, proxy: UpstreamProxy | None, upstream_ca: str | None, timeout: float
) -> HTTPConnection:
    """Give a connection to the URL's host, which blocks and is opened by its first request.

    A failure of the proxy is an OSError whose `strerror` says so.
    """
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    connection = _NodeConnection(parts.hostname or "", parts.port or (443 if secure else 80), timeout)
    connection.secure, connection.proxy, connection.upstream_ca = secure, proxy, upstream_ca
    connection.default_port = 443 if secure else 80
    return connection


class _NodeConnection(HTTPConnection):
    secure: bool
    proxy: UpstreamProxy | None
    upstream_ca: str | None
    _carrier: UpstreamProxy | None = None

    def connect(self) -> None:
        if proxy := self._carrier:
            self.sock = _open_in_thread(
                ProxyConnector(proxy, self.upstream_ca),
                lambda connector: connector.tunnel(self.host, self.port) if self.secure else connector.open(),
            )
            self.sock.settimeout(self.timeout)
        else:
            super().connect()
        if self.secure:
            self.sock = verifying_context(self.upstream_ca).wrap_socket(self.sock, server_hostname=self.host)

    def putrequest(
        self, method: str, url: str, skip_host: bool = False, skip_accept_encoding: bool = False
    ) -> None:
        if self.sock is None:
            self._carrier = self.proxy if self.proxy and self._is_carried(self.proxy) else None
        forwarder = None if self.secure else self._carrier
        if forwarder:
            url = f"http://{authority(self.host, self.port).removesuffix(':80')}{url}"
        super().putrequest(method, url, skip_host, skip_accept_encoding)
        if forwarder and (value := authorization(forwarder)):
            self.putheader("Proxy-Authorization", value)

    def getresponse(self) -> HTTPResponse:
        response = super().getresponse()
        if self._carrier and not self.secure:
            fields = {name.lower().encode(): value.encode() for name, value in response.getheaders()}
            if failure := own_answer(self._carrier, response.status, fields):
                raise failure
        return response

    def _is_carried(self, proxy: UpstreamProxy) -> bool:
        """A name is looked up only if `no_proxy` has a CIDR that its address might be in."""
        addresses = []
        with contextlib.suppress(OSError):
            flags = 0 if proxy.direct_cidrs else socket.AI_NUMERICHOST
            addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(self.host, None, flags=flags)]
        return proxy.carries(self.host, addresses)


def _open_in_thread(
    connector: ProxyConnector, begin: Callable[[ProxyConnector], Awaitable[socket.socket]]
) -> socket.socket:
    """Open a socket on a loop of its own, which runs for as long as that socket needs a relay."""
    opened: Future[socket.socket] = Future()

    async def serve() -> None:
        try:
            opened.set_result(await begin(connector))
        except Exception as error:
            opened.set_exception(error)
        else:
            await asyncio.gather(*connector.relays)

    threading.Thread(target=lambda: asyncio.run(serve()), daemon=True).start()
    return opened.result()
