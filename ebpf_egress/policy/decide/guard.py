"""The address guard: private, special and cloud platform addresses need a rule that says so."""

from collections.abc import Container
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_network

from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.names import (
    Address,
    Network,
    covers,
    is_address,
    is_localhost,
    network_within,
    parse_address,
)
from ebpf_egress.policy.rules import Rule

SPECIAL: tuple[Network, ...] = tuple(
    ip_network(text)
    for text in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.168.0.0/16",
        "224.0.0.0/4",
        "240.0.0.0/4",
        "::/96",
        "::ffff:0:0/96",
        "64:ff9b:1::/48",
        "fc00::/7",
        "fe80::/10",
        "fec0::/10",
        "ff00::/8",
    )
)
# These look public, but lead to a cloud's own services and only from inside it. The other clouds keep their
# metadata and platform addresses in the ranges above.
CLOUD_PLATFORMS: tuple[Network, ...] = (
    ip_network("168.63.129.16/32"),  # This is Azure's WireServer.
    ip_network("161.26.0.0/16"),  # These are IBM Cloud's infrastructure endpoints.
    ip_network("166.8.0.0/14"),  # These are IBM Cloud's private service endpoints.
)
_RANGES = SPECIAL + CLOUD_PLATFORMS
_NO_SERVERS = CLOUD_PLATFORMS + tuple(
    ip_network(text)
    for text in (
        *("0.0.0.0/8", "169.254.0.0/16", "192.0.0.0/24", "224.0.0.0/3", "::/128", "fe80::/10", "ff00::/8"),
        *("100.100.100.200/32", "fd00:ec2::/32", "fd20:ce::/32"),  # Alibaba's, AWS's and Google's metadata
    )
)
_NAT64 = IPv6Network("64:ff9b::/96")
_SIX_TO_FOUR = IPv6Network("2002::/16")


def forms(network: Network) -> tuple[Network, ...]:
    """Return a network, and the IPv6 ones that a NAT64 or 6to4 gateway would turn into it."""
    if network.version == 6:
        return (network,)
    first, length = int(network.network_address), network.prefixlen
    return network, *(
        IPv6Network((int(gateway[0]) | first << (96 - gateway.prefixlen), gateway.prefixlen + length))
        for gateway in (_NAT64, _SIX_TO_FOUR)
    )


GUARDED = tuple(form for network in _RANGES for form in forms(network))


@lru_cache(maxsize=4096)
def readings(text: str) -> tuple[Address, ...]:
    """Return an address, and the IPv4 address that a NAT64 or 6to4 gateway would turn it into."""
    address = parse_address(text)
    if isinstance(address, IPv6Address):
        inner = IPv4Address(address.packed[12:]) if address in _NAT64 else address.sixtofour
        if inner:
            return address, inner
    return (address,)


@lru_cache(maxsize=4096)
def is_guarded(address: str) -> bool:
    return any(reading in network for reading in readings(address) for network in _RANGES)


def admits(rule: Rule, address: str, own: Container[str] = ()) -> bool:
    """Say whether a name of this rule may resolve to this address. `own` holds the node's addresses."""
    if not is_guarded(address) and not any(str(reading) in own for reading in readings(address)):
        return True
    return is_in_networks(rule, address)


def is_in_networks(rule: Rule, address: str) -> bool:
    return any(reading in network for reading in readings(address) for network in rule.networks)


def may_be_a_server(address: str) -> bool:
    """Say whether a company might run a service there, unlike at a metadata service's or a group address."""
    return not any(reading in network for reading in readings(address) for network in _NO_SERVERS)


def may_connect(rule: Rule, host: str, address: str, own: Container[str]) -> bool:
    """Say whether a request for `host`, which `decide()` allowed by this rule, may go to this address.

    `decide()` has already guarded a host that is itself an address.
    """
    if is_address(host) or admits(rule, address, own):
        return True
    return any(opens_loopback(to, address) for to in rule.destinations if covers(to.host, host))


def opens_loopback(destination: Destination, address: str) -> bool:
    """A destination that spells out `localhost` opens the loopback address, as `127.0.0.1` does."""
    return is_localhost(destination.written.host) and parse_address(address).is_loopback


@lru_cache(maxsize=1024)
def open_networks(destination: Destination, extra: tuple[Network, ...]) -> tuple[Network, ...]:
    """Return the networks that an address or CIDR reaches. `extra` is its rule's `networks`.

    A destination that names a private address or range opens it. A wider CIDR such as 0.0.0.0/0 does not.
    """
    named, written = ip_network(destination.host), ip_network(destination.written.host)
    parts = [named]
    for hole in GUARDED:
        if network_within(hole, written) and hole != written:
            parts = [rest for part in parts for rest in _without(part, hole)]
    if parts != [named]:
        parts += [network for network in extra if network_within(network, named) and network != named]
        if any(network_within(named, network) for network in extra):
            return (named,)
    return tuple(parts)


def _without(network: Network, hole: Network) -> list[Network]:
    if network_within(network, hole):
        return []
    if not network_within(hole, network):
        return [network]
    return [rest for half in network.subnets() for rest in _without(half, hole)]
