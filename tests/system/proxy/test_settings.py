"""Each test gives the node other proxy settings. `run` starts a daemon, which reads them."""

import json

from ebpf_egress.lab import Reply, wait_for
from ebpf_egress.policy.decide.synthetic import is_synthetic
from tests.support.agent import refused
from tests.support.contracts import allow, contract_flags
from tests.support.node_ca import fetch, trust_node_ca
from tests.support.sandboxes import InCgroup
from tests.support.squid import PASSWORD, USER, behind_squid


def proxy_check(lab):
    checks = json.loads(lab.egress("doctor", "--json").stdout)["checks"]
    return next(check for check in checks if check["name"] == "proxy")


def test_a_407_is_reported_as_the_proxys_and_a_new_password_needs_no_restart(lab, world):
    squid, login = behind_squid(lab), lab.write("login", f"{USER}:wrong\n", 0o600)
    lab.configure(upstream_proxy=squid.url(None), upstream_proxy_auth_file=login)
    world.https("a.test"), world.http("a.test")
    check = proxy_check(lab)
    assert check["level"] == "fail" and "407: it does not accept the user and password" in check["detail"]

    trust_node_ca(lab)
    agent = InCgroup(lab, *allow("https://a.test/v1", "http://a.test"))
    urls = "https://a.test/v1", "http://a.test/"
    assert [agent.request("GET", url) for url in urls] == [502, 502]
    wait_for(lambda: len(agent.events(error="proxy-auth-failed")) == 2)
    shown = lab.egress("status", agent.id, env={"COLUMNS": "400"}).stdout
    assert "answered 407" in shown and "upstream_proxy_auth_file" in shown
    wait_for(lambda: not lab.status()["node"]["healthy"])

    login.write_text(f"\ufeff{USER}:{PASSWORD}\r\n")
    assert [agent.request("GET", url) for url in urls] == [200, 200]
    assert proxy_check(lab)["level"] == "ok" and lab.status()["node"]["healthy"]

    squid.process.kill()
    squid.process.wait()
    assert agent.request("GET", urls[0]) == 502 or agent.request("GET", urls[0]) == 502
    event = lab.wait_event(error="proxy-unreachable")
    assert event["cause"] == f"the proxy {squid.url(None)} cannot be reached (Connection refused)"


def test_an_https_proxy_by_name_with_no_proxy_and_internal_dns(lab, world):
    inside, direct = world.dns_server(), world.https("git.corp.test")
    squid = behind_squid(lab, also_routed=(inside.address, direct.address, world.private))
    inside.set("proxy.corp.test", squid.address)
    inside.set("git.corp.test", direct.address)
    inside.set("db.test", world.private)
    inside.set("rebound.test", "10.99.0.1", "203.0.113.7")
    lab.resolv_conf.write_text(f"nameserver {inside.address}\n")
    hook = world.https("hooks.test")
    lab.configure(
        upstream_proxy=squid.url(tls=True, host="proxy.corp.test"),
        no_proxy=[".corp.test", "10.20.0.0/16"],
        notify=[{"webhook": "https://hooks.test/ended"}],
    )
    outside, _, _ = (
        world.https("outside.test"),
        world.http("outside.test"),
        world.tcp("db.test", 5432, address=world.private),
    )
    world.udp(None, 123, address=world.private)
    rules = (
        "outside.test",
        "http://outside.test",
        "*.corp.test",
        "rebound.test",
        f"tcp://*.corp.test:{squid.tls_port}",
    )
    private = {"destination": ["tcp://db.test:5432", "udp://db.test:123"], "networks": ["10.20.0.0/16"]}
    flags = contract_flags(lab, *({"destination": r} for r in rules), private, budget={"bytes_out": "20MiB"})
    agent = InCgroup(lab, *flags)

    assert agent.resolve("git.corp.test") == [direct.address] and fetch(agent, "git.corp.test") == 200
    assert (agent.echo("db.test", 5432), agent.datagram("db.test", 123)) == ("ok", b"hello")
    assert all(map(is_synthetic, agent.resolve("outside.test")))
    assert fetch(agent, "outside.test", "/download/5000000") == 200
    assert agent.request("POST", "https://outside.test/echo", "x" * 3_000_000) == 200
    assert outside.received == 3_000_000
    assert agent.request("GET", "http://outside.test/") == 200
    assert agent.addresses("rebound.test") == []
    assert agent.denial(reason="address-guard")["destination"]["ip"] == "10.99.0.1"
    assert refused(agent.attempt("echo", "proxy.corp.test", squid.tls_port))
    assert agent.denial(reason="destination-is-proxy")

    lab.egress("revoke", agent.id, check=True)
    wait_for(lambda: hook.requests, "the webhook")
    squid.wait_for("CONNECT", "hooks.test:443")
    assert {access.target for access in squid.accesses} == {
        "outside.test:443",
        "http://outside.test/",
        "hooks.test:443",
    }


