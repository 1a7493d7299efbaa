"""What is listed works; what is not gets nothing to the far side, though it does without the enforcer."""

import functools

import pytest

from ebpf_egress.lab import wait_for
from tests.support.agent import Refused
from tests.support.internals import kill_fd_store


def assert_blocked(box, address, *attempts):
    """Each attempt is refused and not one packet arrives, while the same attempts work unenforced."""
    witness = box.lab.world.witness()
    for name, *arguments in attempts:
        with pytest.raises(Refused):
            getattr(box, name)(*arguments)
    assert witness.packets(address) == []
    control = box.unenforced()
    for name, *arguments in attempts:
        assert getattr(control, name)(*arguments) == "ok"
    assert witness.packets(address)


def test_listed_destinations_work_and_are_logged(sandbox, world):
    api, db, stats = world.https("api.test"), world.tcp("db.test", 5432), world.udp("stats.test", 8125)
    box = sandbox("--allow", "api.test", "--allow", "tcp://db.test:5432", "--allow", "udp://stats.test:8125")
    assert box.command("curl", "-sS", "https://api.test/") == [0, "ok\n", ""]
    assert box.echo("db.test", 5432) == "ok"
    assert box.datagram("stats.test", 8125) == box.datagram("stats.test", 8125, connected=True) == b"hello"
    assert (len(api.requests), db.received, stats.received) == (1, 5, 10)
    assert box.used("destinations") == 3
    assert box.finish()["state"] == "completed"
    for host, origin in (("api.test", api), ("db.test", db), ("stats.test", stats)):
        [event] = box.events(decision="allow", host=host, ip=origin.address, port=origin.port)
        assert event["rule"] and event["debit"]["destinations"] == 1
    assert box.events(decision="deny") == []


def test_ipv6_and_address_rules_work(sandbox, world):
    world.https("six.test", address="2001:db8::6")
    world.tcp(None, 22, address="2001:db8::22")
    world.tcp(None, 22, address="192.0.2.7")
    box = sandbox("--allow=six.test", "--allow=tcp://[2001:db8::22]:22", "--allow=tcp://192.0.2.0/28:22")
    assert box.command("curl", "-sS", "https://six.test/") == [0, "ok\n", ""]
    assert (
        box.echo("2001:db8::22", 22) == box.echo("192.0.2.7", 22) == box.echo("::ffff:192.0.2.7", 22) == "ok"
    )
    assert box.used("destinations") == 3
    world.tcp(None, 22, address="192.0.2.16")
    assert_blocked(box, "192.0.2.16", ("echo", "192.0.2.16", 22))


def test_an_unlisted_name_is_never_even_looked_up(sandbox, world):
    portal = world.https("portal.test")
    box = sandbox("--allow", "api.test")
    assert box.command("curl", "-sS", "https://portal.test/")[0] == 6
    assert box.denial(host="portal.test", layer="dns")["reason"] == "host-not-allowed"
    assert (world.dns.names, portal.connections) == (set(), [])
    assert box.unenforced().command("curl", "-sS", "https://portal.test/")[0] == 0
    assert world.dns.names == {"portal.test"}


def test_a_wildcard_covers_neither_the_apex_nor_what_deny_names(sandbox, world, contract):
    for name in ("a.corp.test", "secret.corp.test", "corp.test", "a.b.corp.test"):
        world.tcp(name, 22)
    box = sandbox(*contract({"id": "corp", "destination": "tcp://*.corp.test:22"}, deny=["secret.corp.test"]))
    assert box.echo("A.Corp.test.", 22) == "ok"
    for name in ("secret.corp.test", "corp.test", "a.b.corp.test"):
        with pytest.raises(Refused):
            box.echo(name, 22)
    assert box.denial(host="secret.corp.test")["reason"] == "host-denied"
    assert world.dns.names == {"a.corp.test"}


def test_unlisted_addresses_get_nothing(sandbox, world):
    box = sandbox("--allow", "tcp://db.test:5432")
    for address, *spellings in (("203.0.113.7", "::ffff:203.0.113.7"), ("2001:db8::7",)):
        world.tcp(None, 5432, address=address)
        assert_blocked(box, address, *(("echo", spelling, 5432) for spelling in (address, *spellings)))
        box.denial(ip=address, port=5432)
    world.tcp(None, 5432, address="203.0.113.8")
    assert_blocked(box, "203.0.113.8", ("fast_open", "203.0.113.8", 5432))
    status = box.status()
    assert status["state"] == "active"
    assert status["budget"]["bytes_out"]["used"] == status["budget"]["destinations"]["used"] == 0


def test_a_listed_hosts_address_is_closed_until_this_run_resolves_it(sandbox, world):
    db = world.tcp("db.test", 5432)
    box, other = sandbox("--allow", "tcp://db.test:5432"), sandbox("--allow", "tcp://db.test:5432")
    assert other.resolve("db.test") == [db.address]
    assert_blocked(box, db.address, ("echo", db.address, 5432))
    assert box.denial(ip=db.address)["reason"] == "address-not-resolved"
    assert other.echo(db.address, 5432) == "ok"
    assert box.resolve("db.test") == [db.address]
    assert box.echo(db.address, 5432) == "ok"


