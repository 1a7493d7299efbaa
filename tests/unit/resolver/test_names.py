import asyncio

import pytest
from dnslib import QTYPE, RCODE

from ebpf_egress.model.proxy import UpstreamProxy
from ebpf_egress.policy.decide.synthetic import UNKNOWN
from ebpf_egress.resolver import names, upstream, wire
from ebpf_egress.resolver.names import NodeNames
from tests.support.dns import Server, on_loop, one_address, reply_to, silence

NAME = "a.example.test"
PROXY = UpstreamProxy("http", "proxy", 3128, direct_domains=("corp.test",), direct_cidrs=("10.0.0.0/8",))


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A lookup never times out here, so whatever waited for one would run into the test's own limit."""
    monkeypatch.setattr(upstream, "LOOKUP_SECONDS", 600)
    (tmp_path / "resolv.conf").write_text("search lan.test\n")
    (tmp_path / "hosts").write_text("192.0.2.7 listed.test\n")
    files = {"resolv_conf": str(tmp_path / "resolv.conf"), "hosts": str(tmp_path / "hosts")}
    return lambda server, proxy=None: NodeNames([server.address], proxy, **files)


async def found(node, name=NAME, *usable):
    async with asyncio.timeout(30):
        return [
            address for lookup in (await node.both(name, *usable)).values() for address in lookup.addresses
        ]


def drops_aaaa(query, tcp):
    return one_address(query) if query.q.qtype == QTYPE.A else []


@on_loop
async def test_nothing_waits_for_an_aaaa_query_that_is_dropped(node, monkeypatch):
    monkeypatch.setattr(names, "AAAA_SECONDS", 0.01)
    async with Server(drops_aaaa) as server, asyncio.timeout(30):
        assert await found(node(server)) == ["203.0.113.10"]
        assert (await node(server).addresses(NAME, 6))[:3] == (wire.NOERROR, [], 0)


@on_loop
async def test_a_slow_family_is_waited_for_if_the_other_is_of_no_use(node):
    def drops_the_first_aaaa(query, tcp):
        asked = [each for each in server.queries if each.q.qtype == QTYPE.AAAA]
        return one_address(query) if len(asked) > 1 else drops_aaaa(query, tcp)

    async with Server(drops_the_first_aaaa) as server:
        assert "2001:db8::10" in await found(node(server), NAME, lambda address: ":" in address)


@on_loop
async def test_the_hosts_file_and_localhost_are_never_asked_upstream(node):
    async with Server() as server:
        assert await found(node(server), "listed.test") == ["192.0.2.7"]
        assert await found(node(server, PROXY), "app.localhost") == ["127.0.0.1", "::1"]
    assert server.queries == []


@on_loop
async def test_behind_a_proxy_a_silent_name_is_waited_for_once(node, monkeypatch):
    async with Server(silence) as server:
        behind = node(server, PROXY)
        monkeypatch.setattr(names, "PROXIED_SECONDS", 0.01)
        assert await found(behind) == list(UNKNOWN.values())
        monkeypatch.setattr(names, "PROXIED_SECONDS", 600)
        assert await found(behind) == list(UNKNOWN.values())


@on_loop
async def test_behind_a_proxy_only_a_name_that_it_could_resolve_is_left_to_it(node, monkeypatch):
    monkeypatch.setattr(names, "PROXIED_SECONDS", 600)
    async with Server(lambda query, tcp: [reply_to(query, rcode=RCODE.NXDOMAIN)]) as server:
        behind = node(server, PROXY)
        assert await found(behind) == await found(behind, "wiki.lan.test") == list(UNKNOWN.values())
        assert await found(behind, "git.corp.test") == await found(behind, f"{NAME}.lan.test") == []


@on_loop
async def test_a_name_with_an_address_in_no_proxy_has_no_other(node, monkeypatch):
    def mixed(query, tcp):
        zone = f"{NAME} 60 A 10.0.0.1\n{NAME} 60 A 203.0.113.10"
        return [reply_to(query, zone)] if query.q.qtype == QTYPE.A else one_address(query)

    monkeypatch.setattr(names, "PROXIED_SECONDS", 600)
    monkeypatch.setattr(names, "OTHER_FAMILY_SECONDS", 600)
    async with Server(mixed) as server:
        assert await found(node(server, PROXY)) == ["10.0.0.1"]


@on_loop
async def test_an_srv_target_is_given_without_compression(node):
    service = f"_db._tcp.{NAME}"
    async with Server(lambda query, tcp: [reply_to(query, f"{service} 60 SRV 1 2 80 s.{NAME}.")]) as server:
        lookup = await node(server).addresses(service, wire.SRV)
    assert lookup.records == (b"\0\1\0\2\0\x50\1s\1a\7example\4test\0",)
