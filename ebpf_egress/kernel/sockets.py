"""This finds and destroys a sandbox's sockets, by sock_diag.

The messages are packed by hand. pyroute2 has neither SOCK_DESTROY nor a filter by cgroup, and the reset after
a spent budget waits on this code.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.structs import MAPPED_PREFIX, CSocketId, pack_address

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY, SOCK_DESTROY = 20, 21
NLMSG_ERROR, NLMSG_DONE = 2, 3
REQUEST, ACK, DUMP = 1, 4, 0x300
REQUEST_BYTECODE, BC_JUMP, BC_CGROUP = 1, 1, 13
MOST_CGROUPS = 4000  # One filter holds this many.
# This is every TCP state but SYN_RECV, TIME_WAIT, CLOSE and LISTEN. Connected UDP counts as established.
CONNECTED = sum(1 << state for state in (1, 2, 4, 5, 8, 9, 11))
SYN_SENT, FIN_WAIT2 = 2, 5
DIAG_INFO = 2  # This attribute holds a socket's tcp_info.
TCPI_BYTES_ACKED = 120
WAIT = 2.0

_HEADER = struct.Struct("=IHHII")
_QUERY = struct.Struct("=BBBxI48s")
_REPLY = struct.Struct("=BBxx48s8xI8x")
_ATTRIBUTE = struct.Struct("=HH")
_OPERATION = struct.Struct("=BBH")  # This is a test, and how far to jump if it holds and if not.
LOOPBACKS = (pack_address("127.0.0.1"), pack_address("::1"))


class InetSocket(NamedTuple):
    family: int
    protocol: int
    identity: bytes  # This is the kernel's inet_diag_sockid.
    unsent: int = 0
    acknowledged: int | None = None  # A TCP connection that can still send has this many bytes delivered.

    def end(self, remote: bool) -> tuple[bytes, int]:
        """Return one end's address, mapped to IPv6, and port."""
        address = self.identity[20:36] if remote else self.identity[4:20]
        port = int.from_bytes(self.identity[2:4] if remote else self.identity[:2], "big")
        return (MAPPED_PREFIX + address[:4] if self.family == socket.AF_INET else address), port

    @classmethod
    def of(cls, id_: CSocketId) -> "InetSocket":
        ports = struct.pack("!HH", id_.local_port, id_.remote_port)
        identity = ports + bytes(id_.local) + bytes(id_.remote) + struct.pack("=IQ", id_.device, id_.cookie)
        return cls(id_.family, socket.IPPROTO_TCP, identity)


class SocketTable:
    """This lists and destroys the sockets of one network namespace."""

    def __init__(self, namespace: int | None) -> None:
        with namespaces.entered(namespace):
            self._link = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG)
        self._link.settimeout(WAIT)

    def close(self) -> None:
        self._link.close()

    def connections(self, cgroups: Collection[int], protocol: int = socket.IPPROTO_TCP) -> list[InetSocket]:
        found = []
        for family in (socket.AF_INET, socket.AF_INET6):
            query = _QUERY.pack(family, protocol, 1 << DIAG_INFO - 1, CONNECTED, b"") + _in_any_of(cgroups)
            for body in self._ask(SOCK_DIAG_BY_FAMILY, DUMP, query):
                _, state, identity, unsent = _REPLY.unpack_from(body)
                acknowledged = None if state in (SYN_SENT, FIN_WAIT2) else _acknowledged(body)
                found.append(
                    InetSocket(family, protocol, identity, 0 if state == SYN_SENT else unsent, acknowledged)
                )
        return found

    def destroy(self, connection: InetSocket) -> None:
        """Give the owner ECONNABORTED and the peer a reset. The cookie protects a later socket."""
        query = _QUERY.pack(connection.family, connection.protocol, 0, CONNECTED, connection.identity)
        with contextlib.suppress(FileNotFoundError):
            list(self._ask(SOCK_DESTROY, ACK, query))

    def _ask(self, kind: int, flags: int, query: bytes) -> Iterator[bytes]:
        self._link.send(_HEADER.pack(_HEADER.size + len(query), kind, REQUEST | flags, 0, 0) + query)
        while True:
            data, at = self._link.recv(65536), 0
            while at < len(data):
                length, answer = _HEADER.unpack_from(data, at)[:2]
                body = data[at + _HEADER.size : at + length]
                if answer in (NLMSG_DONE, NLMSG_ERROR):
                    if error := -int.from_bytes(body[:4], "little", signed=True):
                        raise OSError(error, os.strerror(error))
                    return
                yield body
                at += (length + 3) & ~3


def _acknowledged(reply: bytes) -> int | None:
    at = _REPLY.size
    while at + _ATTRIBUTE.size <= len(reply):
        length, kind = _ATTRIBUTE.unpack_from(reply, at)
        if kind == DIAG_INFO:
            (count,) = struct.unpack_from("=Q", reply, at + _ATTRIBUTE.size + TCPI_BYTES_ACKED)
            return max(int(count) - 1, 0)  # The kernel counts the SYN.
        at += max((length + 3) & ~3, _ATTRIBUTE.size)
    return None


def _in_any_of(cgroups: Collection[int]) -> bytes:
    """Build an inet_diag filter. Jumping to its very end accepts a socket, and past that rejects it."""
    program = b""
    for cgroup in list(cgroups)[:MOST_CGROUPS]:
        accept = _OPERATION.pack(BC_JUMP, _OPERATION.size, _OPERATION.size + len(program)) if program else b""
        program = _OPERATION.pack(BC_CGROUP, 12, 16) + struct.pack("=Q", cgroup) + accept + program
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(program), REQUEST_BYTECODE) + program


def outward(connections: list[InetSocket]) -> list[InetSocket]:
    """Leave out the connections that have both their ends in the list."""
    ends = {(c.end(remote=False), c.end(remote=True)) for c in connections}
    return [c for c in connections if (c.end(remote=True), c.end(remote=False)) not in ends]
