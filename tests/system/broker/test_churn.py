"""Clients and origins that stop, or talk nonsense, at any point leave nothing behind in the worker."""

import contextlib
import os
import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import h2.connection
import hyperframe.frame

from ebpf_egress.lab import wait_for
from tests.support.client_hellos import openssl_hello
from tests.system.broker.helpers import WRITES, broker_pids, new_name

ROUNDS = 250
CHUNKS = b"Transfer-Encoding: chunked\r\n\r\n" + b"4000\r\n%b\r\n" % (b"a " * 8192) * 3 + b"0\r\nA: b\r\n\r\n"
RESPONSES = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n" + CHUNKS,
    b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nframes",
    b"HTTP/1.0 200 OK\r\nContent-Type: application/zip\r\n\r\n" + bytes(400_000),
]


def http1_requests(host):
    head = b"%b HTTP/1.1\r\nHost: " + host.encode() + b"\r\n"
    return [
        head % b"GET /a" + b"\r\n",
        head % b"GET /denied" + b"\r\n",
        head % b"PUT /a" + CHUNKS,
        head % b"PUT /held" + b"Expect: 100-continue\r\n" + CHUNKS,
        head % b"PUT /a" + b"Content-Length: 400000\r\n\r\n" + bytes(400_000),
        head % b"GET /a" + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\nframes",
    ]


def http2_requests(rng, scheme, host):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    for stream in range(1, 12, 2):
        path = rng.choice(["/a", "/held", "/denied"])
        client.send_headers(
            stream, [(":method", "PUT"), (":scheme", scheme), (":authority", host), (":path", path)]
        )
        client.send_data(stream, b"a " * rng.randrange(4000))
        rng.choice([client.end_stream, client.end_stream, client.reset_stream, str])(stream)
    return client.data_to_send()


def http2_responses(rng):
    frames = [hyperframe.frame.SettingsFrame(0)]
    for stream in range(1, 2 * rng.randrange(4), 2):
        frames += [hyperframe.frame.HeadersFrame(stream, b"\x88", flags=["END_HEADERS"])]
        frames += [hyperframe.frame.DataFrame(stream, b"ok", flags=rng.choice([[], ["END_STREAM"]]))]
        frames += rng.choice(
            [[], [hyperframe.frame.RstStreamFrame(stream)], [hyperframe.frame.GoAwayFrame(0, stream)]]
        )
    return b"".join(frame.serialize() for frame in frames)


def misbehave(rng, sock, data):
    """Send the data whole, cut short or damaged; perhaps read; and close or reset."""
    at = rng.randrange(min(len(data), rng.choice([200, len(data)])))
    data = rng.choice([data, data, data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :]])
    sock.settimeout(0.03)
    with contextlib.suppress(OSError):
        sock.sendall(data)
        if rng.random() < 0.3:
            socket.socket.shutdown(sock, socket.SHUT_WR)
        for _ in range(rng.randrange(4)):
            sock.recv(65536)
    if rng.random() < 0.5:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def test_churn_raises_no_error_and_leaks_nothing(site, start, host, origin):
    rng, wild, tunnel = random.Random(7), new_name(), new_name()

    def serve(sock, connection):
        is_http2 = sock.recv(65536).startswith(b"PRI")
        time.sleep(rng.choice([0, 0.01]))  # Some origins are slow to answer.
        misbehave(rng, sock, http2_responses(rng) if is_http2 else rng.choice(RESPONSES))

    address = site.world.tcp(wild, 80, handler=serve).address
    site.world.tls(wild, handler=serve)
    site.world.place(tunnel, address)
    rules = [{"destination": tunnel}, {"destination": f"https://{host}/a"}]
    for path, payload in (("a", "any"), ("held", "clean")):
        rules += [
            {
                "destination": [f"http://{wild}/{path}", f"https://{wild}/{path}"],
                "payload_class": payload,
                **WRITES,
            }
        ]
    agent = start(
        *rules, payload_classes={"clean": {"forbid": ["secrets"]}}, budget={"bytes_out": "unlimited"}
    )
    assert agent.ask("GET", f"https://{host}/a").status == 200
    [pid] = broker_pids(site)

    def sockets():
        with contextlib.suppress(FileNotFoundError):
            return sum(os.readlink(entry).startswith("socket") for entry in os.scandir(f"/proc/{pid}/fd"))
        return 1 << 30

    before = wait_for(lambda: (count := sockets()) < 1 << 30 and count)
    with ThreadPoolExecutor(8) as clients:
        for _ in range(ROUNDS):
            pipeline = b"".join(rng.choices(http1_requests(wild), k=2))
            sock, data = rng.choice(
                [
                    lambda data: (agent.connect(wild), data),
                    lambda data: (agent.tls(wild), data),
                    lambda data: (agent.connect(wild), http2_requests(rng, "http", wild)),
                    lambda data: (agent.tls(wild, alpn="h2"), http2_requests(rng, "https", wild)),
                    lambda data: (agent.connect(wild, 443), openssl_hello(rng.choice([tunnel, wild])) + data),
                ]
            )(pipeline)
            clients.submit(misbehave, random.Random(rng.random()), sock, data)
            time.sleep(0.004)  # This paces the clients, so that few sockets wait for a thread.
    wait_for(lambda: sockets() <= before, "the worker to let go of its sockets", 60)
    assert agent.ask("GET", f"https://{host}/a").status == 200
    assert (broker_pids(site), site.daemon_log.read_text().count("Traceback")) == ([pid], 0)
