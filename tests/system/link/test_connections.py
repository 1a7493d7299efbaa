"""When a connection is refused, cut or closed, nothing hangs at either end."""

import contextlib
import errno
import socket

import pytest

from ebpf_egress.lab import wait_for
from tests.support.contracts import write_contract
from tests.system.link import frames
from tests.system.link.frames import ACK, FIN, SYN, tcp
from tests.system.link.helpers import (
    ECHO,
    ECHOES,
    PORT,
    TIMEOUT,
    UNLISTED,
    UNLISTED6,
    Framer,
    Run,
    assert_far_end_reset,
    assert_refused,
    assert_reset,
    checksums_in_software,
    datagram,
    exchange,
    resolve,
)


def endless(sock, _connection):
    while True:
        sock.sendall(bytes(65536))


@pytest.mark.parametrize("software", [(), ("node",), ("guest",), ("node", "guest")], ids="+".join)
def test_refusals_resets_and_steered_packets_have_right_checksums(node, world, keep, software):
    guest = node.guest()
    origins = [world.tcp(None, 22, address=world.new_address(version)) for version in (4, 6)]
    world.place("echo.test", ECHO)
    listed = [f"tcp://{origins[0].address}:22", f"tcp://[{origins[1].address}]:22", f"tcp://echo.test:{PORT}"]
    run, witness = Run.on(node, guest.interface, listed), world.witness()
    with contextlib.ExitStack() as offloads:
        for side in software:
            links = [(guest, "eth0")] if side == "guest" else [(node, guest.interface), (node, "eth0")]
            for link in links:
                offloads.enter_context(checksums_in_software(*link))
        for address, error in ((UNLISTED, errno.EHOSTUNREACH), (UNLISTED6, errno.EACCES)):
            assert_refused(guest, address)
            with pytest.raises(OSError) as refusal:
                datagram(guest, address)
            assert refusal.value.errno == error
            assert resolve(guest, "echo.test", address) == [ECHO]
            assert witness.packets(address) == []
        flows = [keep(guest.connect(origin.address, 22, TIMEOUT)) for origin in origins]
        assert [exchange(flow) for flow in flows] == [b"hello"] * 2
        run.call("revoke")
        for flow, origin in zip(flows, origins, strict=True):
            assert_reset(flow)
            assert_far_end_reset(origin.connections[0])


@pytest.mark.parametrize("speaker", ["guest", "peer"])
def test_a_connection_older_than_the_attach_is_reset_when_either_end_speaks(
    node, guest, world, keep, speaker
):
    listener = world.listen(world.new_address(), 22)
    near = keep(guest.connect(*listener.getsockname(), TIMEOUT))
    far = keep(listener.accept()[0])
    Run.on(node, guest.interface, [f"tcp://{listener.getsockname()[0]}:22"])
    witness = world.witness()
    (near if speaker == "guest" else far).sendall(b"late")
    with pytest.raises(ConnectionResetError):
        near.recv(4)
    assert witness.payload() == b""


@pytest.mark.parametrize("change", ["finish", "narrow"])
def test_idle_and_downloading_flows_are_reset_at_both_ends(node, guest, world, keep, change):
    origins = [
        world.tcp(None, 22),
        world.tcp(None, 22, address=world.new_address(6)),
        world.tcp(None, 22, handler=endless),
    ]
    hosts = [f"[{o.address}]" if ":" in o.address else o.address for o in origins]
    rules = [
        {"id": "cut", "destination": [f"tcp://{h}:22" for h in hosts]},
        {"id": "kept", "destination": ECHOES},
    ]
    run = Run.on(node, guest.interface, (), contracts=write_contract(node, *rules))
    spoken, _, download = flows = [keep(guest.connect(o.address, 22, TIMEOUT)) for o in origins]
    other = keep(guest.connect(ECHO, PORT, TIMEOUT))
    assert exchange(spoken) == b"hello" and download.recv(1)
    wait_for(lambda: origins[1].connections, "the silent connection")
    run.call(change, *([["cut"]] if change == "narrow" else []))
    for flow, origin in zip(flows, origins, strict=True):
        assert_reset(flow)
        assert_far_end_reset(origin.connections[0])
        assert_refused(guest, origin.address, 22)
    if change == "narrow":
        assert exchange(other) == b"hello"
    else:
        assert_reset(other)


