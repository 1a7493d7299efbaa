"""Real DNS clients go through the whole product, and the far side shows what they sent."""

import itertools
from pathlib import Path

import pytest
from dnslib import DNSRecord

from tests.support.contracts import allow, contract_flags
from tests.support.dns import reply_to
from tests.support.sandboxes import InCgroup, Launched

DB = "tcp://db.example.test:7"
ANY = "tcp://*.example.test:7"


@pytest.fixture
def musl(lab):
    program = lab.dir / "lookup"
    lab.run("musl-gcc", "-static", "-o", program, Path(__file__).with_name("lookup.c"), check=True)
    return program


def run(lab, policy, *command):
    return lab.egress("run", "--user", "nobody", *policy, "--", *command)


def test_a_connect_straight_after_its_lookup_is_never_denied(node, world):
    world.tcp(None, 7, address="0.0.0.0")
    hosts = [f"n{n}.example.test" for n in range(500)]
    for n, host in enumerate(hosts):
        world.dns.set(host, f"{('192.0.2', '203.0.113')[n % 2]}.{n // 2 + 1}", ttl=600)
    asked = []
    for run_id in ("cold", "cached"):
        agent = Launched(node, *allow(ANY), "--max-destinations", 500, id=run_id)
        assert agent.each("echo", [(host, 7) for host in hosts], 16) == {"ok": 500}
        assert agent.exit() == 0
        assert node.status(run_id)["denials"] == 0
        asked.append(sum(query.type == "A" for query in world.dns.queries))
    assert asked[0] == asked[1] >= 500


def test_a_cached_answer_is_no_grant_to_another_run(node, world):
    db = world.tcp("db.example.test", 7)
    first, second = (Launched(node, *allow(DB), id=run_id) for run_id in ("first", "second"))
    assert first.echo("db.example.test", 7) == "ok"
    assert second.attempt("echo", db.address, 7) != "ok"
    assert len(db.connections) == 1
    assert node.wait_event(run_id="second", decision="deny")["reason"] == "address-not-resolved"


@pytest.mark.parametrize("libc", ["glibc", "musl"])
def test_search_domain_misses_cost_nothing_and_do_not_drown_the_log(node, world, libc, request):
    address = world.place("db.example.test")
    search = "search team.svc.cluster.test svc.cluster.test cluster.test\noptions ndots:5\n"
    node.resolv_conf.write_text(f"nameserver {world.dns.address}\n{search}")
    lookup = request.getfixturevalue("musl") if libc == "musl" else "getent ahosts"
    script = f"for n in $(seq 20); do {lookup} db.example.test || exit; done"
    done = run(node, [*allow(DB), "--id", "r"], "sh", "-c", script)
    assert (done.returncode, done.stdout.split()[0]) == (0, address), done.stderr
    assert world.dns.names == {"db.example.test"}
    budget = node.wait_event(event="run_ended")["budget"]
    assert (budget["names"]["used"], budget["bytes_out"]["used"]) == (1, len("db.example.test"))
    assert len(node.events(decision="deny")) <= 3


def test_an_answer_too_big_for_udp_comes_over_tcp_for_both_families_at_once(node, world):
    addresses = [f"192.0.2.{n}" for n in range(1, 101)] + [f"2001:db8::{n}" for n in range(1, 101)]
    world.dns.set("db.example.test", *addresses)
    for address in (addresses[99], addresses[199]):
        world.tcp(None, 7, address=address)
    agent = Launched(node, *allow(DB))
    assert agent.resolve("db.example.test") == sorted(addresses)
    assert [agent.echo(addresses[n], 7) for n in (99, 199)] == ["ok", "ok"]
    assert {query.type for query in world.dns.queries if query.transport == "tcp"} == {"A", "AAAA"}
    assert agent.used("destinations") == 1


def test_musl_without_tcp_uses_the_part_of_an_answer_that_fits(node, world, musl):
    addresses = {f"192.0.2.{n}" for n in range(1, 101)}
    world.dns.set("db.example.test", *addresses)
    found = set(run(node, allow(DB), musl, "db.example.test").stdout.split())
    assert found
    assert found <= addresses


@pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
@pytest.mark.parametrize("version", [4, 6])
def test_a_second_dns_server_hears_nothing(node, world, transport, version):
    address = world.place("db.example.test")
    second = world.dns_server(world.new_address(version))
    second.set("db.example.test", "192.0.2.66")
    witness = world.witness()
    dig = f"dig {transport} +tries=1 +timeout=20 @{second.address}"
    done = run(node, allow(DB), "sh", "-c", f"{dig} +short db.example.test && {dig} secret.portal.test")
    assert done.stdout.split()[0] == address, done
    assert "status: NXDOMAIN" in done.stdout
    assert (witness.packets(second.address), world.dns.names) == ([], {"db.example.test"})
    assert node.wait_event(decision="deny", host="secret.portal.test")["layer"] == "dns"
    assert node.run("sh", "-c", f"{dig} +short db.example.test").stdout == "192.0.2.66\n"


def test_a_name_that_does_not_resolve_at_the_start_works_once_it_does(lab, world):
    portal = world.tcp("portal.test", 7)
    agent = Launched(lab, *allow(DB))
    assert agent.attempt("echo", "db.example.test", 7) == "unresolved"
    assert agent.attempt("echo", portal.address, 7) != "ok"
    world.tcp("db.example.test", 7)
    assert agent.echo("db.example.test", 7) == "ok"
    assert portal.connections == []


def test_the_target_of_an_alias_gains_no_reach(node, world):
    world.tcp("edge.cdn.test", 7)
    world.dns.alias("db.example.test", "db.cdn.test")
    world.dns.alias("db.cdn.test", "edge.cdn.test")
    agent = Launched(node, *allow(DB))
    assert agent.echo("db.example.test", 7) == "ok"
    assert agent.attempt("resolve", "edge.cdn.test") == "unresolved"


def test_a_private_address_is_refused_unless_networks_covers_it(node, world):
    db = world.tcp("db.example.test", 7, address=world.private)
    guarded = Launched(node, *allow(DB), id="guarded")
    assert guarded.attempt("resolve", "db.example.test") == "unresolved"
    assert guarded.attempt("echo", world.private, 7) != "ok"
    assert node.wait_event(run_id="guarded", layer="dns", decision="deny")["reason"] == "address-guard"
    assert db.connections == []
    rule = {"id": "db", "destination": DB, "networks": ["10.20.0.0/16"]}
    assert Launched(node, *contract_flags(node, rule), id="covered").echo("db.example.test", 7) == "ok"


def test_the_guard_keeps_only_the_public_addresses_of_an_answer(node, world, musl):
    guarded = [world.private, node.address, node.address6, "127.0.0.1", "::1", "::ffff:a14:5"]
    world.dns.set("db.example.test", "203.0.113.7", *guarded)
    assert Launched(node, *allow(DB)).resolve("db.example.test") == ["203.0.113.7"]
    assert run(node, allow(DB), musl, "db.example.test").stdout == "203.0.113.7\n"


def test_the_name_past_the_budget_is_not_forwarded_and_ends_the_run(node, world):
    world.dns.set("*.example.test", "203.0.113.7")
    policy = contract_flags(node, {"id": "any", "destination": ANY}, budget={"names": 3})
    agent = Launched(node, *policy, "--on-terminal", "isolate")
    assert agent.each("resolve", [[f"{label}.example.test"] for label in "abcABCabc"]) == {"ok": 9}
    assert agent.attempt("resolve", "d.example.test") in ("unresolved", "SERVFAIL")
    ended = node.wait_event(event="run_ended")
    assert (ended["state"], ended["reason"]) == ("budget_exhausted", "names")
    assert agent.attempt("resolve", "a.example.test") in ("unresolved", "SERVFAIL")
    assert world.dns.names == {f"{label}.example.test" for label in "abc"}
    assert agent.exit() == 123


def test_narrowing_stops_an_answer_that_was_being_repeated(node, world):
    address = world.place("db.example.test")
    agent = Launched(node, *contract_flags(node, {"id": "db", "destination": DB}))
    assert [agent.resolve("db.example.test") for _ in range(3)] == [[address]] * 3
    node.egress("narrow", agent.id, "--drop", "db", check=True)
    assert agent.attempt("resolve", "db.example.test") == "unresolved"


