"""This test enforces on a real QEMU guest, which has its own kernel, behind a tap device."""

import pytest

from ebpf_egress.lab import network
from tests.support.vm.guest import TINY, Guest
from tests.system.link.helpers import PORT, UNLISTED, Run

GATEWAY, ADDRESS = "198.51.100.121", "198.51.100.122"


def get(address, port, host, path):
    """Return a command that makes a GET with nc. A static busybox's wget needs the C library's modules."""
    request = f"GET {path} HTTP/1.1\\r\\nHost: {host}\\r\\nConnection: close\\r\\n\\r\\n"
    return f"""nc {address} {port} -e sh -c "printf '{request}'; cat >&2" 2>&1"""


@pytest.mark.timeout(600)
def test_a_microvm_is_held_to_its_contract(node, world):
    site, files = world.http("site.test"), world.http("files.test", 8080)
    sink, unlisted = world.sink("sink.test", PORT), world.http(None, address=UNLISTED)
    with node.netlink() as ip:
        node.run("ip", "tuntap", "add", "tap0", "mode", "tap", check=True)
        ip.link("set", ifname="tap0", state="up")
    network.configure(node, "tap0", [f"{GATEWAY}/30"])

    with Guest("6.1", TINY, tap="tap0", prefix=["nsenter", f"--net={node.netns}"], memory=256) as guest:
        guest.check(
            f"""
            ip address add {ADDRESS}/30 dev eth0; ip link set eth0 up; ip route add default via {GATEWAY}
            mkdir -p /etc; echo 'nameserver 203.0.113.54' > /etc/resolv.conf
            {get(UNLISTED, 80, "unlisted.test", "/control")}
            """
        )
        listed = ["http://site.test", "tcp://files.test:8080", f"tcp://sink.test:{PORT}"]
        run, witness = Run.on(node, "tap0", listed, max_bytes=500_000), world.witness()

        def fetch(name, path, port=80):
            address = f"$(nslookup -type=a {name} | sed -n 's/^Address: //p')"
            return get(address, port, name, path)

        assert guest.check(fetch("site.test", "/")).startswith("HTTP/1.1 200")
        assert int(guest.check(fetch("files.test", "/download/3000000", 8080) + " | wc -c")) > 3_000_000
        assert run.used < 1000
        assert "NXDOMAIN" in guest.run("nslookup -type=a unlisted.test").output
        assert "Connection refused" in guest.run(get(UNLISTED, 80, "unlisted.test", "/enforced")).output
        assert guest.run(f"ping -c 1 -W 1 {site.address}").status
        assert witness.packets(UNLISTED) == witness.packets(protocol="icmp") == []
        guest.run(f"nslookup -type=a sink.test; head -c 2000000 /dev/zero | nc {sink.address} {PORT}", 120)

    assert run.ending() == ("budget_exhausted", "bytes_out")
    sink.settle()
    assert 300_000 < sink.received <= run.used <= 500_000
    assert [[request.path for request in origin.requests] for origin in (site, files, unlisted)] == [
        ["/"],
        ["/download/3000000"],
        ["/control"],
    ]
