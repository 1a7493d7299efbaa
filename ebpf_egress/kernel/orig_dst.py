"""This finds the original destination and process of redirected traffic, like `SO_ORIGINAL_DST`.

A hook records them when it steers traffic to one of our listeners. Finding the record also proves that the
traffic came from the sandbox, and not from another process on the node.
"""

import ctypes
import socket
import struct
from ctypes import c_int, c_uint32, c_uint64

from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.structs import COrigDst, COrigDstKey
from ebpf_egress.model.worker import OriginalDestination

TCP_SAVE_SYN = 27
TCP_SAVED_SYN = 28
EVICTION_SLOTS = 2048  # Each of a sandbox's two rings has this many, as in bpf/lib/orig_dst.h.
SYN_LIMIT = 512
KEY = struct.Struct("=I4sHH")  # This is the layout of COrigDstKey.

SocketAddress = tuple[str, int] | tuple[str, int, int, int]


class OrigDstMaps:
    """These maps hold all sandboxes' records. They are pinned under the names of the first release."""

    def __init__(self, folder: str) -> None:
        self.listeners = libbpf.pinned_map(folder, "listeners", c_int, c_uint32)
        self.records = libbpf.pinned_map(folder, "tickets", COrigDstKey, COrigDst)
        self._eviction_slots = libbpf.pinned_map(folder, "ticket_stubs", c_uint64, COrigDstKey)

    def forget(self, sandbox: int) -> None:
        """Remove a sandbox's records."""
        for ring in (sandbox << 32, (sandbox << 32) + EVICTION_SLOTS):
            for slot in range(ring, ring + EVICTION_SLOTS):
                if (key := self._eviction_slots.get(c_uint64(slot))) is None:
                    break
                self.records.discard(key)
                self._eviction_slots.discard(c_uint64(slot))


class OrigDstTable:
    """This looks up one sandbox's records. Every DNS query is verified here, so it reuses its buffers."""

    def __init__(self, maps: OrigDstMaps, sandbox: int) -> None:
        self._maps, self._sandbox = maps, sandbox
        self._key, self._record = COrigDstKey(), COrigDst()
        self._arguments = (maps.records.fd, ctypes.byref(self._key), ctypes.byref(self._record))
        self._lookup = libbpf.library().bpf_map_lookup_elem

    def register_listener(self, listener: socket.socket) -> None:
        """Mark a socket as this sandbox's listener. The hooks steer traffic to no other."""
        if listener.type == socket.SOCK_STREAM:
            listener.setsockopt(socket.IPPROTO_TCP, TCP_SAVE_SYN, 1)
        self._maps.listeners.put(c_int(listener.fileno()), c_uint32(self._sandbox))

    def verify_datagram(self, peer: SocketAddress, query: bytes) -> bool:
        """Say whether the sandbox sent this datagram. If it did, `last()` gives the record."""
        KEY.pack_into(self._key, 0, self._sandbox, query, peer[1], 17)
        return not self._lookup(*self._arguments)

    def verify_connection(self, peer: SocketAddress, connection: socket.socket) -> OriginalDestination | None:
        """Take the record of an accepted connection, or return None if the sandbox did not open it.

        Another process can use the same port, but cannot guess the SYN's sequence number.
        """
        syn = connection.getsockopt(socket.IPPROTO_TCP, TCP_SAVED_SYN, SYN_LIMIT)
        if not syn:
            return None
        tcp = 20 if syn[0] >> 4 == 4 else 40
        KEY.pack_into(self._key, 0, self._sandbox, syn[tcp + 4 : tcp + 8], peer[1], 6)
        if self._lookup(*self._arguments):
            return None
        self._maps.records.discard(self._key)
        return self.last()

    def last(self) -> OriginalDestination:
        """Return the record that was verified last. The next replaces it, so call this before awaiting."""
        record = self._record
        return OriginalDestination(str(record.address), record.port, record.process.value_or_none())
