"""The node's own addresses, which no name may resolve to unless its rule says so."""

import asyncio
import contextlib
import socket

RTMGRP_IPV4_IFADDR, RTMGRP_IPV6_IFADDR = 0x10, 0x100


def list_addresses() -> set[str]:
    """Call this in a thread of its own: pyroute2's synchronous API runs an event loop."""
    from pyroute2 import IPRoute

    with IPRoute() as netlink:
        return {entry.get("IFA_LOCAL") or entry.get("IFA_ADDRESS") for entry in netlink.get_addr()}


class OwnAddresses:
    def __init__(self) -> None:
        self.current: set[str] = set()  # changed in place
        self._changes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self._changes.bind((0, RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR))

    async def refresh(self) -> None:
        found = await asyncio.to_thread(list_addresses)
        self.current &= found
        self.current |= found

    async def follow(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            with contextlib.suppress(OSError):  # an overflow is news of a change, too
                await loop.sock_recv(self._changes, 1)
                while True:
                    self._changes.recv(1)
            await self.refresh()
