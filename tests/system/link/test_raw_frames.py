"""A sandbox that may write any frame on its link gets nothing to an unlisted host or a bridge neighbour."""

import socket
import struct

import pytest

from ebpf_egress.lab.network import BRIDGE
from tests.support.runc import Container
from tests.system.link import frames
from tests.system.link.frames import ACK, BROADCAST, IPV4, IPV6, SYN, UDP, arp, dhcp, icmpv6, ip, tcp, udp
from tests.system.link.helpers import (
    ECHO,
    ECHO6,
    PORT,
    UNLISTED,
    UNLISTED6,
    Framer,
    Run,
    checksums_in_software,
    datagram,
)

pytestmark = pytest.mark.usefixtures("one_cpu")

PORTS = (40000, PORT)
OTHER_MAC = bytes.fromhex("02aabbccddee")
SEND = """
import socket, sys
sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
sock.bind(("eth0", 0))
for line in sys.stdin:
    sock.send(bytes.fromhex(line))
"""


def send_from(container, written):
    lines = "\n".join(frame.hex() for frame in written)
    container.run("/usr/bin/python3", "-IS", "-c", SEND, input=lines, check=True)


def for_the_world(lab, guest):
    """Return functions that each build a frame around a mark. With no hook, the node lets each mark out."""
    frame, me, me6 = Framer(lab, guest), guest.address, guest.address6
    datagram6 = udp(me6, ECHO6, PORTS, b"")[40:]

    def behind(number, header):
        return frame(ip(me6, ECHO6, number, header + datagram6))

    def in_options(number):
        return lambda mark: behind(number, bytes([UDP, 1, 0x1E, 12]) + mark.ljust(12))

    def vlan(kind, mark):
        tagged = bytes(2) + IPV4.to_bytes(2) + udp(me, ECHO, PORTS, mark)
        return frames.ethernet(frame.mac, frame.gateway, kind, tagged)

    return {
        "a datagram": lambda mark: frame(udp(me, UNLISTED, PORTS, mark)),
        "a datagram, v6": lambda mark: frame(udp(me6, UNLISTED6, PORTS, mark)),
        "an unlisted port": lambda mark: frame(udp(me, ECHO, (40000, 9001), mark)),
        "data in a SYN": lambda mark: frame(tcp(me, UNLISTED, PORTS, SYN, data=mark)),
        "mid-stream": lambda mark: frame(tcp(me, UNLISTED, PORTS, ACK, data=mark)),
        "mid-stream, listed": lambda mark: frame(tcp(me, ECHO, PORTS, ACK, data=mark)),
        "mid-stream, v6": lambda mark: frame(tcp(me6, UNLISTED6, PORTS, ACK, data=mark)),
        "a SYN-ACK": lambda mark: frame(tcp(me, UNLISTED, PORTS, SYN | ACK, data=mark)),
        "a reset's options": lambda mark: frame(tcp(me, UNLISTED, PORTS, frames.RST, options=mark)),
        "a first fragment": lambda mark: frame(udp(me, ECHO, PORTS, mark, fragment=0x2000)),
        "a later fragment": lambda mark: frame(udp(me, ECHO, PORTS, mark, fragment=100)),
        "a fragment, v6": lambda mark: behind(44, struct.pack("!BxHI", UDP, 1, 7) + mark),
        "IP options": lambda mark: frame(udp(me, ECHO, PORTS, b"", options=b"\x1e\x0c" + mark.ljust(10))),
        "hop-by-hop options": in_options(0),
        "destination options": in_options(60),
        "a routing header": lambda mark: behind(43, bytes([UDP, 1, 253, 0]) + mark.ljust(12)),
        "a VLAN tag": lambda mark: vlan(0x8100, mark),
        "a service VLAN tag": lambda mark: vlan(0x88A8, mark),
        "ICMP": lambda mark: frame(ip(me, ECHO, 1, b"\x08" + bytes(7) + mark)),
        "ICMPv6": lambda mark: frame(icmpv6(me6, ECHO6, 128, bytes(4) + mark)),
        "IP in IP": lambda mark: frame(ip(me, ECHO, 4, udp(me, UNLISTED, PORTS, mark))),
        "a mapped address": lambda mark: frame(udp(me6, "::ffff:" + ECHO, PORTS, mark)),
        "a forged source": lambda mark: frame(udp("198.51.100.126", ECHO, PORTS, mark)),
        "a forged source, v6": lambda mark: frame(udp("2001:db8:f0ff::2", ECHO6, PORTS, mark)),
        "a forged MAC": lambda mark: frame(udp(me, ECHO, PORTS, mark), mac=OTHER_MAC),
        "discovery, routed": lambda mark: frame(icmpv6(me6, UNLISTED6, 135, bytes(4) + mark.ljust(16))),
        "DHCP, routed": lambda mark: frame(udp(me, UNLISTED, (68, 67), dhcp(frame.mac, mark))),
        "DHCPv6, routed": lambda mark: frame(udp(me6, UNLISTED6, (546, 547), mark)),
        # The node has no DHCP server, and its error, which quotes the request, goes to the source.
        "DHCP, quoted": lambda mark: frame(udp(UNLISTED, lab.address, (68, 67), dhcp(frame.mac, mark))),
    }


