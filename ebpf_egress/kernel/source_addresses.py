"""Finds the source address that the kernel would choose for each route of a network namespace."""

import contextlib
import socket
import sys
from collections.abc import Iterator
from ipaddress import IPv4Network, IPv6Network

from ebpf_egress.kernel import namespaces

MOST_ROUTES = 32  # of each IP version
TABLE_BYTES = 16 << 10
# These documentation addresses stand for any that only the default route covers.
_ELSEWHERE = {4: "192.0.2.1", 6: "2001:db8::1"}


def source_addresses(namespace: int | None) -> dict[IPv4Network | IPv6Network, str]:
    """Connecting a UDP socket makes the kernel choose, and sends nothing. None is the node's namespace."""
    found = {}
    with contextlib.suppress(OSError), namespaces.entered(namespace):
        for network in dict.fromkeys(_routes()):
            target = str(network[-1] - (network.num_addresses > 2)) if network.prefixlen else None
            family = socket.AF_INET if network.version == 4 else socket.AF_INET6
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
                sock.connect((target or _ELSEWHERE[network.version], 9))
                found[network] = sock.getsockname()[0]
    return found


def _routes() -> Iterator[IPv4Network | IPv6Network]:
    """Yield the main table's. The default route is always tried, since a VPN's is often in another table."""
    yield IPv4Network((0, 0))
    for fields in _rows("route")[1 : MOST_ROUTES + 1]:
        yield IPv4Network((int(fields[1], 16).to_bytes(4, sys.byteorder), int(fields[7], 16).bit_count()))
    yield IPv6Network((0, 0))
    for fields in _rows("ipv6_route")[:MOST_ROUTES]:
        if fields[-1] != "lo" and not fields[0].startswith(("fe80", "ff")):
            yield IPv6Network((int(fields[0], 16), int(fields[1], 16)))


def _rows(table: str) -> list[list[str]]:
    with open(f"/proc/thread-self/net/{table}", encoding="latin-1") as file:
        return [line.split() for line in file.readlines(TABLE_BYTES)]
