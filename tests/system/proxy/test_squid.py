"""The node's only route is to real Squid, which wants a password, and it has no DNS."""

import json

import pytest

from ebpf_egress.lab import Lab, wait_for
from ebpf_egress.policy.decide.synthetic import is_synthetic
from tests.support.agent import refused
from tests.support.contracts import allow, contract_flags
from tests.support.node_ca import fetch, trust_node_ca
from tests.support.sandboxes import KINDS, BehindVeth, InCgroup
from tests.support.squid import PASSWORD, behind_squid

APPROVAL = ("--by", "dana", "--ticket", "OPS-7")
both_hooks = pytest.mark.parametrize("kind", [InCgroup, BehindVeth])


@pytest.fixture(scope="module")
def lab():
    with Lab(broker_workers=1) as lab:
        lab.squid = behind_squid(lab, also_routed=["192.0.2.123", "192.88.99.0/24"])
        lab.witness = lab.world.witness()
        lab.start_daemon()
        trust_node_ca(lab)
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()
        stored = b"".join(file.read_bytes() for file in lab.state_dir.glob("audit/*.jsonl"))
        assert PASSWORD.encode() not in stored


def greet(sock, connection):
    sock.sendall(b"SSH-")
    connection.note(sock.recv(5))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_rule_works_in_every_kind_of_sandbox_and_is_logged_by_its_true_destination(lab, kind):
    tunnel, api, plain, ssh = (f"{label}.{kind}.test" for label in ("tunnel", "api", "plain", "ssh"))
    origins = lab.world.https(tunnel), lab.world.https(api), lab.world.http(plain)
    server = lab.world.tcp(ssh, 22, handler=greet)
    agent = KINDS[kind](lab, *allow(tunnel, f"https://{api}/v1", f"http://{plain}", f"tcp://{ssh}:22"))

    assert agent.request("DELETE", f"https://{tunnel}/") == 200
    assert agent.request("GET", f"https://{api}/v1") == 200
    assert agent.request("GET", f"https://{api}/v2") == 403
    assert agent.request("GET", f"http://{plain}/page") == 200
    with agent.take_socket(ssh, 22) as sock:
        assert sock.recv(4) == b"SSH-"
        sock.sendall(b"hello")
        wait_for(lambda: server.received == 5)
    ended = agent.finish()

    assert [[r.path for r in origin.requests] for origin in origins] == [["/"], ["/v1"], ["/page"]]
    assert not any("proxy-authorization" in r.headers for origin in origins for r in origin.requests)
    for target in (f"{tunnel}:443", f"{api}:443", f"{ssh}:22"):
        assert lab.squid.wait_for("CONNECT", target).status == 200
    assert lab.squid.wait_for("GET", f"http://{plain}/page").status == 200
    reached = {(row["host"], row["port"]) for row in ended["destinations"] if row["port"]}
    assert reached == {(tunnel, 443), (api, 443), (plain, 80), (ssh, 22)}
    assert ended["budget"]["destinations"]["used"] == 4
    assert {event["destination"]["ip"] for event in agent.events(event="decision")} == {None}
    assert lab.egress("reconcile", agent.id).returncode == 0


@both_hooks
def test_an_unlisted_host_is_denied_and_the_proxy_never_hears_of_it(lab, kind):
    address = lab.world.new_address()
    origin = lab.world.https("listed.test", "unlisted.test", address=address)
    agent = kind(lab, *allow("listed.test"))
    address = agent.resolve("listed.test", 4)[0]
    assert is_synthetic(address)
    heard = len(lab.witness.packets(lab.squid.address))

    assert agent.addresses("unlisted.test") == []
    assert refused(agent.attempt("request", "GET", "https://unlisted.test/", address=address))
    assert agent.denial(reason="server-name-mismatch")["destination"]["host"] == "unlisted.test"
    assert refused(agent.attempt("echo", origin.address, 443))
    assert refused(agent.attempt("echo", lab.squid.address, lab.squid.port))

    assert fetch(agent, "listed.test") == 200
    lab.squid.wait_for("CONNECT", "listed.test:443")
    assert len(lab.witness.packets(lab.squid.address)) > heard
    assert not [access for access in lab.squid.accesses if "unlisted" in access.target]
    assert not [packet for packet in lab.witness.packets(lab.squid.address) if b"unlisted" in packet.payload]


@both_hooks
@pytest.mark.parametrize("rule", ["tcp", "tunnel", "inspected"])
def test_the_byte_budget_holds(lab, kind, rule):
    host, limit = f"{rule}.{kind.__name__.lower()}.test", 100_000
    origin = lab.world.sink(host, 9) if rule == "tcp" else lab.world.https(host)
    destination = {"tcp": f"tcp://{host}:9", "tunnel": host, "inspected": f"https://{host}/in"}[rule]
    methods = {"methods": ["POST"], "justification": "test"} if rule == "inspected" else {}
    agent = kind(
        lab, *contract_flags(lab, {"destination": destination, **methods}, budget={"bytes_out": limit})
    )

    def send(size):
        if rule == "tcp":
            return agent.attempt("deliver", host, 9, b"x" * size)
        return agent.attempt("request", "POST", f"https://{host}/in", "x" * size)

    send(60_000)
    wait_for(lambda: origin.received == 60_000)
    send(60_000)
    ended = agent.ending()
    assert (ended["state"], ended["refused"]["host"]) == ("budget_exhausted", host)
    wait_for(lambda: all(connection.closed for connection in origin.connections))
    assert origin.received <= ended["budget"]["bytes_out"]["used"] <= limit