def test_a_shared_address_is_debited_to_the_name_last_resolved_even_from_the_cache(node, world):
    world.place("b.example.test", world.tcp("a.example.test", 7).address)
    agent = Launched(node, *allow(ANY))
    for label in "aab":
        agent.resolve(f"{label}.example.test")
    assert agent.echo("a.example.test", 7) == "ok"
    assert agent.exit() == 0
    reached = node.wait_event(event="run_ended")["destinations"]
    assert [entry["host"] for entry in reached if entry["port"] == 7] == ["a.example.test"]


def rotating(world, ttl):
    numbers = itertools.cycle(range(1, 255))
    world.dns.generate("*.example.test", lambda: [f"192.0.2.{next(numbers)}"], ttl=ttl)
    world.tcp(None, 7, address="0.0.0.0")


def test_old_grants_of_a_name_that_keeps_moving_are_reclaimed_and_open_flows_survive(make_lab):
    lab = make_lab(grant_quota=16)
    rotating(lab.world, ttl=0)
    agent = Launched(lab, *allow(ANY))
    [first] = agent.resolve("db.example.test", 4)
    flow = agent.connect(first, 7)
    assert agent.each("echo", [("db.example.test", 7)] * 50) == {"ok": 50}
    assert agent.exchange(flow) == "ok"
    assert agent.attempt("echo", first, 7) != "ok"
    assert agent.used("destinations") == 1


def test_a_quota_full_of_live_grants_is_a_named_error_for_that_run_alone(make_lab):
    lab = make_lab(grant_quota=16)
    rotating(lab.world, ttl=600)
    greedy, quiet = (Launched(lab, *allow(ANY), id=run_id) for run_id in ("greedy", "quiet"))
    results = greedy.each("resolve", [(f"n{n}.example.test", 4) for n in range(30)])
    assert results == {"ok": 16, "SERVFAIL": 14}
    assert lab.wait_event(run_id="greedy", decision="deny")["reason"] == "table-full"
    assert greedy.echo("n0.example.test", 7) == quiet.echo("n29.example.test", 7) == "ok"


def test_bad_upstream_replies_admit_nothing_and_the_resolver_lives(node, world):
    db, lure = world.tcp("db.example.test", 7), world.tcp(None, 7)

    def misbehave(wire):
        query = DNSRecord.parse(wire)
        name, label = query.q.qname, query.q.qname.label[0].decode()
        good = reply_to(query, f"{name} 60 A {lure.address}")
        return {
            "id": reply_to(query, f"{name} 60 A {lure.address}", id=query.header.id ^ 1),
            "question": good.replace(b"question", b"qvestion"),
            "owner": reply_to(query, f"db.example.test. 60 A {lure.address}"),
            "short": good[:-1],
            "loop": good[:-16] + (0xC000 | len(good) - 16).to_bytes(2) + good[-14:],
            "type": good[:-14] + b"\xff\x00" + good[-12:],
            "scrap": b"\xff" * 7,
        }[label]

    world.dns.override = misbehave
    names = [
        f"{label}.example.test" for label in ("id", "question", "owner", "short", "loop", "type", "scrap")
    ]
    node.resolv_conf.write_text(f"nameserver {world.dns.address}\noptions attempts:1\n")
    agent, daemon = Launched(node, *allow(ANY)), node.daemon_pid()
    assert agent.each("resolve", [(name, 4) for name in names], len(names)) == {
        "SERVFAIL": 5,
        "unresolved": 2,
    }
    assert agent.attempt("echo", lure.address, 7) != "ok"
    world.dns.override = None
    assert agent.echo("db.example.test", 7) == "ok"
    assert (len(db.connections), lure.connections, node.daemon_pid()) == (1, [], daemon)
    assert InCgroup(node).echo(lure.address, 7) == "ok"


def test_a_dead_first_upstream_gives_way_to_the_second(make_lab):
    lab = make_lab(upstream_dns=["203.0.113.52", "203.0.113.53"])
    lab.world.dns_server("203.0.113.52").override = lambda _: None
    lab.world.tcp("db.example.test", 7)
    assert Launched(lab, *allow(DB)).echo("db.example.test", 7) == "ok"
