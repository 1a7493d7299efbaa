"""These maps say where each sandbox may go."""

import socket
from collections import defaultdict
from ctypes import c_uint32
from dataclasses import dataclass, field
from enum import IntEnum
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

from ebpf_egress.kernel import libbpf, structs
from ebpf_egress.kernel.structs import CAddress, CSandboxFlag

PROTOCOLS = {"tcp": socket.IPPROTO_TCP, "udp": socket.IPPROTO_UDP}
_KEY_BITS = 64 + 128  # In a network's key, the sandbox, port and list come before the address.
_MAPPED = IPv6Network("::ffff:0:0/96")


class FlowPath(IntEnum):
    """This says how the kernel handles a flow. `bpf/include/maps.h` describes each one."""

    NONE = 0
    DIRECT = 1
    TUNNEL = 2
    STEERED = 3
    OWN = 4
    INBOUND = 5
    STOPPED = 6


class NetworkList(IntEnum):
    """A sandbox has these lists of address ranges, beside those of its TCP and UDP rules."""

    DENY = 256
    GUARD = 257
    INBOUND = 258
    SOURCE = 259


class SandboxEntry(NamedTuple):
    """This is what the hooks know about one sandbox."""

    number: int
    run: int = 0
    cgroup_id: int = 0
    narrowings: int = (
        0  # A daemon compares this with the run's record to find a narrowing that was not saved.
    )
    datagram_ports: tuple[int, int] = (0, 0)  # These are our listeners' ports, for IPv4 and then IPv6.
    stream_ports: tuple[int, int] = (0, 0)
    observe: bool = False  # What would be denied is logged and allowed.
    has_network_rules: bool = False  # Some of its rules name addresses, not hosts.
    freezes: bool = False  # Its connections stall at its run's end, as they may carry on.
    adopted: bool = False  # Some of its sockets may be older than our hooks.
    link_debits: bool = False  # Its interface hook counts bytes, so its cgroup hook must not.
    splices: bool = False  # Its tunnels go through the broker.
    carries_on: bool = False  # Its run takes over the connections of the run before.


_FLAGS = {
    "observe": CSandboxFlag.OBSERVE,
    "has_network_rules": CSandboxFlag.NETWORKS,
    "freezes": CSandboxFlag.FREEZES,
    "carries_on": CSandboxFlag.CARRIES_ON,
    "adopted": CSandboxFlag.ADOPTED,
    "link_debits": CSandboxFlag.LINK_DEBITS,
    "splices": CSandboxFlag.SPLICES,
}


class GrantTarget(NamedTuple):
    """This is where a grant leads. Port and protocol 0 mark an address as resolved, for --observe."""

    address: str
    port: int
    protocol: int


class Grant(NamedTuple):
    """A grant permits traffic to a target. Names and rules are given by their numbers, and 0 is none."""

    name: int = 0
    rule: int = 0
    fallback_rule: int = 0  # The kernel uses this one once `rule` has expired.
    path: int = FlowPath.NONE


@dataclass
class MapContents:
    """This is what the maps hold for one sandbox."""

    names: dict[str, int] = field(default_factory=dict)
    grants: dict[tuple[int, GrantTarget], Grant] = field(default_factory=dict)
    networks: dict[bytes, Grant] = field(default_factory=dict)


