"""What is not debited keeps working, and is free only within its bounds."""

import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import dnslib
import pytest

from ebpf_egress.lab import wait_for
from ebpf_egress.lab.host import family_of
from ebpf_egress.lab.network import BRIDGE
from ebpf_egress.lab.world import DNS
from tests.system.link import frames
from tests.system.link.frames import ACK, BROADCAST, SYN, arp, dhcp, icmpv6, tcp, udp
from tests.system.link.helpers import ECHO, ECHO6, PORT, UNLISTED, Framer, Run, assert_refused, datagram, echo

pytestmark = pytest.mark.usefixtures("one_cpu")

PORTS = (40000, PORT)
FIRST_CREDIT = 256
FULL_HEADERS = 20 + 60


@pytest.fixture
def segments(node, packet_socket):
    """Give a function that starts a run with a byte limit and opens a connection by hand, for sending on."""

    def start(limit):
        guest = node.guest()
        frame, sender, run = (
            Framer(node, guest),
            packet_socket(guest),
            Run.on(node, guest.interface, max_bytes=limit),
        )
        assert datagram(guest, data=b"x")

        def send(seq, data=b"", flags=ACK, **more):
            sender.send(frame(tcp(guest.address, ECHO, PORTS, flags, seq % 2**32, data, **more)))

        send(-1, flags=SYN)
        return guest, run, send

    return start


def test_retransmissions_are_free_only_up_to_the_allowance(segments, world):
    _, run, send = segments(200_000)
    witness = world.witness()
    for seq in [*range(0, 80_000, 1000), *range(0, 75_000, 1000)]:
        send(seq, bytes(1000))
    wait_for(lambda: len(witness.payload(ECHO)) == 155_000, "the segments")
    assert run.used == 1 + 80_000
    for number in range(400):
        send(0, b"%1000d" % number)
    assert run.ending() == ("budget_exhausted", "bytes_out")
    assert 355_000 < len(witness.payload(ECHO)) <= 200_000 + 65_536 + 200_000 // 2


def test_a_jump_in_sequence_numbers_is_paid_for(segments, world):
    _, run, send = segments(200_000)
    witness = world.witness()
    send(1 << 30, b"far ahead")
    assert run.ending() == ("budget_exhausted", "bytes_out")
    assert witness.payload(ECHO) == b""


@pytest.mark.parametrize("received", [0, 10])
def test_headers_are_free_only_on_credit_that_the_peer_gives(node, segments, packet_socket, received):
    guest, run, send = segments(1 + 100 * FULL_HEADERS)
    far_side, near_side = packet_socket(node.world), packet_socket(guest)
    reply = tcp(ECHO, guest.address, PORTS[::-1], ACK, data=b"<reply>")
    far_side.send(*[frames.ethernet(bytes(6), frames.mac_of(node), frames.IPV4, reply)] * received)
    wait_for(lambda: len(near_side.frames(b"<reply>")) == received, "the peer's segments")
    for _ in range(500):
        send(0, options=b"<in the options>".ljust(40))
    assert run.ending() == ("budget_exhausted", "bytes_out")
    assert len(far_side.frames(b"<in the options>")) == (FIRST_CREDIT - 1) + 2 * received + 100


def test_a_download_and_its_acknowledgements_cost_only_the_request(node, guest, world):
    origin = world.http(None, 8080)
    run = Run.on(node, guest.interface, [f"tcp://{origin.address}:8080"])
    request, received = b"GET /download/50000000 HTTP/1.1\r\nConnection: close\r\n\r\n", 0
    with guest.connect(origin.address, 8080) as sock:
        sock.sendall(request)
        while chunk := sock.recv(1 << 20):
            received += len(chunk)
    assert received > 50_000_000
    assert run.used == len(request)


@pytest.mark.parametrize(
    ("kind", "burst", "each_second"), [("arp", 100, 10), ("nd", 100, 10), ("dhcp", 10, 1)]
)
def test_a_flood_of_link_control_traffic_is_cut_to_a_trickle(node, packet_socket, kind, burst, each_second):
    guest = node.guest(bridged=True)
    frame, sender, passed = Framer(node, guest), packet_socket(guest), packet_socket(node, BRIDGE)
    solicitation = bytes(4) + frames.packed("2001:db8:f100::99")
    one = {
        "arp": frames.ethernet(
            frame.mac, BROADCAST, frames.ARP, arp(frame.mac, guest.address, "198.51.100.250")
        ),
        "nd": frame(icmpv6(guest.address6, guest.gateway6, 135, solicitation)),
        "dhcp": frame(udp("0.0.0.0", "255.255.255.255", (68, 67), dhcp(frame.mac, b"flood")), BROADCAST),
    }[kind]
    run = Run.on(node, guest.interface)
    assert datagram(guest)
    started = time.monotonic()
    sender.send(*[one] * 600)
    assert datagram(guest)
    most = 1 + burst + each_second * (time.monotonic() - started)
    assert burst * 0.9 <= len(passed.frames(one[14:])) <= most
    run.denial("rate-limited")


