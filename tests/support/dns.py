"""A scripted upstream server, a recording DNS policy and a client, all on the loopback address."""

import asyncio
import contextlib
import functools
import os
import socket

import uvloop
from dnslib import QTYPE, RR, DNSRecord

from ebpf_egress.resolver import service
from ebpf_egress.resolver.service import NameVerdict, Resolver
from ebpf_egress.resolver.upstream import UpstreamDns


def on_loop(test):
    """Run an async test on the daemon's kind of loop, and fail it if a callback or task raised."""

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        errors = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
            await test(*args, **kwargs)

        uvloop.run(main())
        assert errors == []

    return wrapper


async def until(condition):
    """Let the loop run until the condition holds, for at most 20 s."""
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def reply_to(query, zone="", authority="", **flags):
    reply = query.reply()
    reply.add_answer(*RR.fromZone(zone))
    reply.add_auth(*RR.fromZone(authority))
    for flag, value in flags.items():
        setattr(reply.header, flag, value)
    return bytes(reply.pack())


def one_address(query, tcp=False, ttl=60):
    data = "A 203.0.113.10" if query.q.qtype == QTYPE.A else "AAAA 2001:db8::10"
    return [reply_to(query, f"{query.q.qname} {ttl} {data}")]


def silence(query, tcp):
    return []


def addresses_in(answer):
    return [str(record.rdata) for record in answer.rr]


def bound_pair():
    """UDP and TCP sockets on one free port."""
    for _ in range(20):
        tcp = socket.create_server(("127.0.0.1", 0))
        udp = socket.socket(type=socket.SOCK_DGRAM)
        try:
            udp.bind(tcp.getsockname())
        except OSError:
            tcp.close()
            udp.close()
        else:
            return udp, tcp
    raise AssertionError("no free port")


class Server(asyncio.DatagramProtocol):
    """`script(query, tcp)` gives the messages to send back."""

    def __init__(self, script=one_address):
        self.script = script
        self.queries = []
        self.peers = []

    async def __aenter__(self):
        udp, tcp = bound_pair()
        self.address = f"127.0.0.1:{udp.getsockname()[1]}"
        self.udp, _ = await asyncio.get_running_loop().create_datagram_endpoint(lambda: self, sock=udp)
        self.tcp = await asyncio.start_server(self.converse, sock=tcp)
        return self

    async def __aexit__(self, *_):
        self.udp.close()
        self.tcp.close()

    @property
    def names(self):
        return [str(query.q.qname) for query in self.queries]

    def datagram_received(self, data, peer):
        self.queries.append(DNSRecord.parse(data))
        self.peers.append(peer)
        for message in self.script(self.queries[-1], False):
            self.udp.sendto(message, peer)

    async def converse(self, reader, writer):
        query = DNSRecord.parse(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))
        for message in self.script(query, True):
            writer.write(framed(message))
        writer.close()


def framed(message):
    return len(message).to_bytes(2) + bytes(message)


class DnsPolicy:
    """Reaches the names under example.test."""

    def __init__(self):
        self.epoch = 0
        self.stalled = False
        self.verifies = True
        self.verified = 0
        self.asked = []
        self.admitted = []
        self.failures = []
        self.guard = list

    def verify_source(self, peer, query):
        self.verified += 1
        return self.verifies

    def last_sender(self):
        return None

    def ask(self, name, sender):
        self.asked.append(name)
        return NameVerdict.ANSWER if name.endswith(".example.test") else NameVerdict.NXDOMAIN

    ask_service = ask

    def failed(self, name, sender):
        self.failures.append(name)

    def admit(self, name, addresses, ttl, sender):
        self.admitted.append((name, addresses))
        return self.guard(addresses)


class Sandbox:
    def __init__(self, upstream):
        self.policy = DnsPolicy()
        self.resolver = Resolver(upstream, self.policy)
        listener = socket.socket(type=socket.SOCK_DGRAM)
        listener.bind(("127.0.0.1", 0))
        self.client = socket.socket(type=socket.SOCK_DGRAM)
        self.client.connect(listener.getsockname())
        self.client.setblocking(False)
        self.resolver.serve_datagrams(listener)
        # Only root may force a queue's size, and a test must find the same one without root.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, service.QUEUE_BYTES)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.resolver.close()
        self.client.close()

    def send(self, name, type_="A"):
        self.client.send(DNSRecord.question(name, type_).pack())

    async def receive(self):
        async with asyncio.timeout(20):
            return DNSRecord.parse(await asyncio.get_running_loop().sock_recv(self.client, 65535))

    async def ask(self, name, type_="A"):
        self.send(name, type_)
        return await self.receive()

    async def connect(self):
        ours, theirs = socket.socketpair()
        self.resolver.serve_connection(theirs, None)
        return await asyncio.open_connection(sock=ours)


async def read_framed(reader):
    return DNSRecord.parse(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))


@contextlib.asynccontextmanager
async def served(script=one_address):
    async with Server(script) as server:
        with Sandbox(UpstreamDns([server.address])) as sandbox:
            yield sandbox, server
