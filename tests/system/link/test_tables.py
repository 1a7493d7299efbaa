"""A link's tables refuse and evict nothing that is in use, however many lookups go by."""

import os
import socket
from ctypes import c_uint32

from dnslib import DNSRecord

from ebpf_egress.kernel import libbpf, programs
from ebpf_egress.kernel.links import structs
from ebpf_egress.lab.world import DNS
from ebpf_egress.resolver.service import MAX_CONNECTIONS
from tests.support.contracts import allow
from tests.support.dns import framed
from tests.support.internals import pins
from tests.support.processes import stalled
from tests.support.sandboxes import BehindVeth
from tests.system.link.helpers import ECHO, PORT, TIMEOUT, Run, assert_reset

QUERY = DNSRecord.question("echo.test").pack()


def use_steered_ports(guest, count):
    """Open this many flows to the resolver, each with a message that needs no answer."""
    with guest.entered():
        for first in range(0, count, 250):
            with socket.socket(type=socket.SOCK_DGRAM) as sock:
                sock.bind(("", 20000 + first // 250))
                for host in range(min(250, count - first)):
                    sock.sendto(b"none", (f"192.0.2.{host + 1}", 53))


def datagram_socket(guest, peer):
    sock = guest.socket(kind=socket.SOCK_DGRAM)
    sock.settimeout(TIMEOUT)
    sock.connect(peer)
    return sock


def answer_on(sock):
    return [str(record.rdata) for record in DNSRecord.parse(sock.recv(512)).rr]


def evict_entries_for_replies(lab, guest, table):
    tables = libbpf.pinned_map(f"{pins(lab)}/{programs.FORMAT}", "connections", structs.CTableKey, c_uint32)
    with lab.entered():
        key = structs.CTableKey(socket.if_nametoindex(guest.interface), table)
    entries = libbpf.Map(libbpf.open_map(tables.get(key).value), structs.CConnectionKey, structs.CConnection)
    (back,) = [key for key in entries if not key.peer_port]
    entries.discard(back)
    os.close(entries.fd)
    os.close(tables.fd)


def test_steered_ports_come_round_past_those_that_tunnels_hold(node, world):
    world.tls("tunnel.test")
    agent = BehindVeth(node, *allow("tunnel.test"))
    (address,) = agent.resolve("tunnel.test", 4)
    held = [agent.connect(address, 443, server_name="tunnel.test") for _ in range(200)]
    use_steered_ports(agent.host, (1 << 16) - 190)  # The next port is now near the start of those held.
    assert agent.echo(address, 443, server_name="tunnel.test") == "ok"
    assert agent.each("exchange", [(handle,) for handle in held]) == {"ok": 200}
    assert agent.status()["denials"] == 0


def test_lookups_do_not_evict_an_idle_udp_flow(node, world, keep):
    guest, far = node.guest(), keep(world.listen(world.new_address(), PORT, socket.SOCK_DGRAM))
    Run.on(node, guest.interface, [f"udp://{far.getsockname()[0]}:{PORT}"])
    near = keep(datagram_socket(guest, far.getsockname()))
    near.send(b"subscribe")
    far.settimeout(TIMEOUT)
    _, peer = far.recvfrom(16)
    use_steered_ports(guest, 10_000)
    far.sendto(b"news", peer)
    assert near.recv(16) == b"news"


def test_every_query_that_waited_in_the_queue_gets_its_answer(node, world, keep):
    guest = node.guest()
    world.place("echo.test", ECHO)
    run = Run.on(node, guest.interface, [f"tcp://echo.test:{PORT}"])
    socks = [keep(datagram_socket(guest, (DNS, 53))) for _ in range(1900)]
    with stalled(node):
        for sock in socks:
            sock.send(QUERY)
    assert [answer_on(sock) for sock in socks] == [[ECHO]] * len(socks)
    assert run.status()["denials"] == 0


def test_a_connection_that_lost_its_entry_for_replies_does_not_hang(node, world, keep):
    guest = node.guest()
    world.place("echo.test", ECHO)
    Run.on(node, guest.interface, [f"tcp://echo.test:{PORT}"])
    datagrams = keep(datagram_socket(guest, (DNS, 53)))
    for _ in range(2):
        datagrams.send(QUERY)
        assert answer_on(datagrams) == [ECHO]
        evict_entries_for_replies(node, guest, structs.DNS_TABLE)
    stream = keep(guest.connect(DNS, 53, TIMEOUT))
    evict_entries_for_replies(node, guest, socket.IPPROTO_TCP)
    stream.sendall(framed(QUERY))
    assert_reset(stream)


def test_no_lookup_is_lost_while_the_table_evicts(node, world):
    guest = node.guest()
    world.place("echo.test", ECHO)
    Run.on(node, guest.interface, [f"tcp://echo.test:{PORT}"])
    with guest.entered():
        for _ in range(10_000):
            with socket.socket(type=socket.SOCK_DGRAM) as sock:
                sock.settimeout(TIMEOUT)
                sock.sendto(QUERY, (DNS, 53))
                assert sock.recv(512)


def test_the_resolver_lets_go_of_connections_that_were_evicted(node, world, keep):
    guest = node.guest()
    world.place("echo.test", ECHO)
    Run.on(node, guest.interface, [f"tcp://echo.test:{PORT}"])
    with stalled(node):
        for _ in range(MAX_CONNECTIONS):
            keep(guest.connect(DNS, 53, TIMEOUT)).sendall(framed(QUERY))
            evict_entries_for_replies(node, guest, socket.IPPROTO_TCP)
    stream = keep(guest.connect(DNS, 53, TIMEOUT))
    stream.sendall(framed(QUERY))
    assert stream.recv(512)
