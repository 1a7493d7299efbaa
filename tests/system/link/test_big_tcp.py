"""BIG TCP sends GSO packets of over 64 KiB. Before Linux 7, an IPv6 one has a hop-by-hop header."""

import struct

import pytest

from ebpf_egress.lab import wait_for
from ebpf_egress.lab.witness import SOL_PACKET
from tests.system.link.frames import ACK, SYN, TCP, tcp
from tests.system.link.helpers import ECHO6, PORT, Framer, Run, datagram

PACKET_VNET_HDR, NEEDS_CHECKSUM, GSO_TCPV6 = 15, 1, 4
SIZE, PORTS = 70_000, (40000, PORT)


def allow_big_packets(host, link):
    host.run("ip", "link", "set", link, "gso_max_size", 185_000, "gro_max_size", 185_000, check=True)


@pytest.mark.usefixtures("one_cpu")
def test_only_the_exact_jumbo_header_passes(node, packet_socket):
    """This kernel may not write the header itself, so the test does."""
    guest = node.guest()
    allow_big_packets(guest, "eth0")
    frame, sender, run = Framer(node, guest), packet_socket(guest), Run.on(node, guest.interface)
    assert datagram(guest, ECHO6, data=b"x")
    sender.send(frame(tcp(guest.address6, ECHO6, PORTS, SYN, 0)))
    sender.socket.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    small = tcp(guest.address6, ECHO6, PORTS, ACK, 1)
    offload = struct.pack("=BBHHHH", NEEDS_CHECKSUM, GSO_TCPV6, 82, 1400, 62, 16)

    def send(size, option=0xC2, surplus=0):
        jumbo = struct.pack("!BBBBI", TCP, 0, option, 4, 28 + size + surplus)
        sender.send(offload + frame(small[:4] + bytes(3) + small[7:40] + jumbo + small[40:] + bytes(size)))

    send(SIZE + 1, surplus=1)
    send(SIZE + 2, option=0x1E)
    send(SIZE)
    wait_for(lambda: run.used > SIZE, "the debit")
    assert run.used == 1 + SIZE