def test_neighbours_find_each_other_in_both_directions_for_nothing(node, guest):
    run = Run.on(node, guest.interface)
    for forgetful in (guest, node):
        forgetful.run("ip", "neighbour", "flush", "all", check=True)
        assert echo(guest) == echo(guest, ECHO6) == b"hello"
    assert (run.used, run.status()["denials"]) == (20, 0)


def test_dhcp_is_held_to_the_size_that_every_server_must_accept(node, packet_socket):
    guest = node.guest(bridged=True)
    frame, sender, passed = Framer(node, guest), packet_socket(guest), packet_socket(node, BRIDGE)
    Run.on(node, guest.interface)
    for size in (548, 549):
        request = dhcp(frame.mac, b"<%d>" % size).ljust(size, b"\0")
        sender.send(frame(udp("0.0.0.0", "255.255.255.255", (68, 67), request), BROADCAST))
    assert datagram(guest)
    assert passed.frames(b"<548>") and not passed.frames(b"<549>")


@pytest.fixture
def dhcp_server(node, guest):
    """Run dnsmasq on the node, with the guest's own address to lease to it."""
    leases = node.dir / f"{guest.interface}.leases"
    options = ["--no-daemon", "--conf-file=", "--port=0", "--no-ping", f"--dhcp-leasefile={leases}"]
    server = node.popen("dnsmasq", *options, f"--dhcp-range={guest.address},{guest.address}")
    while "IP range" not in (line := server.stderr.readline()):
        assert line, "dnsmasq did not start"
    yield
    server.kill()
    server.wait()


@pytest.mark.usefixtures("dhcp_server")
def test_a_guest_takes_and_renews_a_lease(node, guest):
    guest.run("ip", "-4", "address", "flush", "eth0", check=True)
    script = node.write(
        "udhcpc.sh",
        """\
        #!/bin/sh
        [ "$1" != bound ] || { ip address add "$ip/$mask" dev eth0; ip route add default via "$router"; }
        echo "$1 $ip"
        """,
        0o755,
    )
    run = Run.on(node, guest.interface)
    options = ("-f", "-n", "-i", "eth0", "-s", script)
    client = guest.popen("busybox", "udhcpc", *options, stderr=subprocess.DEVNULL)
    assert [client.stdout.readline().split() for _ in range(2)] == [["deconfig"], ["bound", guest.address]]
    assert echo(guest) == b"hello"
    client.send_signal(signal.SIGUSR1)  # renew, by unicast
    assert client.stdout.readline().split() == ["renew", guest.address]
    client.kill()
    assert run.used == 5
    # If a reply comes before udhcpc listens for it, the guest's kernel answers with ICMP.
    assert [denial for denial in run.status()["denied"] if denial["protocol"] != "icmp"] == []


@pytest.mark.usefixtures("dhcp_server")
def test_the_nodes_dhcp_server_cannot_be_made_to_answer_elsewhere(node, guest, packet_socket):
    frame, sender, world = Framer(node, guest), packet_socket(guest), packet_socket(node.world)
    own_subnet = b"\x76\x04" + frames.packed(guest.address)

    def ask(note, **fields):
        request = dhcp(frame.mac, note, **fields)
        sender.send(frame(udp("0.0.0.0", "255.255.255.255", (68, 67), request), BROADCAST))

    def answered_elsewhere(tag):
        assert datagram(guest)
        ask(tag + b"rel", relay=UNLISTED, options=b"\x35\x01\x01" + own_subnet)
        ask(tag + b"cli", client=UNLISTED, options=b"\x35\x01\x08" + own_subnet)
        ask(tag + b"own")
        wait_for(lambda: sender.frames(tag + b"own"), "an offer")
        return [bool(world.frames(tag + way)) for way in (b"rel", b"cli")]

    assert answered_elsewhere(b"C") == [True, True]
    Run.on(node, guest.interface)
    assert answered_elsewhere(b"E") == [False, False]


@pytest.mark.parametrize("server", [DNS, "2001:db8::53"])
def test_an_answer_that_comes_after_its_client_gave_up_is_no_denial(node, server):
    guest = node.guest()
    run = Run.on(node, guest.interface)
    with guest.socket(family_of(server), socket.SOCK_DGRAM) as sock:
        os.kill(node.daemon_pid(), signal.SIGSTOP)
        sock.sendto(dnslib.DNSRecord.question("late.test").pack(), (server, 53))
    os.kill(node.daemon_pid(), signal.SIGCONT)

    def errors_sent():
        with guest.entered():
            table = Path("/proc/thread-self/net/snmp6").read_text()
            names, values = (
                row.split() for row in Path("/proc/thread-self/net/snmp").read_text().splitlines()[2:4]
            )
        return int(re.search(r"Icmp6OutDestUnreachs\s+(\d+)", table)[1]) + int(
            values[names.index("OutDestUnreachs")]
        )

    wait_for(errors_sent, "the guest to say that the port is closed")
    assert_refused(guest)
    node.wait_event(run_id=run.id, decision="deny", ip=UNLISTED)
    assert not node.events(reason="protocol-not-allowed")
