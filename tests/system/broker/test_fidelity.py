"""What a correct client sends on an allowed request reaches the origin with its meaning unchanged."""

import contextlib
import hashlib
import os
import queue
import socket

import h2.events
import pytest

from ebpf_egress.lab import Reply
from tests.system.broker.helpers import (
    WRITES,
    Http2,
    broker_pids,
    new_name,
    peak_memory,
    read_answer,
    read_to_end,
    read_until,
    reset_peak_memory,
)

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
UNCHANGED = {
    "odd target": b"GET /a//b/./%7e%2F;p=1?q=%00&q=[2]&&\xc3\xa9 HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "empty query": b"GET /a? HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "host's spelling": b"GET / HTTP/1.1\r\nHost: HOST.:80\r\n\r\n",
    "headers": b'GET / HTTP/1.1\r\nHost: HOST\r\nx-a: 1\r\nX-B: \r\nX-A: 2\r\nX_c: \xe9\t"q"\r\n\r\n',
    "large header": b"GET / HTTP/1.1\r\nHost: HOST\r\nX: " + b"a" * 60000 + b"\r\n\r\n",
    "asterisk": b"OPTIONS * HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "own method": b"FROB / HTTP/1.1\r\nHost: HOST\r\nContent-Length: 1\r\n\r\nx",
    "empty body": b"POST / HTTP/1.1\r\nHost: HOST\r\nContent-Length: 0\r\n\r\n",
    "body on GET": b"GET / HTTP/1.1\r\nHost: HOST\r\nContent-Length: 2\r\n\r\n{}",
    "trailers": b"PUT / HTTP/1.1\r\nHost: HOST\r\n" + CHUNKED + b"2\r\nab\r\n0\r\nDigest: d\r\n\r\n",
}
RESPELLED = {
    "absolute target": (
        b"GET http://HOST?a HTTP/1.1\r\nHost: HOST\r\n\r\n",
        b"GET /?a HTTP/1.1\r\nHost: HOST\r\n\r\n",
    ),
    "h2c offer": (
        b"PUT / HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
        b"Content-Length: 1\r\nHost: HOST\r\n\r\nx",
        b"PUT / HTTP/1.1\r\nHost: HOST\r\nContent-Length: 1\r\n\r\nx",
    ),
}


@pytest.fixture
def far(site, host):
    """Give a function that accepts from a bare listener, so that the test itself plays the origin."""
    listener = site.world.listen(site.world.place(host), 80)
    listener.settimeout(30)
    accepted = []

    def accept():
        accepted.append(listener.accept()[0])
        accepted[-1].settimeout(30)
        return accepted[-1]

    yield accept
    for sock in accepted:
        sock.close()


@pytest.fixture
def agent(start, host):
    rules = {"destination": f"http://{host}"}, {"destination": f"https://{host}", **WRITES}
    return start(*rules, budget={"bytes_out": "unlimited"})


def get(host, more=""):
    return f"GET / HTTP/1.1\r\nHost: {host}\r\n{more}\r\n".encode()


def test_requests_arrive_as_they_were_sent_over_one_kept_connection(agent, host, far):
    sock, origin = agent.connect(host), None
    for case, pair in ({case: (sent, sent) for case, sent in UNCHANGED.items()} | RESPELLED).items():
        sent, expected = (message.replace(b"HOST", host.encode()) for message in pair)
        sock.sendall(sent)
        origin = origin or far()
        arrived = b""
        while len(arrived) < len(expected):
            arrived += origin.recv(65536)
        assert arrived == expected, case
        origin.sendall(OK)
        assert read_answer(sock).body == b"ok"


def test_responses_arrive_as_they_were_sent(agent, host, far):
    sock, origin = agent.connect(host), None
    for method, response in [
        ("GET", b"HTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 204 None\r\n\r\n"),
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n"),
        ("GET", b"HTTP/1.1 304 Same\r\nContent-Length: 99\r\n\r\n"),
        ("GET", b"HTTP/1.1 599 Odd\r\nSet-Cookie: a=1\r\nset-cookie: b=2\r\nContent-Length: 1\r\n\r\nx"),
        ("GET", b"HTTP/1.1 200 OK\r\n" + CHUNKED + b"1\r\nx\r\n0\r\nDigest: d\r\n\r\n"),
    ]:
        sock.sendall(get(host).replace(b"GET", method.encode()))
        origin = origin or far()
        read_until(origin, b"\r\n\r\n")
        origin.sendall(response)
        assert read_until(sock, response[-30:]) == response


