"""Chooses synthetic addresses, which stand for a name in a sandbox and lead only to the broker.

The broker resolves the name for itself. No rule and no upstream answer can make one of these a destination.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from ipaddress import ip_network

from ebpf_egress.policy.decide import guard
from ebpf_egress.policy.names import Network, parse_address

# Browsers and SSRF filters tell public addresses from private ones, so a synthetic address is of the same
# kind as the one that it replaces. That rules out 198.18.0.0/15, which most filters refuse.
_POOLS: dict[tuple[int, bool], Network] = {  # by IP version, and by whether the real address is private
    (4, False): ip_network("192.88.99.0/24"),  # RFC 7526 withdrew this from use by 6to4 relays.
    (4, True): ip_network("0.255.255.0/24"),  # No network routes 0.0.0.0/8.
    (6, False): ip_network("3ffe:9c41:e6f2::/120"),  # RFC 3701 withdrew 3ffe::/16 from use by the 6bone.
    (6, True): ip_network("fd9c:41e6:f2b7::/120"),  # This is a random unique local prefix.
}
NETWORKS = tuple(_POOLS.values())
HALF_POOL = 127
UNLISTED_ADDRESSES = 48
# By IP version, these stand for the real address of a name that only the upstream proxy can resolve. They are
# in the pools, so nothing can reach them, but no name is given one.
UNKNOWN = {4: "192.88.99.0", 6: "3ffe:9c41:e6f2::"}


@lru_cache(maxsize=4096)
def is_synthetic(address: str) -> bool:
    parsed = parse_address(address)
    return any(parsed in network for network in NETWORKS)


def choices(real: str, name_number: int, inspected: bool) -> Iterator[str]:
    """Yield the addresses that may replace a name's real one, the preferred one first.

    The order follows from the name's number, which the kernel keeps, so it is the same after a restart.
    Inspected names have one half of each pool, so that they cannot use up the other names' addresses.
    """
    pool = _POOLS[parse_address(real).version, guard.is_guarded(real)]
    first = 1 if inspected else 1 + HALF_POOL
    return (str(pool[first + (name_number + step) % HALF_POOL]) for step in range(HALF_POOL))


@cache
def unlisted_addresses(version: int) -> tuple[str, ...]:
    """Give the end of the public pool, which a run keeps for unlisted names if it has them answered."""
    return tuple(str(_POOLS[version, False][place]) for place in range(-UNLISTED_ADDRESSES, 0))
