import asyncio

import pytest
from dnslib import EDNS0, RCODE, DNSRecord, EDNSOption

from ebpf_egress.resolver import backlog, service, upstream
from ebpf_egress.resolver.upstream import UpstreamDns
from tests.support.dns import (
    Sandbox,
    Server,
    addresses_in,
    descriptors,
    framed,
    on_loop,
    one_address,
    read_framed,
    reply_to,
    served,
    silence,
    until,
)

NAME = "api.example.test"


@on_loop
async def test_a_name_in_reach_is_admitted_and_answered():
    async with served() as (sandbox, _):
        assert addresses_in(await sandbox.ask(NAME)) == ["203.0.113.10"]
        assert addresses_in(await sandbox.ask(NAME, "AAAA")) == ["2001:db8::10"]
        assert sandbox.policy.admitted == [(NAME, ["203.0.113.10"]), (NAME, ["2001:db8::10"])]


@on_loop
async def test_a_name_out_of_reach_is_never_forwarded_and_is_judged_every_time():
    async with served() as (sandbox, server):
        for type_ in ("A", "A", "MX"):
            assert (await sandbox.ask("portal.test", type_)).header.rcode == RCODE.NXDOMAIN
        assert sandbox.policy.asked == ["portal.test"] * 3
        assert server.queries == []


@pytest.mark.parametrize("type_", ["HTTPS", "SVCB", "PTR", "MX", "ANY", "CNAME"])
@on_loop
async def test_other_types_get_an_empty_answer_and_are_never_forwarded(type_):
    async with served() as (sandbox, server):
        answer = await sandbox.ask(NAME, type_)
        assert (answer.header.rcode, answer.rr, server.queries) == (RCODE.NOERROR, [], [])


@on_loop
async def test_only_the_name_and_type_reach_the_upstream():
    async with served() as (sandbox, server):
        query = DNSRecord.question("aPi.ExAmPlE.test")
        query.header.cd = query.header.z = 1
        query.add_ar(EDNS0(udp_len=4000, flags="do", opts=[EDNSOption(65001, b"smuggled")]))
        sandbox.client.send(query.pack() + b"trailing")
        answer = await sandbox.receive()
        assert (answer.header.id, str(answer.q.qname)) == (query.header.id, "aPi.ExAmPlE.test.")
        expected = DNSRecord.question(NAME)
        expected.add_ar(EDNS0(udp_len=1232))
        assert [sent.pack()[2:] for sent in server.queries] == [expected.pack()[2:]]


@on_loop
async def test_a_name_with_odd_bytes_is_not_forwarded_even_under_a_wildcard():
    async with served() as (sandbox, server):
        assert (await sandbox.ask([b"a.b c", b"example", b"test"])).header.rcode == RCODE.NXDOMAIN
        assert (sandbox.policy.asked, server.queries) == (["a\\046b\\032c.example.test"], [])


@pytest.mark.parametrize(
    ("admitted", "rcode"), [(None, RCODE.SERVFAIL), ([], RCODE.NOERROR)], ids=["no grant", "guarded"]
)
@on_loop
async def test_an_address_that_is_not_admitted_is_not_told(admitted, rcode):
    async with served() as (sandbox, _):
        sandbox.policy.guard = lambda _: admitted
        answer = await sandbox.ask(NAME)
        assert (answer.header.rcode, answer.rr) == (rcode, [])
        sandbox.policy.guard = list
        assert addresses_in(await sandbox.ask(NAME)) == ["203.0.113.10"]


@on_loop
async def test_an_answer_is_repeated_until_the_epoch_changes():
    async with served() as (sandbox, server):
        for id_ in range(5):
            query = DNSRecord.question(NAME)
            query.header.id = id_
            sandbox.client.send(query.pack())
            answer = await sandbox.receive()
            assert (answer.header.id, addresses_in(answer)) == (id_, ["203.0.113.10"])
        assert (sandbox.policy.verified, len(sandbox.policy.asked), len(sandbox.policy.admitted)) == (5, 1, 1)
        sandbox.policy.epoch += 1
        await sandbox.ask(NAME)
        assert (len(sandbox.policy.asked), len(sandbox.policy.admitted), len(server.queries)) == (2, 2, 1)


@on_loop
async def test_an_answer_judged_in_an_earlier_epoch_is_not_repeated():
    def narrow_meanwhile(query, tcp):
        sandbox.policy.epoch += 1
        return [reply_to(query)]

    async with served(narrow_meanwhile) as (sandbox, _):
        await sandbox.ask(NAME)
        await sandbox.ask(NAME)
        assert sandbox.policy.asked == [NAME, NAME]


@on_loop
async def test_a_repeated_answer_never_outlasts_the_upstream_ttl(monkeypatch):
    now = 1000.0
    monkeypatch.setattr(service, "clock", lambda: now)
    monkeypatch.setattr(upstream, "clock", lambda: now)
    async with served() as (sandbox, server):
        for now in range(1000, 1060):
            assert now + (await sandbox.ask(NAME)).a.ttl <= 1060
        assert len(server.queries) == 1
        now = 1060
        await sandbox.ask(NAME)
        assert len(server.queries) == 2


