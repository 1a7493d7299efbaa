"""The only place where the broker opens a connection."""

import asyncio
import itertools
import socket
import ssl
from typing import NamedTuple

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.model.reasons import Reason


class Place(NamedTuple):
    """A destination as the ledger knows it, and the address at which it was reached."""

    name: int
    address: str
    port: int


async def dial(addresses: list[str], port: int) -> tuple[socket.socket, str]:
    """Connect to the first of the guarded addresses that answers. A slow one only gets a head start."""
    families = [[a for a in addresses if (":" in a) == (":" in addresses[0])]]
    families.append([a for a in addresses if a not in families[0]])
    waiting = [address for pair in itertools.zip_longest(*families) for address in pair if address]
    attempts: dict[asyncio.Future[None], tuple[socket.socket, str]] = {}
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(limits.DIAL_SECONDS):
            while waiting or attempts:
                if waiting:
                    address = waiting.pop(0)
                    sock = _begin(address, port)
                    if sock is None:
                        continue
                    attempt = loop.create_future()
                    loop.add_writer(sock.fileno(), _settle, attempt)
                    attempts[attempt] = sock, address
                patience = limits.NEXT_ADDRESS_SECONDS if waiting else None
                done, _ = await asyncio.wait(attempts, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                for attempt in done:
                    sock, address = attempts.pop(attempt)
                    loop.remove_writer(sock.fileno())
                    if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                        return sock, address
                    sock.close()
    except TimeoutError:
        pass
    finally:
        for sock, _ in attempts.values():
            loop.remove_writer(sock.fileno())
            sock.close()
    raise Refused(Reason.ORIGIN_UNREACHABLE)


async def open_wire(
    turns: FairScheduler, sock: socket.socket, tls: ssl.SSLContext | None, host: str
) -> Transport:
    """With `tls`, returns only once the origin has proved to be `host`. The wire comes held."""
    loop = asyncio.get_running_loop()
    opening = _Opening(loop.create_future())
    wire = opening.wire = Transport(turns, opening)
    if tls:
        wire.secure(tls, host)
    else:
        opening.received(b"")
    try:
        await loop.create_connection(lambda: wire, sock=sock)
    except OSError:
        sock.close()
        raise Refused(Reason.ORIGIN_UNREACHABLE) from None
    opened = False
    try:
        async with asyncio.timeout(limits.DIAL_SECONDS):
            await opening.done
        opened = not opening.failed
    except TimeoutError:
        pass
    finally:
        if not opened:
            wire.abort()
    if opened:
        return wire
    unverified = isinstance(wire.error, ssl.SSLCertVerificationError)
    raise Refused(Reason.ORIGIN_UNVERIFIED if unverified else Reason.ORIGIN_UNREACHABLE)


def keep_alive(sock: socket.socket) -> None:
    """A stream may be silent for hours, so only TCP can tell that the other side has vanished."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, limits.KEEP_ALIVE_SECONDS)


def _begin(address: str, port: int) -> socket.socket | None:
    sock = None
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        keep_alive(sock)
        sock.connect((address, port))
    except BlockingIOError:
        pass
    except OSError:
        if sock:
            sock.close()
        return None
    return sock


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class _Opening:
    """A wire's peer until the handshake is over."""

    wire: Transport

    def __init__(self, done: asyncio.Future[None]) -> None:
        self.done = done
        self.failed = False

    def received(self, data: bytes) -> None:
        self.wire.hold(True)
        _settle(self.done)

    def ended(self) -> None:
        self.lost()

    def lost(self) -> None:
        self.failed = True
        _settle(self.done)

    def congested(self, congested: bool) -> None:
        pass
