"""These helpers build frames as bytes, and send and capture them with a packet socket."""

import contextlib
import ipaddress
import socket
import struct

from ebpf_egress.lab.origins import SO_RCVBUFFORCE
from ebpf_egress.lab.witness import ETH_P_ALL, PACKET_IGNORE_OUTGOING, PACKET_STATISTICS, SOL_PACKET

IPV4, ARP, IPV6 = 0x0800, 0x0806, 0x86DD
TCP, UDP, ICMPV6 = 6, 17, 58
FIN, SYN, RST, ACK = 1, 2, 4, 16
BROADCAST = b"\xff" * 6


def packed(address):
    return ipaddress.ip_address(address).packed


def checksum(data):
    return struct.pack("!H", -int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF or 0xFFFF)


def ethernet(source, target, kind, body):
    return target + source + kind.to_bytes(2) + body


def ip(source, target, protocol, body, *, options=b"", fragment=0, hops=64):
    """Build an IPv4 or an IPv6 packet, according to the addresses."""
    addresses = packed(source) + packed(target)
    if ":" in source:
        return struct.pack("!IHBB", 6 << 28, len(body), protocol, hops) + addresses + body
    length = 20 + len(options)
    start = struct.pack("!BxHHHBB", 0x40 | length // 4, length + len(body), 1, fragment, hops, protocol)
    return start + checksum(start + addresses + options) + addresses + options + body


def summed(source, target, protocol, body, at):
    pseudo = packed(source) + packed(target) + struct.pack("!HH", protocol, len(body))
    return body[:at] + checksum(pseudo + body) + body[at + 2 :]


def udp(source, target, ports, data, **header):
    body = struct.pack("!HHHH", *ports, 8 + len(data), 0) + data
    return ip(source, target, UDP, summed(source, target, UDP, body, 6), **header)


def tcp(source, target, ports, flags, seq=0, data=b"", *, ack=0, options=b""):
    """Build a segment with no checksum, so that no real TCP stack answers and the test plays both ends."""
    header = struct.pack("!HHIIBBHI", *ports, seq, ack, (20 + len(options)) << 2, flags, 1000, 0)
    return ip(source, target, TCP, header + options + data)


def icmpv6(source, target, kind, body, hops=255):
    message = summed(source, target, ICMPV6, bytes([kind, 0, 0, 0]) + body, 2)
    return ip(source, target, ICMPV6, message, hops=hops)


def arp(mac, sender, target, target_mac=bytes(6)):
    return struct.pack("!HHBBH", 1, IPV4, 6, 4, 1) + mac + packed(sender) + target_mac + packed(target)


def dhcp(mac, note, *, client="0.0.0.0", relay="0.0.0.0", options=b"\x35\x01\x01"):
    """Build a DHCP request, by default a DHCPDISCOVER, with `note` as its transaction id and server name."""
    addresses = packed(client) + bytes(8) + packed(relay)
    fixed = struct.pack("!BBBx4s4x16s16s192s", 1, 1, 6, note, addresses, mac, note)
    return fixed + bytes([99, 130, 83, 99]) + options + b"\xff"


def mac_of(host, interface="eth0"):
    with host.socket(socket.AF_PACKET, socket.SOCK_RAW) as sock:
        sock.bind((interface, 0))
        return sock.getsockname()[4]


class PacketSocket:
    """This sends on a host's link, and keeps every frame that arrives there, of whatever kind."""

    def __init__(self, host, interface="eth0"):
        self._seen = []
        self.socket = host.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self.socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20)
        self.socket.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
        self.socket.bind((interface, ETH_P_ALL))

    def send(self, *frames):
        for frame in frames:
            self.socket.send(frame)

    def frames(self, holding=b""):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._seen.append(self.socket.recv(1 << 17, socket.MSG_DONTWAIT))
        _, missed = struct.unpack("II", self.socket.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        assert not missed
        return [frame for frame in self._seen if holding in frame]

    def close(self):
        self.socket.close()