class Tables:
    def __init__(self, folder: str) -> None:
        self._sandboxes = libbpf.pinned_map(folder, "sandboxes", c_uint32, structs.CSandbox)
        self._names = libbpf.pinned_map(folder, "names", structs.CNameKey, c_uint32)
        self._grants = libbpf.pinned_map(folder, "grants", structs.CGrantKey, structs.CGrant)
        self._networks = libbpf.pinned_map(folder, "networks", structs.CNetworkKey, structs.CGrant)

    def put_sandbox(self, entry: SandboxEntry) -> None:
        """Store a sandbox's entry, unless the map already holds exactly that."""
        number = c_uint32(entry.number)
        wanted = structs.CSandbox(
            cgroup_id=entry.cgroup_id,
            number=entry.number,
            run=entry.run,
            flags=sum(flag for name, flag in _FLAGS.items() if getattr(entry, name)),
            datagram_port=entry.datagram_ports,
            stream_port=entry.stream_ports,
            narrowings=entry.narrowings,
        )
        if bytes(self._sandboxes.get(number) or b"") != bytes(wanted):
            self._sandboxes.put(number, wanted)

    def sandbox(self, sandbox: int) -> SandboxEntry | None:
        held = self._sandboxes.get(c_uint32(sandbox))
        if held is None:
            return None
        return SandboxEntry(
            held.number,
            held.run,
            held.cgroup_id,
            held.narrowings,
            tuple(held.datagram_port),
            tuple(held.stream_port),
            **{name: bool(held.flags & flag) for name, flag in _FLAGS.items()},
        )

    def remove_sandbox(self, sandbox: int) -> None:
        self._sandboxes.discard(c_uint32(sandbox))

    def put_name(self, sandbox: int, name: str, number: int) -> None:
        self._names.put(structs.CNameKey(sandbox, name.encode()), c_uint32(number))

    def remove_name(self, sandbox: int, name: str) -> None:
        self._names.discard(structs.CNameKey(sandbox, name.encode()))

    def put_grant(self, sandbox: int, name: int, to: GrantTarget, grant: Grant) -> None:
        self._grants.put(_grant_key(sandbox, name, to), structs.CGrant(*grant))

    def remove_grant(self, sandbox: int, name: int, to: GrantTarget) -> None:
        self._grants.discard(_grant_key(sandbox, name, to))

    def put_network(self, key: bytes, grant: Grant) -> None:
        self._networks.put(structs.CNetworkKey.from_buffer_copy(key), structs.CGrant(*grant))

    def remove_network(self, key: bytes) -> None:
        self._networks.discard(structs.CNetworkKey.from_buffer_copy(key))

    def contents(self) -> dict[int, MapContents]:
        """Read all names, grants and networks, by sandbox. A daemon that takes over starts from these."""
        found: dict[int, MapContents] = defaultdict(
            MapContents, {key.value: MapContents() for key in self._sandboxes}
        )
        for name, number in self._names.items():
            found[name.sandbox].names[name.text.decode()] = number.value
        for key, grant in self._grants.items():
            to = GrantTarget(str(key.address), key.port, key.protocol)
            found[key.sandbox].grants[key.name, to] = _grant(grant)
        for network, grant in self._networks.items():
            found[network.sandbox].networks[bytes(network)] = _grant(grant)
        return dict(found)


def network_keys(sandbox: int, listed: int, port: int, network: IPv4Network | IPv6Network) -> list[bytes]:
    """Return the keys that stand for an address range. `listed` is a protocol's number or a NetworkList.

    IPv4 addresses are stored mapped into IPv6, so an IPv6 range that would include them is split around them.
    That takes 96 keys, so for SOURCE the hook compares the IP versions instead.
    """
    parts: list[IPv4Network | IPv6Network] = [network]
    if listed != NetworkList.SOURCE and isinstance(network, IPv6Network) and network.supernet_of(_MAPPED):
        parts = [*network.address_exclude(_MAPPED)]
    return [
        bytes(structs.CNetworkKey(_KEY_BITS - _host_bits(p), sandbox, port, listed, CAddress.of(str(p[0]))))
        for p in parts
    ]


def source_entry(address: str) -> Grant:
    """Return the value that stands for an address in the list SOURCE. Both take 16 bytes."""
    return _grant(structs.CGrant.from_buffer_copy(CAddress.of(address)))


def _host_bits(network: IPv4Network | IPv6Network) -> int:
    return network.max_prefixlen - network.prefixlen


def _grant(entry: structs.CGrant) -> Grant:
    return Grant(entry.name, entry.rule, entry.fallback_rule, entry.path)


def _grant_key(sandbox: int, name: int, to: GrantTarget) -> structs.CGrantKey:
    return structs.CGrantKey(sandbox, name, CAddress.of(to.address), to.port, to.protocol)