@both_hooks
def test_addresses_and_cidrs_go_through_it_but_no_rule_opens_the_proxy_itself(lab, kind):
    echo, tls = lab.world.tcp(None, 3128), lab.world.tcp(None, 7)
    agent = kind(lab, *allow("tcp://203.0.113.0/24:3128", f"tcp://{tls.address}:7"))
    assert agent.echo(echo.address, 3128) == agent.echo(tls.address, 7) == "ok"
    lab.squid.wait_for("CONNECT", f"{echo.address}:3128")
    assert refused(agent.attempt("echo", lab.squid.address, 3128))
    assert agent.denial(reason="destination-is-proxy")["destination"]["ip"] == lab.squid.address


def test_a_refusal_is_reported_as_the_proxys(lab):
    agent = InCgroup(lab, *allow("a.blocked.test", "http://b.blocked.test", "https://c.blocked.test/v1"))
    assert refused(agent.attempt("request", "GET", "https://a.blocked.test/"))
    assert agent.request("GET", "http://b.blocked.test/") == 502
    assert agent.request("GET", "https://c.blocked.test/v1") == 502
    agent.finish()
    failures = agent.events(error="proxy-refused")
    assert [event["destination"]["host"][0] for event in failures] == ["a", "b", "c"]
    cause = f"the proxy {lab.squid.url(None)} answered 403 (ERR_ACCESS_DENIED)"
    assert {event["cause"] for event in failures} == {cause}
    shown = lab.egress("status", agent.id, env={"COLUMNS": "400"}).stdout
    assert cause in shown and "no_proxy" in shown
    assert agent.status()["denials"] == 0


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_origin_that_the_proxy_cannot_reach_is_retryable_and_its_error_page_is_not_relayed(lab, scheme):
    url = f"{scheme}://absent.test/v1"
    done = lab.egress("run", "--id", f"absent-{scheme}", *allow(url), "--", "curl", "-s", url)
    body = json.loads(done.stdout)
    assert (body["reason"], body["retryable"]) == ("origin-unreachable", True)
    assert (
        f"the proxy {lab.squid.url(None)} answered 50"
        in lab.events(run_id=f"absent-{scheme}", layer="http")[0]["cause"]
    )


def test_the_agent_cannot_see_the_password(lab):
    script = f"env; cat {lab.config}"
    done = lab.egress(
        "run", "--user", "nobody", *allow("a.test"), "--", "sh", "-c", script, env=lab.squid.env
    )
    assert "EBPF_EGRESS_RUN_ID" in done.stdout and "c0rp" not in done.stdout + done.stderr
    assert "upstream_proxy" not in done.stderr


@both_hooks
def test_udp_cannot_go_through_it_and_says_so(lab, kind):
    """An unrouted datagram fails before any hook sees it, so the node has routes for these two."""
    agent = kind(lab, *allow("udp://time.test:123", "udp://192.0.2.123:123"))
    for host in ("time.test", "192.0.2.123"):
        assert agent.attempt("datagram", host, 123, timeout=0.2) != "ok"
    wait_for(lambda: len(agent.events(reason="udp-not-proxied")) == 2)
    assert "no_proxy" in lab.egress("status", agent.id, env={"COLUMNS": "400"}).stdout
    assert lab.witness.packets(protocol="udp") == []


def test_run_and_attach_warn_of_a_udp_rule(lab):
    done = lab.egress("run", *allow("udp://time.test:123"), "--", "true")
    assert done.returncode == 0 and "udp://time.test:123 cannot go through the proxy" in done.stderr
    done = lab.egress("attach", "--cgroup", lab.cgroup(), *allow("udp://time.test:123"), check=True)
    assert "cannot go through the proxy" in done.stderr


def test_a_run_that_needs_the_address_guard_or_a_denied_cidr_is_refused(lab):
    denying = contract_flags(lab, {"destination": "a.test"}, deny=["192.0.2.0/24"])
    wide = contract_flags(lab, {"destination": "https://**", "capabilities": ["read-only-fetch"]})
    for flags in (denying, wide, (*allow("a.test"), "--observe")):
        done = lab.egress("run", *flags, "--", "echo", "started")
        assert (done.returncode, done.stdout) == (125, "")
        assert "proxy_guards_addresses: true" in done.stderr
    agent = InCgroup(lab, *contract_flags(lab, {"destination": "a.test", "id": "first"}))
    widened = lab.egress("widen", agent.id, *wide, *APPROVAL, "--for", "1h")
    assert widened.returncode and "proxy_guards_addresses: true" in widened.stderr


def test_the_node_is_healthy_without_dns(lab):
    checks = {check["name"]: check for check in json.loads(lab.egress("doctor", "--json").stdout)["checks"]}
    assert (checks["upstream-dns"]["level"], checks["upstream-proxy"]["level"]) == ("ok", "ok")
    assert checks["proxy"]["level"] == "warn" and "every user can read" in checks["proxy"]["detail"]
    assert lab.status()["node"]["healthy"]
