"""Turns a socket that is connected to an origin into a transport, after verifying the origin by TLS."""

import asyncio
import socket
import ssl

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.broker.upstream.faults import fault_of
from ebpf_egress.model.reasons import Reason


async def open_transport(
    scheduler: FairScheduler, sock: socket.socket, tls: ssl.SSLContext | None, host: str
) -> Transport:
    """Return a paused transport. With `tls`, return only once the origin has proved to be `host`."""
    handshake = _HandshakeWaiter()
    transport = handshake.transport = Transport(scheduler, handshake)
    if tls:
        transport.start_tls(tls, host)
    else:
        handshake.received(b"")
    try:
        await asyncio.get_running_loop().create_connection(lambda: transport, sock=sock)
    except OSError as error:
        sock.close()
        raise Refused(Reason.ORIGIN_UNREACHABLE, error.strerror) from None
    opened = False
    try:
        async with asyncio.timeout(limits.DIAL_SECONDS):
            await handshake.done.wait()
        opened = not handshake.failed
    except TimeoutError:
        cause = f"the TLS handshake was not done in {limits.DIAL_SECONDS} s"
        raise Refused(Reason.ORIGIN_UNREACHABLE, cause) from None
    finally:
        if not opened:
            transport.abort()
    if opened:
        return transport
    raise fault_of(transport, "during the TLS handshake")


class _HandshakeWaiter:
    """This is the transport's handler until the handshake is over."""

    transport: Transport

    def __init__(self) -> None:
        self.done = asyncio.Event()
        self.failed = False

    def received(self, data: bytes) -> None:
        self.transport.set_paused(True)
        self.done.set()

    def ended(self) -> None:
        self.lost()

    def lost(self) -> None:
        self.failed = True
        self.done.set()

    def congested(self, congested: bool) -> None:
        pass