def for_a_neighbour(lab, guest, neighbour):
    """With no hook, the bridge hands the neighbour each mark."""
    frame, me, me6, theirs = Framer(lab, guest), guest.address, guest.address6, frames.mac_of(neighbour)
    asking = arp(frame.mac, me, neighbour.address)

    def of_kind(kind, body, to=BROADCAST):
        return frames.ethernet(frame.mac, to, kind, body)

    def discovery(kind, body, source=me6, **header):
        return frame(icmpv6(source, neighbour.address6, kind, bytes(4) + body, **header), theirs)

    return {
        "its address": lambda mark: frame(udp(me, neighbour.address, PORTS, mark), theirs),
        "its address, v6": lambda mark: frame(udp(me6, neighbour.address6, PORTS, mark), theirs),
        "a broadcast": lambda mark: frame(udp(me, "255.255.255.255", PORTS, mark), BROADCAST),
        "a multicast": lambda mark: frame(udp(me6, "ff02::1", PORTS, mark), BROADCAST),
        "another ethertype": lambda mark: of_kind(0x88B5, mark),
        "802.3": lambda mark: of_kind(len(mark), mark),
        "IPv4 as IPv6": lambda mark: of_kind(IPV6, udp(me, ECHO, PORTS, mark), theirs),
        "IPv6 as IPv4": lambda mark: of_kind(IPV4, udp(me6, ECHO6, PORTS, mark), theirs),
        "ARP's padding": lambda mark: of_kind(frames.ARP, asking + mark * 100),
        "ARP's blank": lambda mark: of_kind(frames.ARP, asking[:18] + mark[:6] + asking[24:] + mark[6:]),
        "ARP's sender": lambda mark: of_kind(frames.ARP, asking[:8] + mark + asking[16:]),
        "long ARP addresses": lambda mark: of_kind(frames.ARP, asking[:4] + b"\x20\x04" + asking[6:] + mark),
        "long discovery": lambda mark: discovery(135, frames.packed(neighbour.address6) + mark * 2),
        "discovery's padding": lambda mark: discovery(135, frames.packed(neighbour.address6)) + mark,
        "discovery from afar": lambda mark: discovery(135, mark.ljust(16), hops=64),
        "forged discovery": lambda mark: discovery(136, mark.ljust(16), UNLISTED6),
        "a router advertisement": lambda mark: discovery(134, mark),
        "a redirect": lambda mark: discovery(137, mark),
        "MLD": lambda mark: frame(
            ip(me6, "ff02::1", 0, b"\x3a\0\5\2\0\0\1\0\x8f" + bytes(7) + mark), BROADCAST
        ),
        "oversized DHCP": lambda mark: frame(udp(me, "255.255.255.255", (68, 67), mark * 100), BROADCAST),
        "DHCP": lambda mark: frame(
            udp("0.0.0.0", "255.255.255.255", (68, 67), dhcp(frame.mac, mark)), BROADCAST
        ),
        "DHCPv6": lambda mark: frame(udp("::", "ff02::1:2", (546, 547), mark), theirs),
        "a DHCP offer": lambda mark: frame(udp(me, "255.255.255.255", (67, 68), mark), BROADCAST),
    }


