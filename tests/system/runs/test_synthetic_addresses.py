"""A sandbox is never given one address for an inspected name and for a name whose traffic is not inspected.

`tests/system/broker/test_coalescing.py` shows what a browser would otherwise do.
"""

import datetime
import itertools
import ssl

import pytest

from ebpf_egress.lab import Lab, wait_for
from ebpf_egress.policy.decide.synthetic import HALF_POOL, is_synthetic
from tests.support.agent import refused
from tests.support.contracts import contract_flags
from tests.support.released import NEW, OLD
from tests.support.sandboxes import BehindVeth, InCgroup

APPROVAL = ("--by", "dana", "--ticket", "OPS-7", "--for", "1h")
both_hooks = pytest.mark.parametrize("kind", [InCgroup, BehindVeth])
_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def lab():
    with Lab(broker_workers=1) as lab:
        lab.start_daemon()
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


class Site:
    """Every name under one new domain has the same address, origin and certificate."""

    def __init__(self, lab):
        self.lab, self.domain = lab, f"site{next(_numbers)}.test"
        self.www, self.api, self.any = (f"{label}.{self.domain}" for label in ("www", "api", "*"))
        self.origin = lab.world.https(self.any)
        self.address = self.origin.address
        self.tunnel, self.inspected = {"destination": self.www}, {"destination": f"https://{self.api}/pub"}

    def sandbox(self, *rules, kind=InCgroup, flags=(), **keys):
        return kind(self.lab, *contract_flags(self.lab, *rules, **keys), *flags)

    def status(self, agent, method, name, *, inspected, address=None, host=None):
        """Make a request, and require the broker's certificate or else the origin's own."""
        authority = self.lab.state_dir / "ca/ca.pem" if inspected else self.lab.ca.path
        if inspected and not authority.exists():
            self.lab.egress("ca", check=True)
        context = ssl.create_default_context(cafile=authority)
        with context.wrap_socket(agent.take_socket(address or name, 443), server_hostname=name) as sock:
            sock.sendall(f"{method} /pub HTTP/1.1\r\nHost: {host or name}\r\n\r\n".encode())
            return int(sock.recv(4096).split()[1])


@pytest.fixture
def site(lab):
    return Site(lab)


def synthetic(agent, name):
    """Return the name's one address, which must be synthetic."""
    (address,) = agent.resolve(name)
    assert is_synthetic(address)
    return address


@pytest.mark.parametrize("order", [("www", "api"), ("api", "www")], ids="-".join)
def test_the_later_name_gives_way_and_each_keeps_its_path_and_its_true_address(site, order):
    agent = site.sandbox(site.tunnel, site.inspected)
    first, second = (getattr(site, label) for label in order)
    assert agent.resolve(first) == [site.address]
    stand_in = synthetic(agent, second)
    assert (agent.resolve(first), agent.resolve(second)) == ([site.address], [stand_in])

    assert site.status(agent, "DELETE", site.www, inspected=False) == 200
    assert site.status(agent, "GET", site.api, inspected=True) == 200
    assert site.status(agent, "DELETE", site.api, inspected=True) == 403
    assert site.status(agent, "GET", site.api, inspected=True, host=site.www) == 403
    assert refused(agent.attempt("connect", second, 8443))
    assert agent.denial(layer="connect")["reason"] == "port-not-allowed"
    ended = agent.finish()
    assert [request.method for request in site.origin.requests] == ["DELETE", "GET"]
    assert agent.denial(reason="host-mismatch")
    assert {e["destination"]["ip"] for e in agent.events(event="decision") if e["layer"] != "dns"} == {
        site.address
    }
    assert {row["ip"] for row in ended["denied"] if row["port"]} == {site.address}
    assert ended["budget"]["destinations"]["used"] == 2


def test_real_addresses_are_kept_where_they_do_no_harm(site, lab):
    other, third = f"other.{site.domain}", f"third.{site.domain}"
    lab.world.dns.set(elsewhere := "elsewhere.test", apart := lab.world.new_address())
    rules = [f"https://{other}/pub", f"https://{third}:8443", f"tcp://{third}:22", elsewhere]
    agent = site.sandbox(site.inspected, *({"destination": rule} for rule in rules))
    assert [agent.resolve(name) for name in (site.api, other, third)] == [[site.address]] * 3
    assert agent.resolve(elsewhere) == [apart]


