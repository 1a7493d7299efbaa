"""What TCP sends again, because a link lost it, costs an honest sender nothing."""

import socket

import pytest

from ebpf_egress.lab import wait_for
from ebpf_egress.lab.impairment import impaired
from tests.support.contracts import allow
from tests.support.sandboxes import KINDS

SIZE = 2_000_000
LINKS = {
    "a shallow queue": {"rtt": 0.1, "rate": 20e6, "queue": 30_000},
    "loss and reordering": {"rtt": 0.02, "loss": 0.05, "reorder": 0.05},
}


@pytest.mark.parametrize(
    ("kind", "link"),
    [("run", "a shallow queue"), ("veth", "a shallow queue"), ("run", "loss and reordering")],
)
def test_honest_resends_are_free(make_lab, kind, link):
    lab = make_lab()
    origin = lab.world.sink("sink.test", 9)
    agent = KINDS[kind](lab, *allow("tcp://sink.test:9"), "--max-bytes", 2 * SIZE)
    with impaired(lab, **LINKS[link]), agent.take_socket("sink.test", 9) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        sock.settimeout(120)
        sock.sendall(bytes(SIZE))
        wait_for(lambda: origin.received == SIZE, "the last byte", 120)
        resent = int.from_bytes(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 216)[208:], "little")
    # The excess is usually 0. A busy machine makes the link burstier, and may take it past the allowance.
    assert 0 <= agent.used("bytes_out") - SIZE - len("sink.test") < resent / 3
