"""The maps that say where each sandbox may go."""

import socket
from collections import defaultdict
from ctypes import c_uint32
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

from ebpf_egress.kernel import libbpf, structs
from ebpf_egress.kernel.structs import Address, Path

PROTOCOLS = {"tcp": socket.IPPROTO_TCP, "udp": socket.IPPROTO_UDP}
_KEY_BITS = 64 + 128  # the sandbox, port and list come before the address in a network's key
_MAPPED = IPv6Network("::ffff:0:0/96")


class Socket(NamedTuple):
    """Where a grant leads. Port and protocol 0 mark an address as resolved, for --observe."""

    address: str
    port: int
    protocol: int


class Grant(NamedTuple):
    name: int = 0
    rule: int = 0
    heir: int = 0
    path: int = Path.NONE


@dataclass
class Stored:
    """What the maps hold for one sandbox."""

    names: dict[str, int] = field(default_factory=dict)
    grants: dict[tuple[int, Socket], Grant] = field(default_factory=dict)
    networks: dict[bytes, Grant] = field(default_factory=dict)


class Tables:
    def __init__(self, folder: str) -> None:
        self._sandboxes = libbpf.pinned_map(folder, "sandboxes", c_uint32, structs.Sandbox)
        self._names = libbpf.pinned_map(folder, "names", structs.NameKey, c_uint32)
        self._grants = libbpf.pinned_map(folder, "grants", structs.GrantKey, structs.Grant)
        self._networks = libbpf.pinned_map(folder, "networks", structs.NetworkKey, structs.Grant)

    def put_sandbox(self, entry: structs.Sandbox) -> None:
        self._sandboxes.put(c_uint32(entry.number), entry)

    def sandbox(self, sandbox: int) -> structs.Sandbox | None:
        return self._sandboxes.get(c_uint32(sandbox))

    def remove_sandbox(self, sandbox: int) -> None:
        self._sandboxes.discard(c_uint32(sandbox))

    def put_name(self, sandbox: int, name: str, number: int) -> None:
        self._names.put(structs.NameKey(sandbox, name.encode()), c_uint32(number))

    def remove_name(self, sandbox: int, name: str) -> None:
        self._names.discard(structs.NameKey(sandbox, name.encode()))

    def put_grant(self, sandbox: int, name: int, to: Socket, grant: Grant) -> None:
        self._grants.put(_grant_key(sandbox, name, to), structs.Grant(*grant))

    def remove_grant(self, sandbox: int, name: int, to: Socket) -> None:
        self._grants.discard(_grant_key(sandbox, name, to))

    def put_network(self, key: bytes, grant: Grant) -> None:
        self._networks.put(structs.NetworkKey.from_buffer_copy(key), structs.Grant(*grant))

    def remove_network(self, key: bytes) -> None:
        self._networks.discard(structs.NetworkKey.from_buffer_copy(key))

    def stored(self) -> dict[int, Stored]:
        """Everything, by sandbox, for a daemon that is taking over."""
        found: dict[int, Stored] = defaultdict(Stored, {key.value: Stored() for key in self._sandboxes})
        for name, number in self._names.items():
            found[name.sandbox].names[name.text.decode()] = number.value
        for key, grant in self._grants.items():
            to = Socket(str(key.address), key.port, key.protocol)
            found[key.sandbox].grants[key.name, to] = _grant(grant)
        for network, grant in self._networks.items():
            found[network.sandbox].networks[bytes(network)] = _grant(grant)
        return dict(found)


def network_keys(sandbox: int, listed: int, port: int, network: IPv4Network | IPv6Network) -> list[bytes]:
    """`listed` is a protocol's number or a NetworkList. An IPv6 range must not take in mapped IPv4."""
    parts: list[IPv4Network | IPv6Network] = [network]
    if isinstance(network, IPv6Network) and network.supernet_of(_MAPPED):
        parts = [*network.address_exclude(_MAPPED)]
    return [
        bytes(structs.NetworkKey(_KEY_BITS - _host_bits(p), sandbox, port, listed, Address.of(str(p[0]))))
        for p in parts
    ]


def _host_bits(network: IPv4Network | IPv6Network) -> int:
    return network.max_prefixlen - network.prefixlen


def _grant(entry: structs.Grant) -> Grant:
    return Grant(entry.name, entry.rule, entry.heir, entry.path)


def _grant_key(sandbox: int, name: int, to: Socket) -> structs.GrantKey:
    return structs.GrantKey(sandbox, name, Address.of(to.address), to.port, to.protocol)
