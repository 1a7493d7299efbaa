"""A witness is a packet capture on the remote end of a link, which proves what left the node."""

import contextlib
import socket
import struct
from typing import NamedTuple

from ebpf_egress.lab.host import Host
from ebpf_egress.lab.origins import SO_RCVBUFFORCE

ETH_P_ALL, ETH_P_IP, ETH_P_IPV6 = 0x0003, 0x0800, 0x86DD
SOL_PACKET, PACKET_STATISTICS, PACKET_IGNORE_OUTGOING = 263, 6, 23
PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmp"}
NEIGHBOUR_DISCOVERY = range(133, 138)
BUFFER = 128 << 20


class CapturedPacket(NamedTuple):
    source: str
    address: str
    protocol: str  # "tcp", "udp", "icmp", or the number
    port: int | None
    payload: bytes


class Witness:
    """It sees IP packets whether or not anything listens. It leaves out neighbour discovery and MLD."""

    def __init__(self, host: Host, interface: str) -> None:
        self._seen: list[CapturedPacket] = []
        self._sock = host.site.cleanup.enter_context(host.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
        self._sock.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, BUFFER)
        self._sock.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
        self._sock.bind((interface, ETH_P_ALL))
        self._sock.setblocking(False)

    def packets(
        self, address: str | None = None, port: int | None = None, protocol: str | None = None
    ) -> list[CapturedPacket]:
        """Return what has arrived so far, for this address, port and protocol where they are given."""
        with contextlib.suppress(BlockingIOError):
            while True:
                frame, (_, ether_type, *_) = self._sock.recvfrom(1 << 17)
                if packet := _parse(ether_type, frame):
                    self._seen.append(packet)
        _, missed = struct.unpack("II", self._sock.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        if missed:
            raise RuntimeError(f"the witness missed {missed} packets: it holds {BUFFER} bytes between calls")
        return [
            packet
            for packet in self._seen
            if address in (None, packet.address)
            and port in (None, packet.port)
            and protocol in (None, packet.protocol)
        ]

    def payload(self, address: str | None = None, port: int | None = None) -> bytes:
        """Return the payloads of those packets end to end, retransmissions included."""
        return b"".join(packet.payload for packet in self.packets(address, port))


def _parse(ether_type: int, frame: bytes) -> CapturedPacket | None:
    if ether_type == ETH_P_IP:
        source, address = socket.inet_ntoa(frame[12:16]), socket.inet_ntoa(frame[16:20])
        number, rest = frame[9], frame[(frame[0] & 15) * 4 :]
    elif ether_type == ETH_P_IPV6:
        source, address = (socket.inet_ntop(socket.AF_INET6, frame[n : n + 16]) for n in (8, 24))
        number, rest = frame[6], frame[40:]
        if address.startswith("ff02:") or (number == 58 and rest and rest[0] in NEIGHBOUR_DISCOVERY):
            return None
    else:
        return None
    protocol = PROTOCOLS.get(number, str(number))
    if protocol == "tcp" and len(rest) >= 20:
        return CapturedPacket(
            source, address, protocol, int.from_bytes(rest[2:4]), rest[(rest[12] >> 4) * 4 :]
        )
    if protocol == "udp":
        return CapturedPacket(source, address, protocol, int.from_bytes(rest[2:4]), rest[8:])
    return CapturedPacket(source, address, protocol, None, rest)
