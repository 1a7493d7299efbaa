"""These tests cover loopback, the node's own listeners, and connections that come in."""

import pytest

from ebpf_egress.lab.origins import TcpOrigin
from tests.support.agent import Refused


def test_traffic_between_the_runs_own_processes_is_free(sandbox):
    box = sandbox("--allow", "api.test", "--max-bytes", "1000")
    for address in ("127.0.0.1", "::1"):
        listener, port = box.listen(address)
        client = box.connect(address, port)
        server = box.accept(listener)
        for sender, receiver in ((client, server), (server, client)):
            box.send(sender, bytes(20_000))
            assert box.receive(receiver, 20_000) == bytes(20_000)
    assert (box.used("bytes_out"), box.used("destinations")) == (0, 0)


def test_another_listener_on_the_node_is_a_destination(sandbox, lab):
    service = TcpOrigin(lab.listen("0.0.0.0", 6379))
    box = sandbox("--allow", "api.test")
    for address in (lab.address, "127.0.0.1"):
        with pytest.raises(Refused):
            box.echo(address, 6379)
    box.denial(ip=lab.address, port=6379)
    assert service.connections == []

    listed = sandbox("--allow", f"tcp://{lab.address}:6379")
    assert listed.echo(lab.address, 6379) == "ok"
    assert (listed.used("bytes_out"), listed.used("destinations")) == (5, 1)
    service.close()


def test_one_run_cannot_reach_anothers_listener(sandbox):
    first, second = sandbox("--allow", "api.test"), sandbox("--allow", "api.test")
    listener, port = first.listen("0.0.0.0")
    for address in ("127.0.0.1", first.host.address):
        with pytest.raises(Refused):
            second.echo(address, port)
    assert not first.can_accept(listener)


def test_inbound_connections_need_a_rule(sandbox, world, contract):
    rule = {"id": "api", "destination": "api.test"}
    box = sandbox(*contract(rule, inbound=[{"port": 8080, "from": ["192.0.2.0/24"]}]))
    listeners = {port: box.listen("0.0.0.0", port)[0] for port in (8080, 9090)}

    def call(source, port):
        sock = world.socket()
        sock.bind((source, 0))
        sock.setblocking(False)
        sock.connect_ex((box.host.address, port))
        sock.settimeout(15)
        return sock

    for source, port in (("192.0.2.8", 9090), ("203.0.113.8", 8080)):
        with call(source, port):
            box.denial(reason="inbound-not-allowed", ip=source)
            assert not box.can_accept(listeners[port])

    with call("192.0.2.9", 8080) as caller:
        box.send(box.accept(listeners[8080]), bytes(100))
        assert caller.recv(100) == bytes(100)
    assert box.used("bytes_out") == 100
