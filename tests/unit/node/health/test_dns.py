import asyncio

import pytest
from dnslib import RCODE

from ebpf_egress.node.health import dns
from ebpf_egress.node.health.dns import PROBE_DOMAIN, DnsCheck
from ebpf_egress.resolver import upstream
from ebpf_egress.resolver.upstream import UpstreamDns
from tests.support.dns import Server, on_loop, one_address, reply_to, silence, until


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not make a server look silent."""
    monkeypatch.setattr(dns, "REPEAT_SECONDS", 0)
    for module, name in (dns, "ATTEMPT_SECONDS"), (upstream, "RETRY_SECONDS"), (upstream, "LOOKUP_SECONDS"):
        monkeypatch.setattr(module, name, 60)


def failure(query, tcp):
    return [reply_to(query, rcode=RCODE.SERVFAIL)]


def failing_for(*parts):
    return lambda q, tcp: failure(q, tcp) if any(part in str(q.q.qname) for part in parts) else one_address(q)


def watched(*servers):
    node = UpstreamDns([server.address for server in servers])
    return node, DnsCheck(node)


async def levels(check):
    """Let the probes that are due run to their end, and give the level of each finding."""
    before = asyncio.all_tasks()
    check.start_due_probes()
    started = asyncio.all_tasks() - before
    await until(lambda: all(probe.done() for probe in started))
    return [finding.level for finding in check.findings()]


@on_loop
async def test_a_server_that_answers_lookups_is_not_probed():
    async with Server() as server, Server() as spare:
        node, check = watched(server, spare)
        assert await levels(check) == []
        await node.addresses("a.test", 4)
        assert await levels(check) == []
        assert (server.names, spare.names) == (["a.test."], [])


@pytest.mark.parametrize(("script", "cause"), [(silence, "does not answer"), (failure, "only with errors")])
@on_loop
async def test_a_failed_lookup_finds_the_outage_and_a_probe_its_end(script, cause, monkeypatch):
    async with Server(script) as server:
        node, check = watched(server)
        with monkeypatch.context() as hurried:
            if script is silence:
                hurried.setattr(upstream, "LOOKUP_SECONDS", 0.01)
                hurried.setattr(dns, "ATTEMPT_SECONDS", 0.01)
            await node.addresses("private.example.test", 4)
            assert [await levels(check) for _ in range(3)] == [["fail"]] * 3
        (finding,) = check.findings()
        assert server.address in finding.cause and cause in finding.cause
        server.script = one_address
        assert await levels(check) == []
        assert all(name.endswith(f".{PROBE_DOMAIN}.") and "private" not in name for name in server.names[1:])


@on_loop
async def test_an_idle_node_notices_a_closed_port(monkeypatch):
    async with Server() as server:
        _, check = watched(server)
        server.udp.abort()
        await until(lambda: server.udp.get_extra_info("socket").fileno() < 0)
        assert await levels(check) == []
        monkeypatch.setattr(dns, "IDLE_SECONDS", 0)
        assert await levels(check) == ["fail"]
        assert "Connection refused" in next(check.findings()).cause


@on_loop
async def test_broken_domains_never_make_the_node_unhealthy():
    async with Server(failing_for("broken")) as server:
        node, check = watched(server)
        for number in range(20):
            await node.addresses(f"n{number}.broken.test", 4)
        assert await levels(check) == []
        for number in range(20):
            await node.addresses(f"broken{number}.test", 4)
        assert await levels(check) == ["warn"]
        await node.addresses("a.test", 4)
        assert await levels(check) == []


@on_loop
async def test_one_failing_server_of_two_is_a_warning():
    async with Server(failure) as bad, Server() as good:
        node, check = watched(bad, good)
        await node.addresses("a.test", 4)
        assert await levels(check) == ["warn"]
        assert bad.address in next(check.findings()).cause


@on_loop
async def test_a_server_for_internal_names_is_believed_once_it_has_answered_one():
    async with Server(failing_for(PROBE_DOMAIN, "broken")) as server:
        node, check = watched(server)
        await check.probe_all()
        await node.addresses("a.test", 4)
        assert await levels(check) == []
        await node.addresses("broken.test", 4)
        assert [await levels(check) for _ in range(2)] == [[], []]
