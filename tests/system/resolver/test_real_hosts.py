"""Allowed work finds its hosts as it would unenforced: by hosts files, search domains, SRV or a VPN."""

import itertools

import pytest
from dnslib import QTYPE, DNSRecord

from ebpf_egress.lab import Lab, wait_for
from ebpf_egress.lab.network import configure
from ebpf_egress.lab.origins import HttpOrigin, TcpOrigin
from ebpf_egress.lab.world import DNS
from tests.support.agent import PYTHON, refused
from tests.support.contracts import allow, contract_flags, write_contract
from tests.support.node_ca import fetch, trust_node_ca
from tests.support.runc import Container
from tests.support.sandboxes import BehindVeth, InCgroup, InContainer, Launched

APPROVAL = ("--by", "dana", "--ticket", "OPS-7", "--for", "1h")
PRIVATE = ["10.20.0.0/16"]
both_hooks = pytest.mark.parametrize("kind", [Launched, BehindVeth])
_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def shared():
    with Lab(broker_workers=1) as lab:
        lab.start_daemon()
        trust_node_ca(lab)
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


@pytest.fixture
def lab(shared):
    before = {file: file.read_text() for file in (shared.resolv_conf, shared.hosts)}
    yield shared
    for file, text in before.items():
        file.write_text(text)


@pytest.fixture
def domain():
    return f"site{next(_numbers)}.test"


def add_line(file, line):
    with file.open("a") as opened:
        opened.write(f"{line}\n")


def unnamed_https(lab, name, address=None):
    """Start an origin that DNS knows nothing of."""
    listener = lab.world.listen(address or lab.world.new_address(), 443)
    origin = HttpOrigin(listener, context=lab.ca.server_context(name))
    lab.site.cleanup.callback(origin.close)
    return origin


def shown(lab, agent):
    return lab.egress("status", agent.id, env={"COLUMNS": "400"}).stdout


def test_a_new_resolv_conf_is_followed_and_what_the_old_server_said_is_forgotten(lab, world, domain):
    before, vpn = world.https(domain), world.dns_server()
    after = unnamed_https(lab, domain)
    vpn.set(domain, after.address)
    vpn.set(f"inside.{domain}", after.address)
    agent = InCgroup(lab, *allow(f"https://{domain}/v1", f"tcp://inside.{domain}:22"))
    assert agent.resolve(domain) == [before.address]

    lab.resolv_conf.write_text(f"nameserver {vpn.address}\n")
    assert agent.resolve(f"inside.{domain}") == [after.address]
    assert agent.resolve(domain) == [after.address]
    assert fetch(agent, domain, "/v1") == 200 and (len(before.requests), len(after.requests)) == (0, 1)
    checks = {check["name"]: check for check in lab.status()["node"]["checks"]}
    assert checks["upstream-dns"]["detail"] == f"no failure at {vpn.address}"


def test_a_lookup_that_fails_upstream_has_its_cause_and_remedy(lab, world, domain):
    broken = world.dns_server()
    broken.override = lambda query: query[:2] + b"\x81\x82" + query[4:]
    lab.resolv_conf.write_text(f"nameserver {broken.address}\n")
    agent = InCgroup(lab, *allow(domain))
    assert agent.attempt("resolve", domain) == "SERVFAIL"
    (event,) = agent.events(error="lookup-failed")
    assert event["decision"] == "allow" and broken.address in event["cause"]
    assert event["cause"] in shown(lab, agent) and "upstream_proxy" in event["remedy"]


@both_hooks
def test_a_name_in_the_nodes_hosts_file_works_under_every_kind_of_rule(lab, world, domain, kind):
    tunnel, api, db, other = (f"{label}.{domain}" for label in ("tunnel", "api", "db", "other"))
    origins = [unnamed_https(lab, tunnel), unnamed_https(lab, api), world.tcp(None, 7), world.tcp(None, 7)]
    for name, origin in zip((tunnel, api, db, other), origins, strict=True):
        add_line(lab.hosts, f"{origin.address}\talias.{name} {name.upper()}  # a comment")
    agent = kind(lab, *allow(tunnel, f"https://{api}/v1", f"tcp://{db}:7"))
    assert (fetch(agent, tunnel), fetch(agent, api, "/v1"), fetch(agent, api, "/v2")) == (200, 200, 403)
    assert agent.echo(db, 7) == "ok"
    assert refused(agent.attempt("echo", other, 7))
    assert {row["host"] for row in agent.finish()["destinations"]} == {tunnel, api, db}
    assert not [name for name in world.dns.names if name.endswith(domain)]


