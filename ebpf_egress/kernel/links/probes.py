"""A probe makes the hook look at an idle connection, and reset both ends if it may no longer pass."""

import contextlib
import socket
import struct
from collections.abc import Iterable

from ebpf_egress.kernel.links.structs import CConnectionKey
from ebpf_egress.kernel.structs import MAPPED_PREFIX

WAIT = 1.0


def probe(link: int, connections: Iterable[CConnectionKey]) -> None:
    """Send each connection a segment with no flags, as if from the peer. It never reaches the guest."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        wire.settimeout(WAIT)
        name = socket.if_indextoname(link)
        for key in connections:
            peer, guest = bytes(key.peer), bytes(key.guest)
            if guest.startswith(MAPPED_PREFIX):
                kind, header = 0x0800, struct.pack("!BxH5xB2x4s4s", 0x45, 40, 6, peer[12:], guest[12:])
            else:
                kind, header = 0x86DD, struct.pack("!B3xHBx16s16s", 0x60, 20, 6, peer, guest)
            segment = struct.pack("!HH8xB7x", key.peer_port, key.guest_port, 5 << 4)
            with contextlib.suppress(OSError):  # The send fails when the hook drops or redirects it.
                wire.sendto(bytes(12) + kind.to_bytes(2) + header + segment, (name, kind))
