"""Traffic to the node's own addresses goes by the loopback device, but is delivered as if by their own."""

import socket

import pytest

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


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6], ids=["ipv4", "ipv6"])
def test_a_service_that_is_bound_to_a_device_is_a_destination(node, family):
    """With nothing of the sandbox's on that port, and with a socket of its own there, bound to `lo`."""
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