def test_answers_that_overlap_or_change_never_have_an_address_in_common(site, lab):
    one, two, three = (lab.world.new_address() for _ in range(3))
    six = lab.world.new_address(6)
    agent = site.sandbox(site.tunnel, site.inspected)

    def answer(name, *addresses):
        lab.world.dns.set(name, *addresses, ttl=0)
        return agent.resolve(name)

    assert answer(site.www, one, two) == [one, two]
    assert answer(site.api, two, three, six) == [six, three]
    assert answer(site.www, two, three) == [two]
    assert is_synthetic(*answer(site.api, one))
    assert is_synthetic(*answer(site.www, three))


def test_any_number_of_names_under_wildcards_are_kept_apart(site):
    rules = {"destination": f"t*.{site.domain}"}, {"destination": f"https://i*.{site.domain}/pub"}
    agent = site.sandbox(*rules, budget={"names": 1000})
    assert agent.resolve(f"t0.{site.domain}") == [site.address]
    names = [f"i{number}.{site.domain}" for number in range(HALF_POOL + 5)]
    assert len({synthetic(agent, name) for name in names}) == HALF_POOL
    assert [site.status(agent, "GET", name, inspected=True) for name in (names[0], names[-1])] == [200, 200]


def test_a_rule_for_the_address_itself_counts_as_a_tunnel(site):
    agent = site.sandbox(site.inspected, {"destination": f"tcp://{site.address}:443"})
    synthetic(agent, site.api)


@both_hooks
def test_a_name_that_gave_way_keeps_its_other_tcp_ports_and_its_udp_is_refused_aloud(site, lab, kind):
    def greet(sock, connection):
        sock.sendall(b"SSH-")
        connection.note(sock.recv(5))

    ssh = lab.world.tcp(None, 22, address=site.address, handler=greet)
    lab.world.tls(site.api, 8443, address=site.address)
    datagrams = lab.world.udp(None, 3478, address=site.address)
    others = f"tcp://{site.api}:22", f"https://{site.api}:8443", f"udp://{site.api}:3478"
    agent = site.sandbox(site.tunnel, site.inspected, {"destination": others, "id": "others"}, kind=kind)
    agent.resolve(site.www)
    synthetic(agent, site.api)

    with agent.take_socket(site.api, 22) as sock:
        assert sock.recv(4) == b"SSH-"
        sock.sendall(b"hello")
        wait_for(lambda: ssh.received == 5)
    assert agent.echo(site.api, 8443, protocol="tls") == "ok"
    assert refused(agent.attempt("datagram", site.api, 3478, connected=True))
    denial = agent.denial(protocol="udp")
    assert (denial["reason"], denial["destination"]["host"]) == ("address-shared", site.api)
    assert datagrams.received == 0
    assert [row["bytes_out"] for row in agent.finish()["destinations"] if row["port"] == 22] == [5]
    (relayed,) = agent.events(event="decision", layer="connect", decision="allow")
    assert (relayed["rule"], relayed["destination"]["ip"]) == ("others", site.address)


def test_a_tunnel_that_widening_adds_gives_way(site, lab):
    agent = site.sandbox(site.inspected)
    assert agent.resolve(site.api) == [site.address]
    lab.egress("widen", agent.id, "--allow", site.www, *APPROVAL, check=True)
    synthetic(agent, site.www)
    assert site.status(agent, "DELETE", site.www, inspected=False) == 200


def open_tunnel(site, agent, name):
    handle = agent.connect(name, 443, protocol="tls")
    assert agent.request("GET", f"https://{name}/", on=handle) == 200
    return handle


@both_hooks
def test_when_narrowing_makes_a_neighbour_inspected_the_tunnels_at_their_address_stop(site, lab, kind):
    apart = Site(lab)
    agent = site.sandbox(site.tunnel, {"destination": site.api, "id": "api"}, apart.tunnel, kind=kind)
    reused, unrelated = open_tunnel(site, agent, site.www), open_tunnel(apart, agent, apart.www)
    assert agent.resolve(site.api) == [site.address]
    lab.egress("narrow", agent.id, "--drop", "api:authenticated-write", check=True)

    assert refused(agent.attempt("request", "DELETE", f"https://{site.api}/", on=reused))
    assert agent.denial(reason="address-shared")["destination"]["host"] == site.www
    assert refused(agent.attempt("request", "DELETE", f"https://{site.www}/", address=site.address))
    assert [request.method for request in site.origin.requests] == ["GET"]
    assert agent.request("GET", f"https://{apart.www}/", on=unrelated) == 200
    assert synthetic(agent, site.www) != synthetic(agent, site.api)
    assert site.status(agent, "DELETE", site.www, inspected=False) == 200