def test_the_nodes_hosts_file_is_followed_and_stays_within_the_address_guard(lab, world, domain):
    late, private = world.tcp(None, 7), world.tcp(None, 7001, address=world.private)
    add_line(lab.hosts, f"{world.private} db.{domain}")
    agent = InCgroup(lab, *allow(f"tcp://late.{domain}:7", f"tcp://db.{domain}:7001"))
    assert refused(agent.attempt("echo", f"db.{domain}", 7001))
    assert 'networks: ["10.20.0.5/32"]' in agent.denial(reason="address-guard", host=f"db.{domain}")["remedy"]
    assert private.connections == []

    add_line(lab.hosts, f"{late.address} late.{domain}")
    wait_for(lambda: agent.reaches(f"late.{domain}", 7))
    opened = InCgroup(
        lab, *contract_flags(lab, {"destination": f"tcp://db.{domain}:7001", "networks": PRIVATE})
    )
    assert opened.echo(f"db.{domain}", 7001) == "ok"


def test_a_containers_own_hosts_file_counts_only_within_networks_from_its_first_instruction(
    lab, world, domain
):
    inside, outside = unnamed_https(lab, f"api.{domain}", world.private), unnamed_https(lab, f"www.{domain}")
    hosts = lab.write(f"{domain}.hosts", f"{inside.address} api.{domain}\n{outside.address} www.{domain}\n")
    rules = ({"destination": to, "networks": PRIVATE} for to in (f"https://api.{domain}/v1", f"www.{domain}"))
    write_contract(lab, *rules).rename(lab.contracts_dir / "own-hosts.yaml")
    script = f"curl -sS https://api.{domain}/v1; curl -s https://www.{domain}/ || echo refused"
    box = Container(lab, "sh", "-c", script, annotations={"ebpf-egress/contract": "own-hosts"}, wrapped=True)
    box.spec["mounts"].append({"destination": "/etc/hosts", "source": str(hosts), "options": ["bind"]})
    box.start()
    wait_for(lambda: box.status == "stopped", "the container to exit")
    assert box.output.split() == ["ok", "refused"]
    assert outside.connections == []
    assert f"{outside.address}/32" in lab.wait_event(reason="address-guard", host=f"www.{domain}")["remedy"]


def test_a_server_on_the_node_is_reached_as_localhost(lab):
    model, db = HttpOrigin(lab.listen("127.0.0.1", 11434)), TcpOrigin(lab.listen("::1", 5432))
    other = TcpOrigin(lab.listen("127.0.0.1", 5433))
    for origin in (model, db, other):
        lab.site.cleanup.callback(origin.close)
    agent = Launched(lab, *allow("http://localhost:11434", "tcp://localhost:5432"))
    assert agent.command("curl", "-sS", "http://localhost:11434/api/tags")[:2] == [0, "ok\n"]
    assert agent.echo("localhost", 5432) == "ok"
    assert refused(agent.attempt("echo", "localhost", 5433))
    assert {row["host"] for row in agent.finish()["destinations"]} == {"localhost"}

    wide = Launched(
        lab, *contract_flags(lab, {"destination": "http://**:11434", "capabilities": ["read-only-fetch"]})
    )
    assert wide.command("curl", "-sSf", "http://localhost:11434/")[0] != 0
    assert len(model.requests) == 1


def test_status_widen_and_propose_name_the_networks_for_a_private_address(lab, world, domain):
    world.dns.set(domain, world.private)
    world.dns.set(f"more.{domain}", world.private)
    agent = InCgroup(lab, *contract_flags(lab, {"destination": domain}, agent="private"))
    advice = 'networks: ["10.20.0.5/32"]'
    assert agent.addresses(domain) == []
    assert advice in agent.denial(reason="address-guard")["remedy"] and advice in shown(lab, agent)
    assert advice in lab.egress("widen", agent.id, *allow(f"more.{domain}"), *APPROVAL, check=True).stderr
    agent.finish()
    assert advice in lab.egress("propose", "--agent", "private", check=True).stdout


