"""Follows the node's own addresses, which no name may resolve to unless its rule says so."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

import psutil

from ebpf_egress.kernel.netlink import Changes

RTMGRP_IPV4_IFADDR, RTMGRP_IPV6_IFADDR = 0x10, 0x100
PAUSE_SECONDS = 0.05


def _list_addresses() -> set[str]:
    """This avoids pyroute2, which would add 10 MB to every daemon."""
    return {
        entry.address.partition("%")[0]
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


class OwnAddresses:
    def __init__(self) -> None:
        self.current: set[str] = set()  # changed in place
        self._changes = Changes(RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR)

    async def refresh(self) -> set[str]:
        """Read the addresses again, and give those that are new."""
        found = await asyncio.to_thread(_list_addresses)
        if found != self.current:  # The kernel may skip an address if the list changes while it is read.
            found |= await asyncio.to_thread(_list_addresses)
        added = found - self.current
        self.current &= found
        self.current |= found
        return added

    async def follow(self, on_added: Callable[[set[str]], None]) -> None:
        stale = False
        while True:
            if not stale:
                with contextlib.suppress(OSError):  # An overflow is news of a change, too.
                    await asyncio.get_running_loop().sock_recv(self._changes.socket, 1)
            self._changes.drain()
            try:
                added, stale = await self.refresh(), False
            except OSError:
                added, stale = set(), True
            if added:
                on_added(added)
            await asyncio.sleep(PAUSE_SECONDS)