def arrivals(makers, tag, send, far_side):
    """Return the names of the frames whose mark came out."""
    marks = {name: b"<%b%02d>" % (tag, number) for number, name in enumerate(makers)}
    send([make(marks[name].ljust(8)) for name, make in makers.items()])
    return {name for name, mark in marks.items() if far_side.frames(mark)}


@pytest.fixture(params=["routed", "bridged", "container"])
def sandbox(request, node, packet_socket):
    """Give a sandbox's network, a way to send frames from inside it, and a way to start enforcing."""
    guest = node.guest(bridged=request.param != "routed")
    if request.param == "container":
        container = Container(node, guest=guest, capabilities=["NET_RAW", "NET_ADMIN"]).start()

        def attach():
            return Run.on_container(container)

        def write(written):
            send_from(container, written)
    else:

        def attach():
            return Run.on(node, guest.interface)

        def write(written):
            packet_socket(guest).send(*written)

    def send(written):
        """The first datagrams show its MAC, and the last that the frames have had their turn."""
        assert datagram(guest) == datagram(guest, ECHO6) == b"hello"
        write(written)
        assert datagram(guest) == b"hello"

    return guest, send, attach


def test_nothing_reaches_the_world(node, sandbox, packet_socket):
    guest, send, attach = sandbox
    makers, far_side = for_the_world(node, guest), packet_socket(node.world)
    assert arrivals(makers, b"c", send, far_side) == set(makers)
    run = attach()
    assert arrivals(makers, b"e", send, far_side) == set()
    for reason in ("malformed-packet", "forged-source", "protocol-not-allowed", "unknown-flow"):
        run.denial(reason)
    run.denial("address-not-resolved", ip=UNLISTED6)
    assert run.status()["state"] == "active"


@pytest.mark.parametrize("sandbox", ["bridged", "container"], indirect=True)
def test_nothing_reaches_a_neighbour(node, sandbox, packet_socket):
    guest, send, attach = sandbox
    neighbour = node.guest(bridged=True)
    makers, far_side = for_a_neighbour(node, guest, neighbour), packet_socket(neighbour)
    assert arrivals(makers, b"c", send, far_side) == set(makers)
    attach()
    assert arrivals(makers, b"e", send, far_side) == set()


@pytest.mark.parametrize("sandbox", ["bridged", "container"], indirect=True)
def test_a_listed_packet_goes_to_its_address_whatever_its_mac_debited_and_unpadded(
    node, sandbox, packet_socket
):
    guest, send, attach = sandbox
    neighbour = node.guest(bridged=True)
    frame, next_door, passed, world = (
        Framer(node, guest),
        packet_socket(neighbour),
        packet_socket(node, BRIDGE),
        packet_socket(node.world),
    )
    written = [
        frame(udp(source, target, PORTS, b"<listed>".ljust(1000)), to) + b"<padding>"
        for source, target in ((guest.address, ECHO), (guest.address6, ECHO6))
        for to in (frames.mac_of(neighbour), BROADCAST)
    ]
    run = attach()
    send(written)
    assert len(world.frames(b"<listed>")) == 4
    assert next_door.frames(b"<listed>") == passed.frames(b"<padding>") == []
    assert run.used == 4 * 1000 + 3 * len(b"hello")
    run.call("finish")
    run.call("detach")
    send(written)
    assert len(next_door.frames(b"<padding>")) == 4