@both_hooks
def test_srv_and_txt_are_answered_for_names_in_reach_and_open_nothing(lab, world, domain, kind):
    target = world.tcp(f"shard.{domain}", 27017)
    world.dns.add_records(
        f"_mongodb._tcp.db.{domain} 60 SRV 0 5 27017 shard.{domain}.\n"
        f"_mongodb._tcp.other.{domain} 60 SRV 0 5 27017 shard.{domain}.\n"
        f'db.{domain} 60 TXT "authSource=admin" "&replicaSet=rs0"\n'
    )
    agent = kind(lab, *allow(f"tcp://db.{domain}:27017"))

    def dig(type_, name):
        return agent.command("dig", "+short", type_, name)[1].strip()

    assert dig("SRV", f"_mongodb._tcp.db.{domain}") == f"0 5 27017 shard.{domain}."
    assert dig("TXT", f"db.{domain}") == '"authSource=admin" "&replicaSet=rs0"'
    assert agent.used("names") == 2
    unlisted = f"_mongodb._tcp.other.{domain}", f"_{'x' * 16}._tcp.db.{domain}", f"a._b._tcp.db.{domain}"
    assert [dig("SRV", name) for name in unlisted] == [""] * 3
    assert dig("TXT", f"_data._tcp.db.{domain}") == ""
    assert {name for name in world.dns.names if name.endswith(domain)} == {
        f"_mongodb._tcp.db.{domain}",
        f"db.{domain}",
    }
    assert agent.addresses(f"shard.{domain}") == [] and refused(agent.attempt("echo", target.address, 27017))


@both_hooks
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_short_name_works_under_an_inspected_rule_for_the_full_one(lab, world, domain, kind, scheme):
    origin = getattr(world, scheme)(full := f"search.{domain}")
    add_line(lab.resolv_conf, f"search other.test {domain}")
    agent = kind(lab, *allow(f"{scheme}://{full}/v1"))
    assert agent.request("GET", f"{scheme}://search/v1") == 200
    assert agent.request("GET", f"{scheme}://search/v2") == 403
    assert refused(agent.attempt("request", "GET", f"{scheme}://another/v1", address=origin.address))
    assert [request.headers["host"].partition(":")[0] for request in origin.requests] == [full]
    assert agent.denial(reason="path-not-allowed")["destination"]["host"] == full


@both_hooks
def test_a_server_that_answers_names_with_a_search_domain_works_under_any_host(lab, world, domain, kind):
    origin = world.https(name := f"www.{domain}", "wiki")
    world.dns.remove("wiki")
    world.dns.set(f"*.corp.{domain}", origin.address)
    add_line(lab.resolv_conf, f"search corp.{domain}\noptions ndots:5")
    agent = kind(
        lab,
        *contract_flags(
            lab, {"destination": "https://**", "capabilities": ["tunnel"], "justification": "test"}
        ),
    )
    assert (fetch(agent, name), fetch(agent, "wiki")) == (200, 200)
    assert f"{name}.corp.{domain}" in world.dns.names


OWN_ADDRESS = """
import socket, sys
for address in sys.argv[1:]:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.connect((address, 53))
        print(sock.getsockname()[0])
"""


@pytest.mark.parametrize("kind", [Launched, InContainer])
def test_getsockname_after_a_connect_to_port_53_gives_what_it_would_unenforced(lab, kind):
    if kind is Launched:
        second = lab.guest()
        configure(lab, second.interface, [], {"192.0.2.128/25": second.address})
    agent = kind(lab, *allow("a.test"))
    words = PYTHON, "-c", OWN_ADDRESS, DNS, "192.0.2.200", "2001:db8::53", "::ffff:192.0.2.9", "127.0.0.53"
    unenforced = lab.run(*words).stdout if kind is Launched else None
    enforced = agent.command(*words)[1]
    if kind is Launched:
        assert enforced == unenforced and len(set(enforced.split())) == 5
    else:
        own = agent.host.address
        assert enforced.split() == [own, own, agent.host.address6, f"::ffff:{own}", "127.0.0.1"]


def test_an_upstream_that_drops_aaaa_queries_holds_no_request_up(lab, world, domain):
    server, origin = world.dns_server(), world.https(domain)

    def only_a(message):
        query = DNSRecord.parse(message)
        return (
            bytes(query.replyZone(f"{domain} 0 A {origin.address}").pack())
            if query.q.qtype == QTYPE.A
            else None
        )

    server.override = only_a
    lab.resolv_conf.write_text(f"nameserver {server.address}\n")
    agent = InCgroup(lab, *allow(f"https://{domain}/v1"))
    assert fetch(agent, domain, "/v1") == 200
    assert "status: NOERROR" in agent.command("dig", "AAAA", domain)[1]
    assert agent.events(error="lookup-failed") == []
