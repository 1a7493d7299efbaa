"""Telling the kernel which listeners are ours, and asking it who reached them."""

import ctypes
import socket
import struct
from ctypes import c_int, c_uint32, c_uint64
from typing import Any

from ebpf_egress.kernel import libbpf, structs

TCP_SAVE_SYN = 27
TCP_SAVED_SYN = 28
QUOTA = 2048  # as in bpf/ticket.h
SYN_LIMIT = 512
KEY = struct.Struct("=I4sHH")  # structs.TicketKey


class Tickets:
    def __init__(self, folder: str) -> None:
        self.listeners = libbpf.pinned_map(folder, "listeners", c_int, c_uint32)
        self.issued = libbpf.pinned_map(folder, "tickets", structs.TicketKey, structs.Ticket)
        self.stubs = libbpf.pinned_map(folder, "ticket_stubs", c_uint64, structs.TicketKey)

    def forget(self, sandbox: int) -> None:
        for turn in range(sandbox << 32, (sandbox << 32) + QUOTA):
            if (ticket := self.stubs.get(c_uint64(turn))) is None:
                return
            self.issued.discard(ticket)
            self.stubs.discard(c_uint64(turn))


class OrigDstTable:
    """One sandbox's. Every DNS query comes through here, so nothing is allocated for one."""

    def __init__(self, tickets: Tickets, sandbox: int) -> None:
        self.last = structs.Ticket()
        self._tickets, self._sandbox = tickets, sandbox
        self._key = structs.TicketKey()
        self._arguments = (tickets.issued.fd, ctypes.byref(self._key), ctypes.byref(self.last))
        self._lookup = libbpf.library().bpf_map_lookup_elem

    def claim(self, listener: socket.socket) -> None:
        """Traffic is steered only to a socket that has been claimed for its sandbox."""
        if listener.type == socket.SOCK_STREAM:
            listener.setsockopt(socket.IPPROTO_TCP, TCP_SAVE_SYN, 1)
        self._tickets.listeners.put(c_int(listener.fileno()), c_uint32(self._sandbox))

    def check_datagram(self, peer: tuple[Any, ...], query: bytes) -> bool:
        """Did the sandbox send this? If so, `last` is its ticket."""
        KEY.pack_into(self._key, 0, self._sandbox, query, peer[1], 17)
        return not self._lookup(*self._arguments)

    def check_connection(self, peer: tuple[Any, ...], connection: socket.socket) -> bool:
        """The same for an accepted connection. A port can be used again, but its SYN cannot be guessed."""
        syn = connection.getsockopt(socket.IPPROTO_TCP, TCP_SAVED_SYN, SYN_LIMIT)
        if not syn:
            return False
        tcp = 20 if syn[0] >> 4 == 4 else 40
        KEY.pack_into(self._key, 0, self._sandbox, syn[tcp + 4 : tcp + 8], peer[1], 6)
        if self._lookup(*self._arguments):
            return False
        self._tickets.issued.discard(self._key)
        return True