def test_pipelined_requests_are_answered_in_order_after_a_half_close(site, agent, host):
    site.world.http(host, app=lambda request: Reply(request.path.encode() + request.body))
    sock = agent.connect(host)
    request = "POST /%d HTTP/1.1\r\nHost: %s\r\nContent-Length: 1\r\n\r\n;"
    sock.sendall("".join(request % (number, host) for number in range(50)).encode())
    sock.shutdown(socket.SHUT_WR)
    answers = read_to_end(sock).split(b"HTTP/1.1 200")[1:]
    assert [answer.rpartition(b"\r\n")[2] for answer in answers] == [b"/%d;" % number for number in range(50)]


def test_an_old_client_and_an_old_origin_are_served(agent, host, far):
    for version, response, expected in [
        (b"1.0", b"HTTP/1.1 200 OK\r\n" + CHUNKED + b"2\r\nok\r\n0\r\n\r\n", b"Connection: close\r\n\r\nok"),
        (b"1.1", b"HTTP/1.0 200 OK\r\n\r\nok", CHUNKED + b"2\r\nok\r\n0\r\n\r\n"),
    ]:
        sock = agent.connect(host)
        sock.sendall(get(host).replace(b"1.1", version))
        with far() as origin:
            read_until(origin, b"\r\n\r\n")
            origin.sendall(response)
            origin.shutdown(socket.SHUT_WR)
            with contextlib.suppress(ConnectionResetError):
                read_to_end(origin)
        assert read_until(sock, expected) == b"HTTP/1.1 200 OK\r\n" + expected


