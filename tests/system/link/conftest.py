"""The tests of a file share one lab and its daemon, and each has guests of its own."""

import contextlib
import os

import pytest

from ebpf_egress.lab import Lab
from tests.system.link.frames import Transport
from tests.system.link.helpers import ECHO, ECHO6, PORT


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        for table in ("iptables", "ip6tables"):  # where it is loaded, br_netfilter would do some of our work
            with contextlib.suppress(FileNotFoundError):
                lab.sysctl(f"net.bridge.bridge-nf-call-{table}", 0)
        for address in (ECHO, ECHO6):
            lab.world.tcp(None, PORT, address=address)
            lab.world.udp(None, PORT, address=address)
        yield lab


@pytest.fixture
def node(lab):
    if not lab.daemon_pid():
        lab.start_daemon()
    yield lab
    print(lab.daemon_log.read_text(errors="replace"), end="")


@pytest.fixture
def keep():
    """Closes what it is given when the test ends."""
    with contextlib.ExitStack() as kept:
        yield lambda thing: kept.enter_context(contextlib.closing(thing))


@pytest.fixture
def new_guest(node):
    """They stay until the lab closes: it would give a closed one's index to the next, as no kernel does."""
    return lambda bridged=False: node.guest(bridged=bridged)


@pytest.fixture(params=["routed", "bridged"])
def guest(request, new_guest):
    return new_guest(request.param == "bridged")


@pytest.fixture
def wire(keep):
    return lambda *place: keep(Transport(*place))


@pytest.fixture
def one_cpu(node):
    """Frames sent on one CPU arrive in order, so once a later one has, all before it have had their turn."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    yield
    os.sched_setaffinity(0, allowed)