def test_when_expiry_makes_a_neighbour_a_tunnel_it_gives_way(site):
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=4)
    expiring = {"destination": f"https://{site.www}/pub", "expires_at": soon.strftime("%FT%TZ")}
    agent = site.sandbox(site.inspected, expiring, site.tunnel)
    assert agent.resolve(site.api) == [site.address]
    wait_for(lambda: is_synthetic(*agent.resolve(site.www)))
    assert site.status(agent, "DELETE", site.www, inspected=False) == 200


def test_in_observe_mode_an_unlisted_host_counts_as_a_tunnel(site):
    agent = site.sandbox(site.inspected, flags=["--observe"])
    assert agent.resolve(site.api) == [site.address]
    synthetic(agent, site.www)
    assert site.status(agent, "DELETE", site.www, inspected=False) == 200
    assert refused(agent.attempt("connect", site.www, 22))
    assert agent.denial(layer="connect")["reason"] == "address-shared"


def test_an_address_that_is_guarded_or_denied_gets_no_synthetic_one(site, lab):
    lab.world.dns.set(site.www, lab.world.private)
    lab.world.dns.set(site.api, lab.world.private)
    agent = site.sandbox(site.tunnel | {"networks": [f"{lab.world.private}/32"]}, site.inspected)
    assert (agent.addresses(site.www), agent.addresses(site.api)) == ([lab.world.private], [])
    assert agent.denial(layer="dns", reason="address-guard")["destination"]["host"] == site.api

    site = Site(lab)
    agent = site.sandbox(site.inspected, {"destination": "tcp://203.0.113.0/24:443"}, deny=[site.address])
    assert agent.addresses(site.api) == []


@pytest.mark.parametrize("flags", [(), ("--observe",)], ids=["enforcing", "observing"])
def test_no_rule_or_upstream_answer_makes_a_synthetic_address_a_destination(site, lab, flags):
    lab.world.dns.set(site.www, address := "192.88.99.200")
    wide = {"destination": ["tcp://0.0.0.0/0:443", f"tcp://{address}:22"]}
    agent = site.sandbox(site.tunnel | {"networks": ["0.0.0.0/0"]}, wide, flags=flags)
    assert agent.addresses(site.www) == []
    assert agent.denial(reason="address-guard")["destination"]["ip"] == address
    assert [agent.attempt("connect", address, port) for port in (22, 443)] == ["EPERM"] * 2


def test_a_tunnel_whose_grant_was_evicted_is_not_forgotten(make_lab):
    site = Site(lab := make_lab(grant_quota=2))
    lab.start_daemon()
    lab.world.dns.set(site.www, site.address, ttl=0)
    lab.world.dns.generate("*.filler.test", lambda: [lab.world.new_address()], ttl=0)
    agent = site.sandbox(site.tunnel, site.inspected, {"destination": "*.filler.test"})
    open_tunnel(site, agent, site.www)
    for name in "abc":
        agent.resolve(f"{name}.filler.test")
    assert agent.attempt("connect", site.address, 443) == "EPERM"
    synthetic(agent, site.api)


def test_a_synthetic_address_outlives_a_restart_and_leads_nowhere_else_after_a_rollback(make_lab):
    site = Site(lab := make_lab())
    lab.start_daemon()
    agent = site.sandbox(site.tunnel, site.inspected, {"destination": f"tcp://{site.www}:22"})
    lab.world.tcp(None, 22, address=site.address)
    assert agent.resolve(site.api) == [site.address]
    stand_in, witness = synthetic(agent, site.www), lab.world.witness()

    lab.stop_daemon()
    OLD.start_daemon(lab)
    assert site.status(agent, "DELETE", site.www, inspected=False, address=stand_in) == 200
    assert site.status(agent, "DELETE", site.api, inspected=True, address=stand_in) == 403
    assert refused(agent.attempt("echo", stand_in, 22))

    lab.stop_daemon()
    NEW.start_daemon(lab)
    assert agent.echo(stand_in, 22) == "ok"
    assert (agent.resolve(site.www), agent.resolve(site.api)) == ([stand_in], [site.address])
    assert witness.packets(stand_in) == [] != witness.packets(site.address)
