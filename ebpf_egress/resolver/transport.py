"""DNS over sockets: TCP framing, and one query to one upstream server."""

import asyncio
import secrets
import socket
from typing import NamedTuple

from ebpf_egress.kernel.orig_dst import SocketAddress
from ebpf_egress.resolver.replies import Unusable, UpstreamQuery, UpstreamReply, read_reply, write_query

MAX_MESSAGE_BYTES = 65535
MAX_STRAYS = 16


class DnsServerAddress(NamedTuple):
    family: socket.AddressFamily
    address: SocketAddress


async def receive_message(sock: socket.socket, limit: int) -> bytes:
    length = int.from_bytes(await _receive_exactly(sock, 2))
    if length > limit:
        raise ConnectionError(f"a DNS message of {length} bytes is past the limit of {limit}")
    return await _receive_exactly(sock, length)


async def send_message(sock: socket.socket, message: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(sock, len(message).to_bytes(2) + message)


async def _receive_exactly(sock: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        part = await asyncio.get_running_loop().sock_recv(sock, count - len(data))
        if not part:
            raise ConnectionError("the peer closed the connection")
        data += part
    return bytes(data)


async def exchange(server: DnsServerAddress, name: str, family: int) -> UpstreamReply | None:
    """Give None if the server cannot help. The caller sets the time limit."""
    try:
        return await ask(server, name, family)
    except OSError:
        return None


async def ask(server: DnsServerAddress, name: str, family: int) -> UpstreamReply | None:
    """Give None if the server's reply is of no use, and raise OSError if it cannot be asked."""
    asked = UpstreamQuery(secrets.randbits(16), name, family)
    reply = await _over_udp(server, asked)
    if reply is Unusable.NO_EDNS:
        asked = UpstreamQuery(secrets.randbits(16), name, family, edns=False)
        reply = await _over_udp(server, asked)
    if reply is Unusable.TRUNCATED:
        reply = await _over_tcp(server, asked)
    return reply if isinstance(reply, UpstreamReply) else None


async def _over_udp(server: DnsServerAddress, asked: UpstreamQuery) -> UpstreamReply | Unusable:
    # A new socket gets a random port, and a connected one hears from that server alone.
    with socket.socket(server.family, socket.SOCK_DGRAM) as sock:
        sock.setblocking(False)
        sock.connect(server.address)
        sock.send(write_query(asked))
        for _ in range(MAX_STRAYS):
            reply = read_reply(asked, await asyncio.get_running_loop().sock_recv(sock, MAX_MESSAGE_BYTES))
            if reply is not Unusable.STRAY:
                return reply
    return Unusable.FAILED


async def _over_tcp(server: DnsServerAddress, asked: UpstreamQuery) -> UpstreamReply | Unusable:
    with socket.socket(server.family, socket.SOCK_STREAM) as sock:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, server.address)
        await send_message(sock, write_query(asked))
        return read_reply(asked, await receive_message(sock, MAX_MESSAGE_BYTES))
