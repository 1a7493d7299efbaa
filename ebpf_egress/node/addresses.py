"""Follows the node's own addresses, which no name may resolve to unless its rule says so."""

import asyncio
import contextlib
from collections.abc import Callable

from ebpf_egress.kernel.netlink import Changes, dump, netlink

RTMGRP_IPV4_IFADDR, RTMGRP_IPV6_IFADDR = 0x10, 0x100
PAUSE_SECONDS = 0.05


def _list_addresses() -> set[str]:
    with netlink() as route:
        return {entry.get("IFA_LOCAL") or entry.get("IFA_ADDRESS") for entry in dump(route.get_addr)}


class OwnAddresses:
    def __init__(self) -> None:
        self.current: set[str] = set()  # changed in place
        self._changes = Changes(RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR)

    async def refresh(self) -> set[str]:
        """Read the addresses again, and give those that are new."""
        found = await asyncio.to_thread(_list_addresses)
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
