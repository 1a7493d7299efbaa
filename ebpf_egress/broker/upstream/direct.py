"""Connects straight to an origin's addresses."""

import asyncio
import itertools
import os
import socket
from collections.abc import Sequence

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.transport.tcp import set_tcp_options
from ebpf_egress.model.reasons import Reason


class DirectDialer:
    async def dial(self, host: str, port: int, addresses: Sequence[str]) -> tuple[socket.socket, str]:
        """Race the addresses as Happy Eyeballs does (RFC 8305): each gets a head start on the next."""
        families = [[a for a in addresses if (":" in a) == (":" in addresses[0])]]
        families.append([a for a in addresses if a not in families[0]])
        waiting = [address for pair in itertools.zip_longest(*families) for address in pair if address]
        attempts: dict[asyncio.Future[None], tuple[socket.socket, str]] = {}
        loop = asyncio.get_running_loop()
        cause = ""
        try:
            async with asyncio.timeout(limits.DIAL_SECONDS):
                while waiting or attempts:
                    if waiting:
                        address = waiting.pop(0)
                        try:
                            sock = _begin(address, port)
                        except OSError as error:
                            cause = cause or f"cannot connect to {address}: {error.strerror}"
                            continue
                        attempt = loop.create_future()
                        loop.add_writer(sock.fileno(), _settle, attempt)
                        attempts[attempt] = sock, address
                    patience = limits.NEXT_ADDRESS_SECONDS if waiting else None
                    done, _ = await asyncio.wait(
                        attempts, timeout=patience, return_when=asyncio.FIRST_COMPLETED
                    )
                    for attempt in done:
                        sock, address = attempts.pop(attempt)
                        loop.remove_writer(sock.fileno())
                        if not (errno := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                            return sock, address
                        cause = f"cannot connect to {address}: {os.strerror(errno)}"
                        sock.close()
        except TimeoutError:
            cause = f"no answer to a connection in {limits.DIAL_SECONDS} s"
        finally:
            for sock, _ in attempts.values():
                loop.remove_writer(sock.fileno())
                sock.close()
        raise Refused(Reason.ORIGIN_UNREACHABLE, cause)

    async def dial_forwarder(self, host: str, addresses: Sequence[str]) -> None:
        """There is no proxy."""


def _begin(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        set_tcp_options(sock)
        sock.connect((address, port))
    except BlockingIOError:
        pass
    except OSError:
        sock.close()
        raise
    return sock


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
