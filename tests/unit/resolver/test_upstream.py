import asyncio

import pytest
from dnslib import RCODE, DNSRecord

from ebpf_egress.errors import InvalidInput
from ebpf_egress.resolver import upstream
from ebpf_egress.resolver.upstream import UpstreamDns
from ebpf_egress.resolver.wire import NOERROR, NXDOMAIN, SERVFAIL
from tests.support.dns import Server, descriptors, on_loop, one_address, reply_to, silence, until

NAME = "api.example.test"
SOA = "example.test. 60 SOA ns.example.test. root.example.test. 1 1 1 1 20"


async def look_up(*servers):
    return await UpstreamDns([server.address for server in servers]).addresses(NAME, 4)


@pytest.fixture
def no_retries(monkeypatch):
    """A busy machine must not add to the queries that a test counts."""
    monkeypatch.setattr(upstream, "RETRY_SECONDS", 60)
    monkeypatch.setattr(upstream, "LOOKUP_SECONDS", 60)


@on_loop
async def test_lookups_at_once_share_one_query_and_survive_a_caller_that_leaves(no_retries):
    async with Server() as server:
        node = UpstreamDns([server.address])
        callers = [asyncio.create_task(node.addresses(NAME, 4)) for _ in range(50)]
        await asyncio.sleep(0)
        callers[0].cancel()
        assert {tuple(found.addresses) for found in await asyncio.gather(*callers[1:])} == {("203.0.113.10",)}
        assert len(server.queries) == 1


@pytest.mark.parametrize(
    ("script", "rcode", "queries"),
    [
        (one_address, NOERROR, 1),
        (lambda query, tcp: one_address(query, ttl=0), NOERROR, 2),
        (lambda query, tcp: [reply_to(query, authority=SOA)], NOERROR, 1),
        (lambda query, tcp: [reply_to(query, authority=SOA, rcode=RCODE.NXDOMAIN)], NXDOMAIN, 1),
        (lambda query, tcp: [reply_to(query, rcode=RCODE.NXDOMAIN)], NXDOMAIN, 2),
        (lambda query, tcp: [reply_to(query, rcode=RCODE.SERVFAIL)], SERVFAIL, 2),
    ],
    ids=["address", "ttl 0", "empty", "no such name", "no such name, no SOA", "failure"],
)
@on_loop
async def test_what_is_cached(script, rcode, queries, no_retries):
    async with Server(script) as server:
        node = UpstreamDns([server.address])
        assert [(await node.addresses(NAME, 4)).rcode for _ in range(2)] == [rcode, rcode]
        assert len(server.queries) == queries


@on_loop
async def test_ids_and_ports_vary():
    async with Server() as server:
        node = UpstreamDns([server.address])
        for n in range(40):
            await node.addresses(f"n{n}.example.test", 4)
        for numbers in ([query.header.id for query in server.queries], [port for _, port in server.peers]):
            assert len(set(numbers)) > 30
            assert numbers != sorted(numbers)


@pytest.mark.parametrize(
    "script",
    [
        lambda query, tcp: [reply_to(query, rcode=RCODE.SERVFAIL)],
        lambda query, tcp: [reply_to(query, rcode=RCODE.REFUSED)],
        lambda query, tcp: [one_address(query)[0][:-2]],
        lambda query, tcp: [] if tcp else [reply_to(query, tc=1)],
        lambda query, tcp: [reply_to(query, tc=1)],
        lambda query, tcp: [b"noise"] * 20,
    ],
    ids=["failure", "refusal", "malformed", "TCP closes", "truncated over TCP", "noise"],
)
@on_loop
async def test_a_failing_server_gives_way_to_the_next_without_a_wait(script, no_retries):
    async with Server(script) as bad, Server() as good:
        assert (await look_up(bad, good)).addresses == ["203.0.113.10"]
        assert (await look_up(bad)).rcode == SERVFAIL


@on_loop
async def test_a_silent_server_is_tried_last_for_a_while(monkeypatch):
    async with Server(silence) as dead, Server() as good:
        node = UpstreamDns([dead.address, good.address])
        monkeypatch.setattr(upstream, "RETRY_SECONDS", 0.05)
        assert (await node.addresses(NAME, 4)).addresses == ["203.0.113.10"]
        monkeypatch.setattr(upstream, "RETRY_SECONDS", 60)
        assert (await node.addresses("next.example.test", 4)).addresses == ["203.0.113.10"]
        assert set(dead.names) == {NAME + "."}


@on_loop
async def test_a_lost_datagram_is_sent_again(monkeypatch):
    monkeypatch.setattr(upstream, "RETRY_SECONDS", 0.05)
    async with Server(lambda query, tcp: one_address(query) if len(server.queries) > 1 else []) as server:
        assert (await look_up(server)).addresses == ["203.0.113.10"]


@on_loop
async def test_silence_ends_in_servfail_and_leaves_no_socket(monkeypatch):
    monkeypatch.setattr(upstream, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(upstream, "LOOKUP_SECONDS", 0.1)
    async with Server(silence) as server:
        before = descriptors()
        assert await look_up(server) == (SERVFAIL, [], 0, ())
        await until(lambda: descriptors() == before)


@on_loop
async def test_forged_replies_ahead_of_the_real_one_are_ignored():
    def script(query, tcp):
        other = DNSRecord.question("other.example.test")
        other.header.id = query.header.id
        forged = f"{NAME}. 60 A 203.0.113.66"
        return [reply_to(query, forged, id=query.header.id ^ 1), reply_to(other, forged), *one_address(query)]

    async with Server(script) as server:
        assert (await look_up(server)).addresses == ["203.0.113.10"]


@on_loop
async def test_a_reply_from_another_port_is_not_heard():
    def script(query, tcp):
        outsider.udp.sendto(reply_to(query, f"{NAME}. 60 A 203.0.113.66"), server.peers[-1])
        return one_address(query)

    async with Server(script) as server, Server() as outsider:
        assert (await look_up(server)).addresses == ["203.0.113.10"]


@on_loop
async def test_a_server_without_edns_is_asked_again_plainly():
    def script(query, tcp):
        return [reply_to(query, rcode=RCODE.FORMERR)] if query.ar else one_address(query)

    async with Server(script) as server:
        assert (await look_up(server)).addresses == ["203.0.113.10"]


@on_loop
async def test_a_chain_that_the_server_leaves_unfinished_is_followed():
    def script(query, tcp):
        return (
            [reply_to(query, f"{NAME}. 7 CNAME cdn.test.")] if query.q.qname == NAME else one_address(query)
        )

    async with Server(script) as server:
        assert await look_up(server) == (NOERROR, ["203.0.113.10"], 7, ())


@on_loop
async def test_an_endless_chain_is_given_up(no_retries):
    async with Server(lambda q, tcp: [reply_to(q, f"{q.q.qname} 60 CNAME x.{q.q.qname}")]) as server:
        assert (await look_up(server)).rcode == SERVFAIL
        assert len(server.queries) == 17


@pytest.mark.parametrize("text", ["192.0.2.1", " 192.0.2.1:5353", "2001:db8::1", "[2001:db8::1]:53", "[::1]"])
def test_server_spellings(text):
    assert not UpstreamDns([text]).crowded


@pytest.mark.parametrize("text", ["dns.test", "192.0.2", "192.0.2.1:0", "192.0.2.1:70000", "[::1]:x", ""])
def test_a_bad_server_is_named(text):
    with pytest.raises(InvalidInput, match=r"upstream_dns: .* is not an address"):
        UpstreamDns([text])
