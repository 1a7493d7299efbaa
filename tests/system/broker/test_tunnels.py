"""A tunnel that shares its address with an inspected rule is spliced, never decrypted."""

import contextlib
import os
import socket
import ssl
import threading
import time

import pytest

from ebpf_egress.lab import wait_for
from tests.support.client_hellos import extension, message, records, server_name
from tests.system.broker.helpers import expect_cut, new_name, read_to_end

# This gap between writes makes the broker read a ClientHello in pieces. No assertion depends on its length.
GAP = 0.005


@pytest.fixture
def share(site, start, host):
    """Give a function that starts a run in which `host` is a tunnel at the address of an inspected host."""

    def share(**options):
        site.world.place(neighbour := new_name(), site.world.place(host))
        agent = start({"destination": host}, {"destination": f"https://{neighbour}/a"}, **options)
        agent.connect(neighbour, 443).close()
        return agent, neighbour

    return share


def hello_for(name, size=16384):
    return records(message(extension(51, bytes(1900)), server_name(name.encode())), size)


def test_each_host_on_the_address_gets_its_own_path(site, share, host):
    agent, neighbour = share()
    origin = site.world.https(host, neighbour, unlisted := new_name())
    connection = agent.http(f"https://{neighbour}")
    assert agent.ask("DELETE", f"https://{neighbour}/a", on=connection).status == 403
    connection.sock = agent.tls(host, ca=site.ca.path)
    assert agent.ask("DELETE", f"https://{host}/a", on=connection).status == 200
    with pytest.raises(OSError):
        agent.tls(host, name=unlisted, ca=site.ca.path)
    assert [c.server_name for c in origin.connections] == [host]
    events = agent.decisions(2, layer="tls")
    assert [(e["destination"]["host"], e["reason"]) for e in events] == [
        (host, "allowed"),
        (unlisted, "server-name-mismatch"),
    ]


def test_a_long_hello_in_pieces_is_passed_on_whole_and_every_byte_is_paid_for(site, share, host):
    origin = site.world.tcp(host, 443)
    agent, _ = share()
    sock, hello, rest = agent.connect(host, 443), hello_for(host.upper(), 300), os.urandom(8 << 20)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for at in range(0, len(hello), 211):
        assert origin.connections == []
        sock.sendall(hello[at : at + 211])
        time.sleep(GAP)
    sender = threading.Thread(target=lambda: (sock.sendall(rest), sock.shutdown(socket.SHUT_WR)))
    sender.start()
    assert read_to_end(sock) == hello + rest
    sender.join()
    agent.close()
    totals = site.wait_event(event="run_ended", run_id=agent.id)["destinations"]
    assert [entry["bytes_out"] for entry in totals if entry["port"] == 443] == [origin.received]


def test_a_long_hello_in_several_records_serves_an_inspected_host_too(start, host, origin):
    sock = start({"destination": f"https://{host}/a"}).connect(host, 443)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols([f"filler-{number:060}" for number in range(30)])
    outgoing = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=host).do_handshake()
    hello = records(outgoing.read()[5:], 300)
    assert len(hello) > 2000
    for at in range(0, len(hello), 500):
        sock.sendall(hello[at : at + 500])
        time.sleep(GAP)
    reply = sock.recv(6)
    assert (reply[0], reply[5]) == (22, 2), "a ServerHello"


@pytest.mark.parametrize(
    ("reason", "first"),
    [
        ("server-name-missing", lambda host: records(message())),
        ("not-tls", lambda host: records(message(server_name(host.encode(), b"unlisted.test")))),
        ("not-tls", lambda host: b"SSH-2.0-client\r\n"),
        ("server-name-mismatch", lambda host: hello_for(host + "\0.unlisted.test")),
        ("hello-too-long", lambda host: records(message(extension(21, bytes(17000))))),
    ],
)
def test_other_first_bytes_reach_nothing(site, share, host, reason, first):
    origin = site.world.tcp(host, 443)
    agent, _ = share()
    sock = agent.connect(host, 443)
    with contextlib.suppress(ConnectionError):
        sock.sendall(first(host))
    expect_cut(sock)
    assert [event["reason"] for event in agent.decisions(1, layer="tls")] == [reason]
    assert origin.connections == []


def test_a_tunnel_stops_within_the_budget(site, share, host):
    origin = site.world.sink(host, 443)
    agent, _ = share(budget={"bytes_out": 2_000_000})
    sock = agent.connect(host, 443)
    with contextlib.suppress(OSError):
        sock.sendall(hello_for(host) + bytes(2_100_000))
    assert site.wait_event(event="run_ended", run_id=agent.id)["state"] == "budget_exhausted"
    origin.settle()
    assert 0 < origin.received <= 2_000_000


def test_narrowing_cuts_an_open_tunnel(site, share, host):
    origin = site.world.sink(host, 443)
    agent, _ = share()
    sock = agent.connect(host, 443)
    sock.sendall(hello := hello_for(host))
    wait_for(lambda: origin.received == len(hello))
    assert agent.call("/v1/narrow", {"drop": ["rule-0"]}).status == 200
    with contextlib.suppress(OSError):
        sock.sendall(b"more")
    origin.settle()
    assert origin.received == len(hello)


def test_a_wider_rule_may_admit_the_private_address_of_a_host_that_another_names(site, start, host):
    origin = site.world.https(host, inspected := new_name(), address=site.world.private)
    agent = start(
        {"destination": host},
        {"destination": f"https://{inspected}/a"},
        {"destination": "*.example.test", "networks": [f"{site.world.private}/32"], "id": "wide"},
    )
    assert agent.ask("GET", f"https://{inspected}/a").status == 200
    sock = agent.tls(host, ca=site.ca.path)
    assert [event["rule"] for event in agent.decisions(1) + agent.decisions(1, layer="tls")] == ["wide"] * 2
    site.egress("narrow", agent.id, "--drop", "wide", check=True)
    expect_cut(sock)
    origin.settle()
