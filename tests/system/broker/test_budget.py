"""The broker pays in the kernel's ledger, once, before anything leaves."""

import contextlib
import socket

from ebpf_egress.lab import wait_for
from tests.system.broker.helpers import WRITES, expect_cut, new_name, read_until


def ended(agent):
    return agent.lab.wait_event(event="run_ended", run_id=agent.id)


def test_the_debit_is_what_the_origin_received_and_the_name(site, start, host):
    def answer(sock, connection):
        for end in (b"\r\n\r\n", b"known", b"0\r\n\r\n"):
            connection.note(read_until(sock, end))
            sock.sendall(b"HTTP/1.1 204 None\r\n\r\n")
        sock.recv(1)

    origin = site.world.tcp(host, 80, handler=answer)
    agent = start({"destination": f"http://{host}"})
    connection = agent.http(f"http://{host}")
    for body in (None, b"known", iter([b"a" * 3000, b"b" * 3000])):
        assert agent.ask("POST", f"http://{host}/", body, on=connection).status == 204
    assert agent.close() == 0
    debits = [event["debit"] for event in agent.decisions(3)]
    assert [debit["destinations"] for debit in debits] == [1, 0, 0]
    assert sum(debit["bytes_out"] for debit in debits) == origin.received
    totals = {entry["port"]: entry["bytes_out"] for entry in ended(agent)["destinations"]}
    assert totals.keys() == {0, 80}
    assert totals[80] == origin.received
    assert ended(agent)["budget"]["bytes_out"]["used"] == sum(totals.values())


def test_a_request_that_does_not_fit_sends_nothing_and_ends_the_run(start, host, origin):
    agent = start({"destination": f"https://{host}", **WRITES}, budget={"bytes_out": 10000})
    assert agent.denial(agent.ask("POST", f"https://{host}/", b"a" * 10000)) == "bytes-exhausted"
    assert (ended(agent)["state"], ended(agent)["budget"]["destinations"]["used"]) == ("budget_exhausted", 0)
    assert origin.connections == []
    assert agent.close() == 123


def test_parallel_streams_stop_within_the_budget(site, start, host):
    origin = site.world.sink(host, 80)
    agent = start({"destination": f"http://{host}"}, budget={"bytes_out": 1_000_000})
    socks = [agent.connect(host) for _ in range(4)]
    for sock in socks:
        sock.sendall(f"PUT / HTTP/1.1\r\nHost: {host}\r\nTransfer-Encoding: chunked\r\n\r\n".encode())
    wait_for(lambda: len(origin.connections) == 4)
    with contextlib.suppress(OSError):
        for number in range(150):
            socks[number % 4].sendall(b"2710\r\n" + bytes(10000) + b"\r\n")
            if number < 90:
                wait_for(lambda number=number: origin.received > number * 10000)
    assert ended(agent)["state"] == "budget_exhausted"
    origin.settle()
    assert 890_000 < origin.received <= 1_000_000


def test_a_websocket_pays_as_it_goes(site, start, host):
    def upgrade(sock, connection):
        read_until(sock, b"\r\n\r\n")
        sock.sendall(b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        while piece := sock.recv(65536):
            connection.note(piece)

    origin = site.world.tcp(host, 80, handler=upgrade)
    agent = start({"destination": f"http://{host}"}, budget={"bytes_out": 5000})
    sock = agent.connect(host)
    sock.sendall(
        f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode()
    )
    read_until(sock, b"\r\n\r\n")
    sock.sendall(bytes(3000))
    wait_for(lambda: origin.received == 3000)
    sock.sendall(bytes(3000))
    expect_cut(sock)
    origin.settle()
    assert (origin.received, ended(agent)["state"]) == (3000, "budget_exhausted")


def test_one_destination_too_many_is_never_dialled(site, start, host, origin):
    other = site.world.https(second := new_name())
    agent = start({"destination": [f"https://{host}/a", f"https://{second}/a"]}, budget={"destinations": 1})
    assert agent.denial(agent.ask("POST", f"https://{second}/a")) == "method-not-allowed"
    assert agent.ask("GET", f"https://{host}/a").status == 200
    assert agent.denial(agent.ask_http2("GET", f"https://{second}/a")) == "destinations-exhausted"
    assert (ended(agent)["state"], other.connections) == ("budget_exhausted", [])


def test_a_rule_has_its_share(start, host, origin):
    share = {"destination": f"https://{host}/a", "budget": {"bytes_out": 1000}, **WRITES}
    agent = start(share, {"destination": f"https://{host}/b", **WRITES})
    assert agent.ask("POST", f"https://{host}/b", b"a" * 2000).status == 200
    assert agent.denial(agent.ask("POST", f"https://{host}/a", b"a" * 2000)) == "rule-bytes-exhausted"
    assert (ended(agent)["state"], len(origin.requests)) == ("budget_exhausted", 1)


def test_an_origin_that_is_down_is_no_denial_and_costs_no_bytes(site, start, host):
    site.world.place(host)
    agent = start({"destination": f"https://{host}", **WRITES})
    assert agent.ask("POST", f"https://{host}/", b"a" * 2000).status == 502
    [event] = agent.decisions(1)
    assert (event["decision"], event["error"], event["debit"]["bytes_out"]) == (
        "allow",
        "origin-unreachable",
        0,
    )


def test_a_request_sent_as_the_command_exits_still_arrives(site, start, host):
    origin = site.world.http(host)
    agent = start({"destination": f"http://{host}"})
    sock = agent.connect(host)
    sock.sendall(f"PUT / HTTP/1.1\r\nHost: {host}\r\nContent-Length: 4\r\n\r\nlast".encode())
    sock.shutdown(socket.SHUT_WR)
    assert agent.close() == 0
    wait_for(lambda: origin.received == 4)
