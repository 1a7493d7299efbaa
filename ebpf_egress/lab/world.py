"""The world is the remote end of the node's link. It holds everything that a sandbox might try to reach."""

import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from ebpf_egress.lab import network
from ebpf_egress.lab.authority import Authority
from ebpf_egress.lab.dns import DnsServer
from ebpf_egress.lab.host import Host, LabResources
from ebpf_egress.lab.origins import App, Handler, HttpOrigin, TcpOrigin, UdpOrigin, default_app, echo, sink
from ebpf_egress.lab.witness import Witness

DNS = "203.0.113.53"
SCOPE_HOST = 254

Origin = TypeVar("Origin", TcpOrigin, UdpOrigin, HttpOrigin)


class World(Host):
    """It owns all of 203.0.113.0/24, 192.0.2.0/24 and 2001:db8::/48, and the address `private`.

    Each origin takes a name, which it enters in `dns` (None for no name). It listens on `address` if that
    is given, else on the name's first address, else on a new one from 203.0.113.100 up. For a dual-stack
    name, start a second origin with an IPv6 `address`.
    """

    private = network.PRIVATE

    def __init__(self, site: LabResources, ca: Authority) -> None:
        super().__init__(site)
        self._ca = ca
        self._unused = iter(range(100, 255))
        self.sysctl("net.ipv6.ip_nonlocal_bind", 1)
        with self.netlink() as ip:
            for owned in network.WORLD:
                ip.route("add", dst=owned, type="local", scope=SCOPE_HOST, oif=1, table=255)
        self.dns = DnsServer(self, DNS)

    def new_address(self, version: int = 4) -> str:
        number = next(self._unused)
        return f"203.0.113.{number}" if version == 4 else f"2001:db8::{number}"

    def place(self, name: str | None, address: str | None = None) -> str:
        """Enter a name in `dns` and return its address, as the origins do, for a server of your own."""
        known = self.dns.addresses(name) if name else []
        address = address or (known[0] if known else self.new_address())
        if name and address not in known:
            self.dns.set(name, *known, address)
        return address

    def tcp(
        self, name: str | None, port: int, *, address: str | None = None, handler: Handler = echo
    ) -> TcpOrigin:
        """Start a TCP server, which echoes unless it is given another handler."""
        return self._keep(TcpOrigin(self.listen(self.place(name, address), port), handler))

    def sink(self, name: str | None, port: int, *, address: str | None = None) -> TcpOrigin:
        return self.tcp(name, port, address=address, handler=sink)

    def udp(
        self,
        name: str | None,
        port: int,
        *,
        address: str | None = None,
        answer: Callable[[bytes], bytes | None] = bytes,
    ) -> UdpOrigin:
        """Start a UDP server, which echoes unless it is given another way to answer."""
        return self._keep(UdpOrigin(self.listen(self.place(name, address), port, socket.SOCK_DGRAM), answer))

    def tls(
        self, name: str, port: int = 443, *, address: str | None = None, handler: Handler = echo
    ) -> TcpOrigin:
        """Start a TLS server, which echoes unless it is given another handler."""
        listener = self.listen(self.place(name, address), port)
        return self._keep(TcpOrigin(listener, handler, self._ca.server_context(name)))

    def http(
        self, name: str | None, port: int = 80, *, address: str | None = None, app: App = default_app
    ) -> HttpOrigin:
        return self._keep(HttpOrigin(self.listen(self.place(name, address), port), app))

    def https(
        self,
        *names: str,
        port: int = 443,
        address: str | None = None,
        app: App = default_app,
        context: ssl.SSLContext | None = None,
    ) -> HttpOrigin:
        """Start an HTTPS server. Several names share the one address and certificate, as on a CDN."""
        address = self.place(names[0], address)
        for name in names[1:]:
            self.place(name, address)
        context = context or self._ca.server_context(*names)
        return self._keep(HttpOrigin(self.listen(address, port), app, context))

    def dns_server(self, address: str | None = None, port: int = 53) -> DnsServer:
        """Start another DNS server, which has no records yet."""
        return DnsServer(self, address or self.new_address(), port)

    def witness(self) -> Witness:
        """Record every packet that arrives from now on."""
        return Witness(self, "eth0")

    def _keep(self, origin: Origin) -> Origin:
        self.site.cleanup.callback(origin.close)
        return origin
