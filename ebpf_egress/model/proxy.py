"""Describes the node's upstream proxy, and says which destinations go through it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

LOOPBACK = ("127.0.0.0/8", "::1/128")


@dataclass(frozen=True)
class UpstreamProxy:
    """Its text form has no password, so it is fit for a message."""

    scheme: str
    host: str
    port: int
    # This is `user:password`. If there is an `auth_file`, that holds it instead.
    userinfo: str | None = field(default=None, repr=False)
    auth_file: str | None = None
    # These two are `no_proxy`. A domain covers itself and every name under it.
    direct_domains: tuple[str, ...] = ()
    direct_cidrs: tuple[str, ...] = ()
    guards_addresses: bool = False

    def __str__(self) -> str:
        return f"{self.scheme}://{authority(self.host, self.port)}"

    @property
    def direct_networks(self) -> tuple[IPv4Network | IPv6Network, ...]:
        """The node reaches these itself. Loopback is among them, since a proxy's own is another one."""
        return _networks(self.direct_cidrs)

    def is_direct_name(self, host: str) -> bool:
        return any(f".{host}".endswith(f".{domain}") for domain in ("localhost", *self.direct_domains))

    def is_direct_address(self, address: str) -> bool:
        parsed = ip_address(address)
        return any(parsed in network for network in self.direct_networks)

    def carries(self, host: str, addresses: Sequence[str]) -> bool:
        """Say whether a connection to a host, which is known to have these addresses, goes through it."""
        return not self.is_direct_name(host) and not any(map(self.is_direct_address, addresses))


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@lru_cache(maxsize=4)
def _networks(cidrs: tuple[str, ...]) -> tuple[IPv4Network | IPv6Network, ...]:
    return tuple(map(ip_network, (*LOOPBACK, *cidrs)))
