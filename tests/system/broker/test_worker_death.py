"""However a worker dies, both sides of each flow see a reset, so neither takes a part for the whole."""

import os
import signal
import ssl

import pytest

from tests.system.broker.helpers import WRITES, Client, broker_pids, read_to_end, read_until


def client_hello(host):
    outgoing = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=host).do_handshake()
    return outgoing.read()


@pytest.mark.parametrize("death", ["SIGKILL", "SIGTERM", "the daemon is killed"])
def test_a_response_an_upload_and_a_tunnel_are_all_reset(lab, world, death):
    lab.configure(splice_tunnels=True)
    lab.start_daemon()
    listeners = {port: world.listen(world.place("far.test"), port) for port in (80, 443)}
    agent = Client(lab, [{"destination": "http://far.test", **WRITES}, {"destination": "far.test"}])
    hello = client_hello("far.test")
    flows = [
        (80, b"GET / HTTP/1.0\r\nHost: far.test\r\n\r\n", b"\r\n\r\n", b"HTTP/1.0 200 OK\r\n\r\nhalf"),
        (
            80,
            b"PUT / HTTP/1.1\r\nHost: far.test\r\nContent-Length: 99999\r\n\r\n" + bytes(9999) + b"half",
            b"half",
            b"",
        ),
        (443, hello, hello, b"half"),
    ]
    ends = []
    for port, sent, arrives, reply in flows:
        near = agent.connect("far.test", port)
        near.sendall(sent)
        far = lab.site.cleanup.enter_context(listeners[port].accept()[0])
        far.settimeout(30)
        read_until(far, arrives)
        if reply:
            far.sendall(reply)
            read_until(near, b"half")
        ends += near, far

    if death.startswith("SIG"):
        os.kill(*broker_pids(lab), signal.Signals[death])
    else:
        lab.kill_daemon()
    for end in ends:
        with pytest.raises(ConnectionResetError):
            read_to_end(end)
