import contextlib
import os

import pytest

from tests.system.link.frames import PacketSocket
from tests.system.link.helpers import ECHO, ECHO6, PORT


@pytest.fixture
def lab(lab):
    """Add echo servers to the lab. No two tests share a lab, since many change its links and routes."""
    for table in ("iptables", "ip6tables"):  # Where it is loaded, br_netfilter would do some of our work.
        with contextlib.suppress(FileNotFoundError):
            lab.sysctl(f"net.bridge.bridge-nf-call-{table}", 0)
    for address in (ECHO, ECHO6):
        lab.world.tcp(None, PORT, address=address)
        lab.world.udp(None, PORT, address=address)
    return lab


@pytest.fixture
def keep():
    """Give a function that has its argument closed when the test ends."""
    with contextlib.ExitStack() as kept:
        yield lambda thing: kept.enter_context(contextlib.closing(thing))


@pytest.fixture(params=["routed", "bridged"])
def guest(request, node):
    return node.guest(bridged=request.param == "bridged")


@pytest.fixture
def packet_socket(keep):
    """Give a function that opens a `PacketSocket` for the length of the test."""
    return lambda *link: keep(PacketSocket(*link))


@pytest.fixture
def one_cpu(node):
    """Frames sent on one CPU arrive in order, so once a later one has, all before it have had their turn."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    yield
    os.sched_setaffinity(0, allowed)
