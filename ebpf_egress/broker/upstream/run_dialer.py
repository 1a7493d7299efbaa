"""Dials for one run, and keeps sight of the sockets, so that the run's end can wait for them to drain."""

import fcntl
import socket
import struct
import sys
import termios
from collections.abc import Sequence
from weakref import WeakSet

from ebpf_egress.broker.transport.tcp import limit_sending
from ebpf_egress.broker.upstream.dialer import Dialer
from ebpf_egress.model.outflow import Outflow, total
from ebpf_egress.model.proxy import UpstreamProxy

_TCP_ESTABLISHED, _TCP_CLOSE = 1, 7
_TCP_INFO = struct.Struct("=B119xQ")  # These fields of `struct tcp_info` are the state and bytes_acked.


class RunDialer:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._sockets: WeakSet[socket.socket] = WeakSet()

    async def dial(self, host: str, port: int, addresses: Sequence[str]) -> tuple[socket.socket, str]:
        sock, address = await self._dialer.dial(host, port, addresses)
        self._adopt(sock)
        return sock, address

    async def dial_forwarder(
        self, host: str, addresses: Sequence[str]
    ) -> tuple[socket.socket, UpstreamProxy] | None:
        if forwarder := await self._dialer.dial_forwarder(host, addresses):
            self._adopt(forwarder[0])
        return forwarder

    def outflow(self) -> Outflow:
        return total(_outflow(sock) for sock in self._sockets if sock.fileno() >= 0)

    def _adopt(self, sock: socket.socket) -> None:
        limit_sending(sock)
        self._sockets.add(sock)


def _outflow(sock: socket.socket) -> Outflow:
    state, acknowledged = _TCP_INFO.unpack(
        sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    )
    unsent = int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    # One byte may be the FIN, which takes a sequence number.
    return Outflow(0 if state == _TCP_CLOSE else max(0, unsent - (state != _TCP_ESTABLISHED)), acknowledged)
