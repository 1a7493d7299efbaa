"""The daemon, the run and the links come and go."""

import contextlib
import errno
from pathlib import Path

import pytest

from ebpf_egress.kernel.netlink import dump
from ebpf_egress.lab import network, wait_for
from tests.support.internals import kill_fd_store
from tests.support.sandboxes import InContainer
from tests.system.link import frames
from tests.system.link.helpers import (
    ECHO,
    ECHOES,
    PORT,
    TIMEOUT,
    UNLISTED,
    Framer,
    Run,
    assert_refused,
    datagram,
    echo,
    exchange,
    resolve,
)


def fetch(guest, origin, name):
    with guest.connect(origin.address, 80, TIMEOUT) as sock:
        sock.sendall(f"GET / HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
        return sock.recv(12)


def test_with_the_daemon_dead_direct_flows_carry_on_and_steered_ones_are_refused(node, world, keep):
    guest, site = node.guest(), world.http("site.test")
    run = Run.on(node, guest.interface, [*ECHOES, "http://site.test"])
    assert resolve(guest, "site.test") == [site.address]
    direct, steered = (keep(guest.connect(*to, TIMEOUT)) for to in ((ECHO, PORT), (site.address, 80)))
    steered.sendall(b"GET / HTTP/1.1\r\nHost: site.test\r\n\r\n")
    assert steered.recv(12) == b"HTTP/1.1 200"
    node.kill_daemon()
    kill_fd_store(node)
    with node.netlink() as ip:
        wait_for(
            lambda: not any(d.get("ifname").startswith("egress") for d in dump(ip.get_links)),
            "its veth to go",
        )

    assert exchange(direct) == echo(guest) == datagram(guest) == b"hello"
    witness = world.witness()
    assert_refused(guest, site.address, 80)
    with contextlib.suppress(ConnectionError):  # a reset or the broker's own close, but not a time-out
        steered.sendall(b"GET /late HTTP/1.1\r\nHost: site.test\r\n\r\n")
        while steered.recv(4096):
            pass
    with pytest.raises(OSError) as refusal:
        resolve(guest, "site.test")
    assert refusal.value.errno == errno.EHOSTUNREACH
    assert witness.payload() == b""

    node.start_daemon()
    assert resolve(guest, "site.test") == [site.address]
    assert fetch(guest, site, "site.test") == b"HTTP/1.1 200"
    assert exchange(direct) == b"hello"
    assert run.status()["state"] == "active"


def test_two_guests_with_one_address_are_told_apart(node, world, keep):
    """Clones of one microVM snapshot have the same address."""
    first, second = guests = node.guest(), node.guest()
    for host, name, address in ((node, second.interface, first.gateway), (second, "eth0", first.address)):
        host.run("ip", "-4", "address", "flush", name, check=True)
        host.run("ip", "address", "add", f"{address}/30", "dev", name, check=True)
    second.run("ip", "route", "add", "default", "via", first.gateway, check=True)
    for table, guest in enumerate(guests, 100):
        node.run("ip", "route", "add", first.address, "dev", guest.interface, "table", table, check=True)
        node.run("ip", "rule", "add", "iif", guest.interface, "lookup", table, check=True)
    sites = {name: world.http(name) for name in ("first.test", "second.test")}
    runs = [
        Run.on(node, guest.interface, [f"http://{name}"]) for guest, name in zip(guests, sites, strict=True)
    ]

    for guest, own, other in ((first, *sites), (second, *reversed(sites))):
        assert (resolve(guest, own), resolve(guest, other)) == ([sites[own].address], [])
        assert_refused(guest, sites[other].address, 80)
    flows = [keep(guest.socket()) for guest in guests]
    for flow in flows:
        flow.settimeout(TIMEOUT)
        flow.bind((first.address, 40000))
        flow.connect(("192.0.0.8", 80))
    for flow in flows:
        flow.sendall(b"GET /nothing HTTP/1.1\r\nHost: unlisted.test\r\nConnection: close\r\n\r\n")
        assert flow.recv(9) == b"HTTP/1.1 "
    for guest, run, (name, site) in zip(guests, runs, sites.items(), strict=True):
        assert fetch(guest, site, name) == b"HTTP/1.1 200"
        node.wait_event(run_id=run.id, layer="http", decision="allow", host=name)
        assert len(site.requests) == 1


def test_a_frozen_container_carries_on_once_reauthorized(node, world):
    origin = world.tcp(None, 22)
    agent = InContainer(node)
    container = agent.container
    flags = (f"--allow=tcp://{origin.address}:22", "--max-bytes=1000", "--on-terminal=freeze")
    run = Run.on_container(container, *flags)
    flow = agent.connect(origin.address, 22)
    assert agent.exchange(flow) == "ok"
    agent.begin("exchange", flow, "x" * 1000)
    assert run.ending() == ("budget_exhausted", "bytes_out")
    wait_for(lambda: "frozen 1" in Path(container.cgroup, "cgroup.events").read_text(), "the freeze")
    assert origin.received == 5

    successor = Run(node, run.call("reauthorize", by="alice", ticket="OPS-1", max_bytes=5000)["id"])
    assert agent.outcome() == "ok", "the segment that met the limit goes out under the new run"
    assert agent.echo(origin.address, 22, "x" * 2000) == "ok"
    assert (successor.used, origin.received) == (3000, 3005)


def test_a_veth_added_to_a_running_container_is_hooked(node, packet_socket):
    agent = InContainer(node)
    container = agent.container
    guest, run = container.guest, Run.on_container(container)
    network.join(node, "late0", guest, "eth1")
    network.configure(node, "late0", ["198.51.100.121/30"])
    network.configure(guest, "eth1", ["198.51.100.122/30"], {"203.0.113.0/24": "198.51.100.121"})

    def is_hooked():
        with guest.socket() as sock:  # made outside the container's cgroup, so only the link can refuse it
            sock.settimeout(TIMEOUT)
            sock.connect_ex((UNLISTED, PORT))
        return run.status()["denials"]

    wait_for(is_hooked, "the hook on the new link")
    witness = node.world.witness()
    assert_refused(guest)
    assert agent.echo(ECHO, PORT) == "ok"
    assert {(packet.source, packet.address) for packet in witness.packets()} == {("198.51.100.122", ECHO)}
    assert (run.status()["state"], run.used) == ("active", 5)


@pytest.mark.usefixtures("one_cpu")
def test_a_link_that_joins_a_bridge_after_the_attach_is_guarded_as_its_port(node, packet_socket):
    guest, neighbour = node.guest(bridged=True), node.guest(bridged=True)
    node.run("ip", "link", "set", guest.interface, "nomaster", check=True)
    Run.on(node, guest.interface)
    node.run("ip", "link", "set", guest.interface, "master", network.BRIDGE, check=True)
    sender, next_door, world = packet_socket(guest), packet_socket(neighbour), packet_socket(node.world)

    def is_routed(mark):
        packet = frames.udp(guest.address, ECHO, (40000, PORT), mark)
        sender.send(Framer(node, guest)(packet, frames.mac_of(neighbour)))
        return world.frames(mark)

    wait_for(lambda: is_routed(b"<joined>"), "the hook to learn of the bridge")
    node.run("ip", "link", "set", network.BRIDGE, "address", "02:00:00:00:00:02", check=True)
    wait_for(lambda: is_routed(b"<new MAC>"), "the hook to learn the bridge's new MAC")
    assert next_door.frames(b"<joined>") == []