def test_a_proxy_that_inspects_tls_works_through_upstream_ca(make_lab):
    lab = make_lab(system_trust=False)
    squid = behind_squid(lab, inspects=True)
    lab.configure(upstream_ca=squid.ca)
    lab.world.https("tunnel.test"), lab.world.https("api.test")
    urls = "https://tunnel.test/", "https://api.test/v1"
    done = lab.egress("run", *allow("tunnel.test", urls[1]), "--", "curl", "-sS", *urls)
    assert done.stdout == "ok\nok\n", done.stderr
    for url in urls:
        assert squid.wait_for("GET", url).status == 200


def test_a_proxy_that_guards_addresses_lets_any_host_run_and_dns_may_be_silent(lab, world):
    silent = world.dns_server()
    silent.override = lambda query: None
    squid = behind_squid(lab, also_routed=[silent.address])
    lab.configure(proxy_guards_addresses=True, upstream_dns=[silent.address])
    world.https("any.test")
    agent = InCgroup(lab, *allow("listed.test"), "--observe")
    assert fetch(agent, "any.test") == 200
    assert "any.test" in silent.names
    assert refused(agent.attempt("echo", squid.address, squid.port))

    world.http("any.test")
    echoed = agent.command("curl", "-s", "-X", "TRACE", "-H", "Max-Forwards: 0", "http://any.test/")[1]
    assert "proxy-refused" in echoed and "authorization" not in echoed.lower()


def test_a_run_from_before_the_proxy_is_sent_through_it_or_refused(lab, world):
    origin = world.tcp("db.test", 5432)
    world.https("a.test")
    lab.start_daemon()
    plain = InCgroup(lab, *allow("tcp://db.test:5432"))
    denying = InCgroup(lab, *contract_flags(lab, {"destination": "a.test"}, deny=["192.0.2.0/24"]))
    assert plain.resolve("db.test") == [origin.address]
    lab.stop_daemon()
    squid = behind_squid(lab)
    lab.start_daemon()
    assert plain.echo(origin.address, 5432) == "ok"
    squid.wait_for("CONNECT", "db.test:5432")
    assert refused(denying.attempt("request", "GET", "https://a.test/"))
    assert "proxy_guards_addresses" in denying.denial(reason="address-unchecked")["cause"]


def test_tokens_webhooks_and_approved_requests_go_through_it(lab, world):
    squid, hook = behind_squid(lab), world.http("hooks.test")
    world.https("id.test", app=lambda request: Reply(b'{"access_token": "issued-token", "expires_in": 600}'))
    api, late = world.https("api.test"), world.https("late.test")
    secret = lab.write("client-secret", "s3cret", 0o600)
    oauth2 = {"token_url": "https://id.test/token", "client_id": "agents", "client_secret_file": secret}
    lab.configure(credentials={"crm": {"oauth2": oauth2}}, notify=[{"webhook": "http://hooks.test/in?a=b"}])
    trust_node_ca(lab)
    flags = contract_flags(lab, {"destination": "https://api.test/v1", "credential": "crm"})
    agent = InCgroup(lab, *flags, "--on-deny", "hold")
    assert fetch(agent, "api.test", "/v1") == 200
    assert api.requests[0].headers["Authorization"] == "Bearer issued-token"

    agent.begin("request", "GET", "https://late.test/page", timeout=60)
    (held,) = wait_for(lambda: json.loads(lab.egress("pending", "--json").stdout)["pending"])
    wait_for(lambda: hook.requests, "the notice of the held request")
    assert hook.requests[0].path == "/in?a=b" and "Proxy-Authorization" not in hook.requests[0].headers
    assert "late.test" not in world.dns.names
    lab.egress("approve", held["id"], "--by", "dana", "--ticket", "OPS-7", "--once", check=True)
    assert agent.outcome() == 200 and len(late.requests) == 1
    squid.wait_for("CONNECT", "id.test:443")


def test_without_the_setting_a_proxy_variable_gets_a_hint(lab):
    done = lab.egress("run", *allow("a.test"), "--", "true", env={"HTTPS_PROXY": "http://u:secret@p.test"})
    assert "HTTPS_PROXY" in done.stderr and "upstream_proxy" in done.stderr and "secret" not in done.stderr