@on_loop
async def test_a_second_sandbox_shares_the_lookup_but_not_the_admission():
    async with Server() as server:
        shared = UpstreamDns([server.address])
        with Sandbox(shared) as first, Sandbox(shared) as second:
            await first.ask(NAME)
            await second.ask(NAME)
            assert (len(server.queries), second.policy.admitted) == (1, [(NAME, ["203.0.113.10"])])


@on_loop
async def test_an_outsider_gets_nothing_even_from_the_cache():
    async with served() as (sandbox, _):
        await sandbox.ask(NAME)
        sandbox.policy.verifies = False
        sandbox.send(NAME)
        await until(lambda: sandbox.policy.verified >= 2)
        sandbox.policy.verifies = True
        assert str((await sandbox.ask("next.example.test")).q.qname) == "next.example.test."


@on_loop
async def test_a_big_answer_is_truncated_over_udp_and_whole_over_tcp():
    many = [f"203.0.113.{n}" for n in range(1, 101)]

    def script(query, tcp):
        return [
            reply_to(query, "\n".join(f"{NAME}. 60 A {a}" for a in many)) if tcp else reply_to(query, tc=1)
        ]

    async with served(script) as (sandbox, _):
        assert (await sandbox.ask(NAME)).header.tc
        reader, writer = await sandbox.connect()
        writer.write(framed(DNSRecord.question(NAME).pack()))
        answer = await read_framed(reader)
        assert (answer.header.tc, addresses_in(answer)) == (0, many)
        writer.close()


@on_loop
async def test_queries_over_tcp_may_be_pipelined_split_and_half_closed():
    async with served() as (sandbox, _):
        reader, writer = await sandbox.connect()
        for byte in b"".join(framed(DNSRecord.question(NAME, type_).pack()) for type_ in ("A", "AAAA")):
            writer.write(bytes([byte]))
            await asyncio.sleep(0)
        writer.write_eof()
        assert addresses_in(await read_framed(reader)) == ["203.0.113.10"]
        assert addresses_in(await read_framed(reader)) == ["2001:db8::10"]
        assert await reader.read() == b""
        writer.close()


@pytest.mark.parametrize("sent", [b"", b"\x00", b"\x00\x20half", b"\xff\xff", b"\x00\x00"])
@on_loop
async def test_an_idle_or_senseless_connection_is_closed(sent, monkeypatch):
    monkeypatch.setattr(service, "IDLE_SECONDS", 0.05)
    async with served() as (sandbox, _):
        reader, writer = await sandbox.connect()
        writer.write(sent)
        assert await reader.read() == b""
        writer.close()


@on_loop
async def test_a_connection_past_the_limit_is_closed_and_the_others_live(monkeypatch):
    monkeypatch.setattr(service, "MAX_CONNECTIONS", 2)
    async with served() as (sandbox, _):
        connections = [await sandbox.connect() for _ in range(3)]
        assert await connections[2][0].read() == b""
        connections[0][1].write(framed(DNSRecord.question(NAME).pack()))
        assert addresses_in(await read_framed(connections[0][0])) == ["203.0.113.10"]
        for _, writer in connections:
            writer.close()


@pytest.mark.parametrize("crowded", [False, True])
@on_loop
async def test_slow_lookups_meet_a_limit_that_spares_the_neighbour(crowded, monkeypatch):
    monkeypatch.setattr(upstream, "LOOKUP_SECONDS", 60)
    monkeypatch.setattr(upstream, "CROWDED_LOOKUPS", 2 if crowded else 1000)
    monkeypatch.setattr(service, "MAX_WAITING", 20)
    monkeypatch.setattr(service, "ROOM_SECONDS", 0.05)
    limit = service.MAX_WAITING_WHEN_CROWDED if crowded else 20
    async with Server(
        lambda query, tcp: [] if "slow" in str(query.q.qname) else one_address(query)
    ) as server:
        shared = UpstreamDns([server.address])
        with Sandbox(shared) as noisy, Sandbox(shared) as quiet:
            for n in range(limit + 1):
                noisy.send(f"slow{n}.example.test")
            refused = await noisy.receive()
            assert (str(refused.q.qname), refused.header.rcode) == (
                f"slow{limit}.example.test.",
                RCODE.SERVFAIL,
            )
            assert addresses_in(await quiet.ask(NAME)) == ["203.0.113.10"]


@pytest.mark.parametrize(("name", "most"), [(NAME, 4 * service.BATCH), ("portal.test", 5)])
@on_loop
async def test_a_neighbour_is_served_before_a_backlog_is_cleared(name, most):
    async with Server() as server:
        shared = UpstreamDns([server.address])
        with Sandbox(shared) as noisy, Sandbox(shared) as quiet:
            await noisy.ask(NAME)
            for _ in range(250):
                noisy.send(name)
            await quiet.ask(NAME)
            assert noisy.policy.verified <= most