@pytest.mark.usefixtures("one_cpu")
def test_a_closing_connection_is_kept_until_both_ends_have_acknowledged_all(node, packet_socket):
    guest = node.guest()
    frame, near, far = Framer(node, guest), packet_socket(guest), packet_socket(node.world)
    Run.on(node, guest.interface)

    def passes(from_guest, flags, seq, ack, data=b""):
        if from_guest:
            packet = tcp(guest.address, ECHO, (40000, PORT), flags, seq, data, ack=ack)
            written, sender, receiver = frame(packet), near, far
        else:
            packet = tcp(ECHO, guest.address, (PORT, 40000), flags, seq, data, ack=ack)
            written, sender, receiver = (
                frames.ethernet(bytes(6), frames.mac_of(node), frames.IPV4, packet),
                far,
                near,
            )
        before = len(receiver.frames(packet[20:]))
        sender.send(written)
        assert datagram(guest)
        return len(receiver.frames(packet[20:])) > before

    assert datagram(guest)
    assert passes(True, SYN, 99, 0) and passes(False, SYN | ACK, 499, 100)
    assert passes(True, FIN | ACK, 100, 500, b"ask")
    assert passes(False, ACK, 500, 104, b"lost") and passes(False, FIN | ACK, 504, 104, b"end")
    assert passes(True, ACK, 104, 500)
    assert passes(False, ACK, 500, 104, b"lost"), "a retransmission after both FINs"
    assert passes(True, ACK, 104, 508)
    assert not passes(True, ACK, 104, 508, b"after the close")


def test_closed_connections_do_not_push_an_idle_one_out_of_the_table(node, world, keep):
    guest = node.guest()
    listener = world.listen(world.new_address(), 22)
    Run.on(node, guest.interface, [*ECHOES, f"tcp://{listener.getsockname()[0]}:22"])
    idle = keep(guest.connect(ECHO, PORT, TIMEOUT))
    with guest.entered():
        for number in range(5000):
            with socket.socket() as near:
                near.bind(("", 10000 + number))
                near.connect(listener.getsockname())
                with listener.accept()[0] as far:
                    (near if number % 2 else far).close()
    assert exchange(idle) == b"hello"


def test_inbound_connections_come_only_from_where_and_to_where_the_contract_says(node, guest, world, keep):
    listed, unlisted = guest.listen(guest.address, 8080), guest.listen(guest.address, 8081)
    inbound = [{"port": 8080, "from": ["192.0.2.0/24"]}]
    rule = {"id": "echo", "destination": ECHOES}
    run = Run.on(
        node, guest.interface, (), contracts=write_contract(node, rule, inbound=inbound), max_bytes=1000
    )

    def dial(source, listener):
        sock = keep(world.socket())
        sock.bind((source, 0))
        sock.setblocking(False)
        sock.connect_ex(listener.getsockname())
        sock.settimeout(TIMEOUT)
        return sock

    dial(UNLISTED, listed), dial("192.0.2.5", unlisted)
    run.denial("inbound-not-allowed", ip=UNLISTED, port=8080)
    run.denial("inbound-not-allowed", ip="192.0.2.5", port=8081)
    far = dial("192.0.2.5", listed)
    listed.settimeout(TIMEOUT)
    near, (peer, _) = listed.accept()
    keep(near).settimeout(TIMEOUT)
    assert peer == "192.0.2.5"
    unlisted.setblocking(False)
    with pytest.raises(BlockingIOError):
        unlisted.accept()

    far.sendall(bytes(1200))
    near.sendall(bytes(600))
    assert (len(near.recv(2000)), len(far.recv(2000)), run.used) == (1200, 600, 600)
    near.sendall(bytes(600))
    with pytest.raises(ConnectionResetError):
        far.recv(1)
    assert_reset(near)
    assert run.ending() == ("budget_exhausted", "bytes_out")


def test_a_listed_bridge_neighbour_is_reached(node, keep):
    guest, neighbour = node.guest(bridged=True), node.guest(bridged=True)
    listener = neighbour.listen(neighbour.address, 22)
    Run.on(node, guest.interface, [f"tcp://{neighbour.address}:22"])
    near = keep(guest.connect(neighbour.address, 22, TIMEOUT))
    keep(listener.accept()[0]).sendall(b"hello")
    assert near.recv(5) == b"hello"
    assert_refused(guest, neighbour.address, 23)
