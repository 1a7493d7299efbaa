"""Defines how the broker opens a TCP connection to an origin, for both requests and tunnels."""

import socket
from collections.abc import Sequence
from typing import Protocol

from ebpf_egress.model.proxy import UpstreamProxy


class Dialer(Protocol):
    """To add a way out, implement this in a module of its own and choose it in `worker.py`."""

    async def dial(self, host: str, port: int, addresses: Sequence[str]) -> tuple[socket.socket, str]:
        """Return a non-blocking socket whose next byte goes to the origin, and the address to log for it.

        `addresses` are those of `host` that passed the address guard, the preferred one first. A dialer must
        not resolve `host` on the node. It raises `Refused` if the origin cannot be reached.
        """

    async def dial_forwarder(
        self, host: str, addresses: Sequence[str]
    ) -> tuple[socket.socket, UpstreamProxy] | None:
        """Return a socket to the proxy that takes plain HTTP requests for this host, if there is one."""