@on_loop
async def test_queries_that_waited_for_one_lookup_are_answered_one_to_a_turn():
    loop, turn, turns_used = asyncio.get_running_loop(), 0, []

    def count_turns():
        nonlocal turn
        turn += 1
        if len(turns_used) < 50:
            loop.call_soon(count_turns)

    async with served(silence) as (sandbox, server):
        sandbox.policy.guard = lambda addresses: turns_used.append(turn) or addresses
        for _ in range(50):
            sandbox.send(NAME)
        await until(lambda: len(sandbox.policy.asked) >= 50 and server.queries)
        count_turns()
        server.udp.sendto(one_address(server.queries[0])[0], server.peers[0])
        assert [len((await sandbox.receive()).rr) for _ in range(50)] == [1] * 50
        assert len(set(turns_used)) == 50


@on_loop
async def test_a_sandbox_past_its_share_of_the_loop_waits_and_is_then_served(monkeypatch):
    monkeypatch.setattr(service, "BURST_SECONDS", 0)
    monkeypatch.setattr(service, "PAUSE_SECONDS", 0.2)
    monkeypatch.setattr(service, "LOOP_SHARE", 0.001)
    monkeypatch.setattr(service, "clock", lambda: 1000.0)
    async with served() as (sandbox, _):
        loop = asyncio.get_running_loop()
        started = loop.time()
        await sandbox.ask("one.test")
        await sandbox.ask("two.test")
        assert loop.time() - started >= 0.19


@pytest.fixture
def endless_pauses(monkeypatch):
    """Stop the resolver's clock, let a pause last for good, and make a queue that 200 queries overflow."""
    monkeypatch.setattr(service, "clock", lambda: 1000.0)
    monkeypatch.setattr(service, "PAUSE_SECONDS", 3600)
    monkeypatch.setattr(service, "QUEUE_BYTES", 32 << 10)


@pytest.mark.parametrize(
    "name", [NAME, "n{}.example.test", "n{}.portal.test"], ids=["cached", "new", "denied"]
)
@pytest.mark.usefixtures("endless_pauses")
@on_loop
async def test_a_queue_that_filled_while_the_loop_stood_still_is_read_with_no_pause(name):
    async with served() as (sandbox, _):
        await sandbox.ask(NAME)
        for n in range(400):
            sandbox.send(name.format(n))
        assert RCODE.SERVFAIL not in [(await sandbox.receive()).header.rcode for _ in range(70)]


@pytest.mark.usefixtures("endless_pauses")
@on_loop
async def test_a_flood_is_paused_and_a_neighbour_is_not(monkeypatch):
    monkeypatch.setattr(backlog, "FLOOD_RATE", 0)
    async with served() as (noisy, _), served() as (quiet, _):
        for _ in range(400):
            noisy.send("portal.test")
        for _ in range(10):
            await quiet.ask(NAME)
        assert noisy.policy.verified == 1


@pytest.mark.usefixtures("endless_pauses")
@on_loop
async def test_an_overloaded_queue_is_refused_but_for_repeats(monkeypatch):
    async with served() as (sandbox, _):
        await sandbox.ask(NAME)
        monkeypatch.setattr(backlog, "OVERLOAD_SECONDS", -1)
        for name in ["one.test", "two.test", NAME]:
            sandbox.send(name)
        answers = [await sandbox.receive() for _ in range(3)]
        assert [(str(answer.q.qname), answer.header.rcode, len(answer.rr)) for answer in answers] == [
            ("one.test.", RCODE.NXDOMAIN, 0),
            ("two.test.", RCODE.SERVFAIL, 0),
            (f"{NAME}.", RCODE.NOERROR, 1),
        ]


@on_loop
async def test_a_backlog_waits_for_a_lookup_under_way_instead_of_failing_at_the_limit(monkeypatch):
    monkeypatch.setattr(service, "MAX_WAITING", 20)
    monkeypatch.setattr(service, "ROOM_SECONDS", 60)
    async with served(silence) as (sandbox, server):
        for _ in range(50):
            sandbox.send(NAME)
        await until(lambda: server.queries)
        for _ in range(100):  # These are turns enough to read every query.
            await asyncio.sleep(0)
        server.udp.sendto(one_address(server.queries[0])[0], server.peers[0])
        assert [len((await sandbox.receive()).rr) for _ in range(50)] == [1] * 50


@on_loop
async def test_accepting_waits_for_room_only_for_a_while(monkeypatch):
    monkeypatch.setattr(service, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(service, "clock", lambda: 1000.0)
    async with served() as (sandbox, _):
        assert sandbox.resolver.accept_pause() == 0
        _, writer = await sandbox.connect()
        waited = sum(sandbox.resolver.accept_pause() for _ in range(1000))
        assert waited == pytest.approx(service.ROOM_SECONDS, abs=2 * service.PAUSE_SECONDS)
        writer.close()


@on_loop
async def test_close_frees_every_socket_with_work_under_way():
    async with Server(silence) as server:
        before = descriptors()
        with Sandbox(UpstreamDns([server.address])) as sandbox:
            reader, writer = await sandbox.connect()
            writer.write(framed(DNSRecord.question(NAME).pack()))
            await until(lambda: server.queries)
        assert await reader.read() == b""
        writer.close()
        await writer.wait_closed()
        assert descriptors() == before + 1  # The lookup is the whole node's, and goes on.