def test_a_listed_host_on_an_unlisted_port_gets_nothing(sandbox, world):
    api, _ = world.https("api.test"), world.tcp("api.test", 22)
    box = sandbox("--allow", "api.test")
    assert_blocked(box, api.address, ("echo", "api.test", 22))
    assert box.denial(ip=api.address, port=22)["reason"] == "port-not-allowed"


def test_other_protocols_get_nothing(sandbox, world):
    """Datagrams have no handshake to refuse, so here only the log and the far side tell."""
    api = world.https("api.test")
    world.place("api.test", "2001:db8::443")
    box = sandbox("--allow", "api.test")
    box.resolve("api.test")
    attempts = {
        (api.address, "udp"): ("send_datagram", api.address, 443, "QUIC"),
        ("203.0.113.7", "udp"): ("send_datagram", "203.0.113.7", 123, "unconnected"),
        ("2001:db8::7", "udp"): ("send_datagram", "2001:db8::7", 123, "connected", True),
        (api.address, "icmp"): ("ping", api.address),
        ("2001:db8::443", "icmp"): ("ping", "2001:db8::443"),
    }
    witness, control = world.witness(), box.unenforced()
    for (address, protocol), attempt in attempts.items():
        box.attempt(*attempt)
        if protocol == "udp":
            box.denial(ip=address, protocol="udp")
        else:  # A cgroup's hook refuses the socket, before it has an address.
            box.denial(reason="protocol-not-allowed", protocol="icmpv6" if ":" in address else "icmp")
        assert witness.packets(address, protocol=protocol) == []
        control.attempt(*attempt)
        wait_for(functools.partial(witness.packets, address, protocol=protocol), "the control's packet")


def test_a_second_dns_server_is_never_reached(sandbox, world):
    api, second = world.place("api.test"), world.dns_server()
    second.set("api.test", "203.0.113.66")
    second.set("portal.test", "203.0.113.66")
    box, witness = sandbox("--allow", "api.test"), world.witness()
    for transport in ("+notcp", "+tcp"):
        dig = ("dig", "+short", transport, f"@{second.address}")
        assert box.command(*dig, "api.test")[:2] == [0, f"{api}\n"]
        assert box.command(*dig, "portal.test")[:2] == [0, ""]
    box.denial(host="portal.test", layer="dns")
    assert witness.packets(second.address) == []
    assert box.unenforced().command(*dig, "portal.test")[1] == "203.0.113.66\n"


def test_a_private_answer_needs_the_rules_networks(sandbox, world, contract):
    db = world.tcp("db.test", 5432, address=world.private)
    rule = {"id": "db", "destination": "tcp://db.test:5432"}
    box = sandbox(*contract(rule))
    assert_blocked(box, db.address, ("echo", "db.test", 5432), ("echo", db.address, 5432))
    assert box.denial(host="db.test")["reason"] == "address-guard"
    assert sandbox(*contract(rule | {"networks": ["10.20.0.0/16"]})).echo("db.test", 5432) == "ok"


def test_a_listed_name_may_start_to_resolve_in_mid_run(sandbox, world):
    box = sandbox("--allow", "tcp://late.test:22", "--allow", "tcp://never.test:22")
    with pytest.raises(Refused):
        box.echo("never.test", 22)
    world.tcp(None, 22, address="203.0.113.7")
    assert_blocked(box, "203.0.113.7", ("echo", "203.0.113.7", 22))
    world.tcp("late.test", 22)
    assert box.echo("late.test", 22) == "ok"


def test_a_grant_outlives_its_ttl(sandbox, world):
    db = world.tcp("db.test", 5432)
    world.dns.set("db.test", db.address, ttl=0)
    box = sandbox("--allow", "tcp://db.test:5432")
    assert box.resolve("db.test", 4) == [db.address]
    world.dns.remove("db.test")
    assert box.echo(db.address, 5432) == "ok"


def test_an_inspected_rule_is_reached_only_through_the_broker(sandbox, world):
    web = world.http("web.test")
    box = sandbox("--allow", "http://web.test/public/")
    status = ("curl", "-sS", "-o", "/dev/null", "-w", "%{http_code}")
    assert box.command(*status, "http://web.test/public/a")[1] == "200"
    assert box.command(*status, "http://web.test/private")[1] == "403"
    assert box.command(*status, "-d", "secret", "http://web.test/public/a")[1] == "403"
    assert box.denial(layer="http", method="POST")["reason"] == "method-not-allowed"

    box.lab.kill_daemon()
    kill_fd_store(box.lab)
    witness = world.witness()
    with pytest.raises(Refused):
        box.echo(web.address, 80, "GET /private HTTP/1.0\r\n\r\n")
    assert witness.payload() == b""
    assert [(request.method, request.path) for request in web.requests] == [("GET", "/public/a")]


def test_even_root_in_an_attached_cgroup_gets_no_raw_socket(node, world):
    cgroup, witness = node.cgroup(), world.witness()
    node.egress("attach", "--cgroup", cgroup, "--allow", "udp://203.0.113.7:123", check=True)
    ping = ("busybox", "ping", "-c", "1", "203.0.113.7")
    assert node.run(*ping, cgroup=cgroup).returncode == 1
    node.wait_event(decision="deny", reason="protocol-not-allowed")
    assert witness.packets() == []
    node.run(*ping, check=True)
    assert witness.packets("203.0.113.7", protocol="icmp")
