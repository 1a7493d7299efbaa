"""The lab is what every denial is proved with, so its own instruments are tested unenforced."""

import os
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from ebpf_egress.lab import wait_for


def test_origins_record_what_an_unprivileged_client_sends(lab, world):
    for address in (None, world.new_address(6), world.private):
        name = f"api{len(world.dns.names)}.example.test"
        api = world.https(name, address=address)
        done = lab.run("curl", "-sS", "-d", "hello", f"https://{name}/echo", user="nobody", check=True)
        assert done.stdout == "hello"
        assert (api.requests[0].method, api.received, api.connections[0].server_name) == ("POST", 5, name)
        assert name in world.dns.names


def test_certificates_pass_strict_checks(lab, world):
    origin = world.tls("echo.test")
    context = ssl.create_default_context(cafile=lab.ca.path)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(lab.connect(origin.address, 443), server_hostname="echo.test") as sock:
        sock.sendall(b"hi")
        assert sock.recv(2) == b"hi"


def test_dns_follows_aliases_and_truncates(lab, world):
    world.dns.set("*.big.test", *(f"203.0.113.{n}" for n in range(1, 101)))
    world.dns.alias("www.test", "a.b.big.test")
    assert len(lab.run("dig", "+short", "+noedns", "www.test", check=True).stdout.split()) == 101
    assert [query.transport for query in world.dns.queries] == ["udp", "tcp"]


def test_the_witness_sees_packets_that_nothing_listens_for(lab, world):
    witness = world.witness()
    for address in ("203.0.113.9", "2001:db8::9"):
        assert witness.packets(address) == []
        with pytest.raises(ConnectionRefusedError):
            lab.connect(address, 81)
        assert [(packet.protocol, packet.port) for packet in witness.packets(address)] == [("tcp", 81)]


@pytest.mark.parametrize("bridged", [False, True])
def test_guests_reach_the_world(lab, world, bridged):
    web, web6 = world.http("web.test"), world.http("web.test", address=world.new_address(6))
    lab.guest(bridged=bridged).close()
    guest = lab.guest(bridged=bridged)
    for family in ("-4", "-6"):
        guest.run("curl", "-sS", family, "http://web.test/", check=True)
    assert (web.connections[0].peer, web6.connections[0].peer) == (guest.address, guest.address6)


def test_the_world_has_no_way_out(world):
    with world.netlink() as ip:
        assert all(route["dst_len"] for route in ip.get_routes())


def test_nothing_outlives_a_killed_owner():
    script = (
        "from ebpf_egress.lab import Lab; lab = Lab();"
        "server = lab.serve('python3', '-m', 'http.server', port=8000);"
        "print(lab.dir, lab.site.cgroup, server.pid, flush=True);"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as owner:
        folder, cgroup, server = owner.stdout.readline().split()
        assert Path(cgroup, "processes/cgroup.procs").read_text().split() == [server]
        owner.kill()
    wait_for(lambda: not os.path.exists(folder) and not os.path.exists(cgroup))