def test_the_origin_answers_an_expectation(agent, host, far):
    sock = agent.connect(host)
    sock.sendall(get(host, "Expect: 100-continue\r\nContent-Length: 2\r\n"))
    origin = far()
    assert b"Expect: 100-continue" in read_until(origin, b"\r\n\r\n")
    origin.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    assert read_until(sock, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    sock.sendall(b"ab")
    assert read_until(origin, b"b") == b"ab"


def test_the_broker_answers_an_expectation_if_it_must_see_the_body(start, host, origin):
    rule = {"destination": f"https://{host}", "payload_class": "clean", **WRITES}
    sock = start(rule, payload_classes={"clean": {"forbid": ["secrets"]}}).tls(host)
    sock.sendall(get(host, "Expect: 100-continue\r\nContent-Length: 2\r\n").replace(b"GET", b"PUT"))
    assert read_until(sock, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert origin.connections == []
    sock.sendall(b"ab")
    assert read_answer(sock).status == 200
    assert origin.requests[0].body == b"ab"


def test_both_ways_stream_at_once(agent, host, far):
    sock = agent.connect(host)
    sock.sendall(f"POST / HTTP/1.1\r\nHost: {host}\r\n".encode() + CHUNKED)
    origin = far()
    origin.sendall(b"HTTP/1.1 200 OK\r\n" + CHUNKED)
    for piece in (b"3\r\none\r\n", b"3\r\ntwo\r\n", b"0\r\n\r\n"):
        sock.sendall(piece)
        read_until(origin, piece)
        origin.sendall(piece)
        read_until(sock, piece)
    assert len(agent.decisions(1)) == 1


def test_each_server_sent_event_arrives_at_once(site, agent, host):
    events = queue.Queue()
    site.world.https(
        host, app=lambda _: Reply(iter(events.get, None), headers={"Content-Type": "text/event-stream"})
    )
    sock = agent.tls(host)
    sock.sendall(get(host))
    for number in range(3):
        events.put(b"data: %d\n\n" % number)
        read_until(sock, b"data: %d\n\n" % number)
    events.put(None)
    read_until(sock, b"0\r\n\r\n")
    client = Http2(agent.tls(host, alpn="h2"))
    stream = client.send("GET", f"https://{host}/")
    events.put(b"data: 3\n\n")
    assert client.wait(stream, h2.events.DataReceived)[-1].data == b"data: 3\n\n"
    events.put(None)


def test_an_origins_trailers_reach_an_http2_client_less_those_it_cannot_carry(site, agent, host):
    def answer(sock, connection):
        read_until(sock, b"\r\n\r\n")
        sock.sendall(
            b"HTTP/1.1 200 OK\r\nConnection: close\r\n" + CHUNKED + b"0\r\nX-A: 1\r\nTE: gzip\r\n\r\n"
        )

    site.world.tls(host, handler=answer)
    client = Http2(agent.tls(host, alpn="h2"))
    for _ in range(2):
        events = client.wait(client.send("GET", f"https://{host}/"), h2.events.StreamEnded)
        assert events[-2].headers == [(b"x-a", b"1")]


def test_a_response_cut_short_does_not_look_whole(agent, host, far):
    sock = agent.connect(host)
    sock.sendall(get(host))
    with far() as origin:
        read_until(origin, b"\r\n\r\n")
        origin.sendall(b"HTTP/1.1 200 OK\r\n" + CHUNKED + b"1\r\nx\r\n")
        read_until(sock, b"x\r\n")
    with pytest.raises(ConnectionResetError):
        read_to_end(sock)


def test_a_read_is_sent_again_if_a_kept_connection_dies_but_a_write_is_not(agent, host, far):
    sock = agent.connect(host)
    sock.sendall(get(host))
    for method in (b"GET", b"POST"):
        with far() as origin:
            read_until(origin, b"\r\n\r\n")
            origin.sendall(OK)
            assert read_answer(sock).status == 200
            sock.sendall(get(host).replace(b"GET", method))
            read_until(origin, b"\r\n\r\n")
    with pytest.raises(ConnectionResetError):  # So it would be with no broker, and the client may retry.
        read_answer(sock)


def test_a_websocket_is_relayed_only_once_the_origin_agrees(agent, host, far):
    upgrade = get(host, "Connection: Upgrade\r\nUpgrade: websocket\r\n")
    sock = agent.connect(host)
    sock.sendall(upgrade + get("unlisted.example.test"))
    origin = far()
    assert read_until(origin, b"\r\n\r\n") == upgrade
    origin.sendall(OK)
    assert b'"reason":"host-not-allowed"' in read_until(sock, b"}\n")
    sock.sendall(upgrade + b"early")
    assert read_until(origin, b"\r\n\r\n") == upgrade
    origin.sendall(b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nfirst")
    read_until(sock, b"first")
    sock.sendall(b"late")
    sock.shutdown(socket.SHUT_WR)
    assert read_to_end(origin) == b"earlylate"
    origin.sendall(b"last")
    origin.close()
    assert read_to_end(sock) == b"last"


def test_large_bodies_cross_whole(agent, host, origin):
    body = os.urandom(6 << 20)
    for sent in (body, (body[at : at + 70001] for at in range(0, len(body), 70001))):
        echoed = agent.ask("PUT", f"https://{host}/echo", sent).body
        assert hashlib.sha256(echoed).digest() == hashlib.sha256(body).digest()


def test_a_side_that_does_not_read_holds_the_other_back(site, agent, host, far):
    def push(sock):
        sock.settimeout(0.5)  # A sender that is held back shows it only by making no progress for a while.
        sent = 0
        with pytest.raises(TimeoutError):
            while sent < 200 << 20:
                sent += sock.send(bytes(1 << 20))
        return sent

    sock = agent.connect(host)
    sock.sendall(get(host, f"Content-Length: {1 << 30}\r\n"))
    origin = far()
    read_until(origin, b"\r\n\r\n")
    [pid] = broker_pids(site)
    reset_peak_memory(pid)  # The worker has served other tests.
    before = peak_memory(pid)
    origin.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (1 << 30))
    sent = {origin: push(sock), sock: push(origin)}
    assert peak_memory(pid) - before < 8 << 20
    for reader, waiting in sent.items():
        reader.settimeout(30)
        while waiting > 0:
            waiting -= len(reader.recv(1 << 20))


def test_addresses_are_hosts_too(site, start):
    rules = []
    for version in (4, 6):
        address = site.world.new_address(version)
        site.world.https(new_name(), address=address, context=site.ca.server_context(address))
        rules.append({"destination": f"https://[{address}]/a" if version == 6 else f"https://{address}/a"})
    agent = start(*rules)
    assert [agent.ask("GET", rule["destination"]).status for rule in rules] == [200, 200]


def test_a_dual_stack_name_is_served_at_once_on_a_node_without_ipv6(make_lab, start, host):
    lab = make_lab(ipv6=False)
    lab.world.place(host, lab.world.new_address(6))
    origin = lab.world.https(host, address=lab.world.new_address())
    agent = start({"destination": f"https://{host}/a"}, lab=lab)
    assert agent.ask("GET", f"https://{host}/a").status == 200
    assert agent.decisions(1)[0]["destination"]["ip"] == origin.address
