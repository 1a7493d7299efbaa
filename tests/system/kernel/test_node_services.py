"""A service on the node is a destination, even where a socket lookup would miss it or mistake it."""

import socket

import pytest

from ebpf_egress.lab import wait_for
from ebpf_egress.lab.origins import TcpOrigin, sink

SEND = """
import contextlib, socket, sys
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
with socket.socket(family, socket.SOCK_DGRAM) as decoy, socket.socket(family, socket.SOCK_DGRAM) as sock:
    decoy.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    for _ in range(2):
        with contextlib.suppress(OSError):
            sock.sendto(sys.argv[2].encode(), (sys.argv[1], 7000))
        if not decoy.getsockname()[1]:
            decoy.bind(("", 7000))
"""
SHARE_A_PORT = """
import contextlib, socket
own = [socket.create_server(("127.0.0.1", 7000), reuse_port=True) for _ in range(3)]
for n in range(1, 200):
    with contextlib.suppress(OSError), socket.socket() as sock:
        sock.bind((f"127.0.0.{n}", 0))
        sock.connect(("127.0.0.1", 7000))
        sock.send(b"data")
"""


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6], ids=["ipv4", "ipv6"])
def test_a_service_that_is_bound_to_a_device_is_a_destination(node, family):
    """The sandbox sends first with no socket on that port, and then with one of its own, bound to `lo`."""
    address = node.address if family == socket.AF_INET else node.address6
    cgroup = node.cgroup()
    node.egress("attach", "--cgroup", cgroup, "--allow", "a.test", check=True)
    with node.socket(family, socket.SOCK_DGRAM) as service:
        service.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        service.bind(("", 7000))
        service.settimeout(20)
        node.run("/usr/bin/python3", "-ISc", SEND, address, "enforced", cgroup=cgroup, check=True)
        node.run("/usr/bin/python3", "-ISc", SEND, address, "free", check=True)
        assert [service.recv(99), service.recv(99)] == [b"free", b"free"]
    node.wait_event(decision="deny", ip=address, port=7000)


def test_listening_on_a_services_port_does_not_make_it_the_sandboxs_own(node):
    """Which listener takes a connection depends on its source, so some of these go to the service."""
    cgroup = node.cgroup()
    node.egress("attach", "--cgroup", cgroup, "--allow", "a.test", check=True)
    with node.entered():
        service = TcpOrigin(socket.create_server(("127.0.0.1", 7000), reuse_port=True), sink)
    node.site.cleanup.callback(service.close)
    node.run("/usr/bin/python3", "-ISc", SHARE_A_PORT, cgroup=cgroup, check=True)
    node.wait_event(decision="deny", reason="local-listener", port=7000)
    assert service.received == 0
    node.run("/usr/bin/python3", "-ISc", SHARE_A_PORT, check=True)
    wait_for(lambda: service.received, "data from outside the sandbox")
