"""The impaired link is an instrument, so it is tested unenforced. A busy machine can only slow it further."""

import os
import socket
import time

import pytest

from ebpf_egress.lab import Lab, wait_for
from ebpf_egress.lab.host import family_of
from ebpf_egress.lab.impairment import impaired


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture(params=[4, 6])
def address(request, world):
    return world.new_address(request.param)


def numbers_that_arrive(lab, address, count, size=4):
    """Send numbered datagrams, and return the numbers in the order in which they came."""
    origin = lab.world.udp(None, 9, address=address, answer=lambda _: None)
    with lab.socket(family_of(address), socket.SOCK_DGRAM) as sock:
        for number in range(count):
            sock.sendto(number.to_bytes(size), (address, 9))
        wait_for(lambda: sock.sendto(b"", (address, 9)) or origin.datagrams.count(b"") > 20)
    return [int.from_bytes(datagram) for datagram in origin.datagrams if datagram]


def test_delay(lab, world, address):
    world.tcp(None, 7, address=address)
    with impaired(lab, rtt=0.1):
        began = time.monotonic()
        lab.connect(address, 7).close()
        assert time.monotonic() - began >= 0.1


def test_loss(lab, address):
    with impaired(lab, loss=0.2):
        numbers = numbers_that_arrive(lab, address, 1000)
    assert 700 < len(numbers) < 900 and numbers == sorted(numbers)


def test_reordering(lab, address):
    with impaired(lab, rtt=0.1, reorder=0.2):
        numbers = numbers_that_arrive(lab, address, 1000)
    assert numbers != sorted(numbers) == list(range(1000))


def test_a_burst_overflows_the_queue_and_leaves_at_the_rate(lab, address):
    with impaired(lab, rate=400_000, queue=20_000):
        began = time.monotonic()
        numbers = numbers_that_arrive(lab, address, 1000, size=1000)
        assert 18 <= len(numbers) < 1000
        assert time.monotonic() - began >= len(numbers) * 1000 * 8 / 400_000


def test_a_guest_discovers_the_mtu_and_the_link_is_whole_afterwards(lab, world, address):
    origin, witness, guest = world.sink(None, 7, address=address), world.witness(), lab.guest()
    data = os.urandom(200_000)
    with impaired(lab, rtt=0.01, loss=0.01, reorder=0.01, mtu=1280):
        with guest.connect(address, 7) as sock:
            sock.sendall(data)
        wait_for(lambda: origin.received == len(data))
    assert origin.connections[0].data == data
    assert 1000 < max(len(packet.payload) for packet in witness.packets(address)) <= 1240
    with lab.netlink() as ip:
        assert ip.link("get", ifname="eth0")[0].get("IFLA_MTU") == 1500
    lab.connect(address, 7).close()
