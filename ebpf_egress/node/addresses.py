"""The node's own addresses, which no name may resolve to unless its rule says so."""

import asyncio
import contextlib

from ebpf_egress.kernel.netlink import Changes, netlink

RTMGRP_IPV4_IFADDR, RTMGRP_IPV6_IFADDR = 0x10, 0x100


def _list_addresses() -> set[str]:
    with netlink() as route:
        return {entry.get("IFA_LOCAL") or entry.get("IFA_ADDRESS") for entry in route.get_addr()}


class OwnAddresses:
    def __init__(self) -> None:
        self.current: set[str] = set()  # changed in place
        self._changes = Changes(RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR)

    async def refresh(self) -> None:
        found = await asyncio.to_thread(_list_addresses)
        self.current &= found
        self.current |= found

    async def follow(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # an overflow is news of a change, too
                await asyncio.get_running_loop().sock_recv(self._changes.socket, 1)
            self._changes.drain()
            await self.refresh()