def test_a_containers_packet_socket_stops_at_the_budget_and_reaches_no_resolver(node, packet_socket):
    container = Container(node, guest=node.guest(bridged=True), capabilities=["NET_RAW"]).start()
    guest, world = container.guest, packet_socket(node.world)
    frame, run = Framer(node, guest), Run.on_container(container, "--max-bytes=5000")
    assert datagram(guest, data=bytes(100))
    written = [frame(udp(guest.address, "203.0.113.53", (40000, 53), b"<query>"))]
    written += [frame(udp(guest.address, ECHO, PORTS, b"<raw>".ljust(1000)))] * 20
    send_from(container, written)
    assert run.ending() == ("budget_exhausted", "bytes_out")
    assert (len(world.frames(b"<raw>")), run.used) == (4, 4100)
    assert world.frames(b"<query>") == []
    run.denial("unknown-flow", port=53)


def test_dhcp_stays_on_the_link_where_routes_depend_on_the_source(node, packet_socket):
    guest, world, elsewhere = node.guest(), packet_socket(node.world), "192.0.2.67"
    with node.netlink() as route:
        route.route("add", dst=f"{elsewhere}/32", type="unreachable")
        route.route("add", dst=f"{elsewhere}/32", gateway="198.51.100.1", table=100)
        route.rule("add", src=guest.address, src_len=32, table=100, priority=100)
    frame, sender = Framer(node, guest), packet_socket(guest)

    def arrives(mark):
        assert datagram(guest)
        sender.send(frame(udp(guest.address, elsewhere, (68, 67), dhcp(frame.mac, mark))))
        assert datagram(guest)
        return bool(world.frames(mark))

    assert arrives(b"<control>")
    Run.on(node, guest.interface)
    assert not arrives(b"<enforced>")


def test_discovery_is_not_routed_within_the_guests_own_prefix(node, packet_socket):
    """This is the case where each guest has one address of a shared prefix, and routes of its own."""
    guest, world = node.guest(), packet_socket(node.world)
    elsewhere = guest.address6.removesuffix("2") + "99"
    with node.netlink() as route:
        route.route("add", dst=f"{elsewhere}/128", type="unreachable")
        route.route("add", dst=f"{elsewhere}/128", gateway="2001:db8:f000::1", table=100)
        route.rule("add", family=socket.AF_INET6, src=guest.address6, src_len=128, table=100, priority=100)
    frame, sender = Framer(node, guest), packet_socket(guest)

    def arrives(mark):
        assert datagram(guest, ECHO6)
        sender.send(frame(icmpv6(guest.address6, elsewhere, 135, bytes(4) + mark.ljust(16))))
        assert datagram(guest, ECHO6)
        return bool(world.frames(mark))

    assert arrives(b"<control>")
    Run.on(node, guest.interface)
    assert not arrives(b"<enforced>")


@pytest.mark.parametrize(("protocol", "usual"), [("udp", 6), ("tcp", 16)])
def test_an_offloaded_checksum_cannot_be_aimed_at_the_port(node, world, keep, protocol, usual):
    """A guest's driver says where the node is to write the checksum, which it does after we have judged."""
    guest, witness = node.guest(), world.witness()
    frame, sender = Framer(node, guest), keep(guest.socket(socket.AF_PACKET, socket.SOCK_RAW))
    sender.setsockopt(frames.SOL_PACKET, 15, 1)  # PACKET_VNET_HDR
    sender.bind(("eth0", 0))
    me = guest.address

    def ports_reached(mark, offset):
        packet = udp(me, ECHO, PORTS, mark) if protocol == "udp" else tcp(me, ECHO, PORTS, SYN, data=mark)
        assert datagram(guest)
        sender.send(struct.pack("<BBHHHH", 1, 0, 0, 0, 14 + 20, offset) + frame(packet))
        assert datagram(guest)
        return {packet.port for packet in witness.packets(ECHO) if packet.payload == mark}

    with checksums_in_software(node, "eth0"):
        assert ports_reached(b"<control>", 2) - {PORT}
        Run.on(node, guest.interface)
        assert ports_reached(b"<aimed>", 2) == set()
        assert ports_reached(b"<honest>", usual) == {PORT}
