"""Under `--on-deny`, an unlisted host, port, path or method is explained, or waits for a person."""

import json
import shlex

import pytest

from ebpf_egress import client
from ebpf_egress.errors import EgressError
from ebpf_egress.lab import Lab, wait_for
from ebpf_egress.policy.decide.synthetic import UNLISTED_ADDRESSES
from ebpf_egress.runs.holds import MAX_PENDING
from tests.support.agent import refused
from tests.support.contracts import contract_flags
from tests.support.sandboxes import KINDS, Launched
from tests.system.broker.helpers import new_name
from tests.system.operator.helpers import AUTHORITY, egress_json, payloads

HOLD = "--on-deny", "hold"
DANA = {"by": "dana", "ticket": "OPS-7"}


@pytest.fixture(scope="module")
def site():
    with Lab(broker_workers=1) as lab:
        lab.pager = lab.world.https("pager.test")
        headers = lab.write("hook-headers", b"\xef\xbb\xbf# The pager's key\r\nX-Key: s3cret\r\n")
        events = ["held", "denied"]
        lab.configure(notify=[{"webhook": "https://pager.test/", "events": events, "headers_file": headers}])
        lab.start_daemon()
        lab.options = {"config": str(lab.config)}
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


def held(lab, agent, count=1, waiting=1):
    def look():
        found = client.pending(agent.id, config=str(lab.config))
        return len(found) == count and found[0]["waiting"] == waiting and found

    return wait_for(look, f"{count} held denials")[0]


def reconciles(lab, agent):
    agent.finish()
    return client.reconcile(agent.id, **lab.options)["findings"] == []


def test_explain_answers_an_unlisted_name_and_sends_nothing_upstream(site):
    host = new_name()
    origin, witness = site.world.https(host), site.world.witness()
    agent = Launched(site, "--allow", "listed.test", "--on-deny", "explain", "--fail-on-deny")

    assert agent.get(host, "/plain") == "host-not-allowed"
    assert agent.request("POST", f"https://{host}/v1/x", "{}") == 403
    assert refused(agent.attempt("echo", host, 5432))

    assert agent.denial(method="POST", path="/v1/x", host=host)["destination"]["ip"] is None
    assert agent.denial(host=host, port=5432)["reason"] == "host-not-allowed"
    assert client.pending(agent.id, **site.options) == []
    assert agent.addresses("listed.test.corp.test") == []  # The client must go on to the name itself.
    assert witness.packets(origin.address) == [] and host.split(".")[0].encode() not in witness.payload(
        port=53
    )
    assert agent.exit() == 121


@pytest.mark.parametrize("kind", KINDS)
def test_a_held_request_goes_on_when_it_is_approved_and_nothing_else_does(site, kind):
    host = new_name()
    origin, witness = site.world.http(host), site.world.witness()
    agent = KINDS[kind](site, "--allow", "listed.test", *HOLD, "--hold-for", "1m")
    agent.begin("request", "POST", f"http://{host}/v1/x", "x" * 500_000)

    denial = held(site, agent)
    assert denial["rule"] == {"destination": f"http://{host}/v1/x", "exact": True, "methods": ["POST"]}
    assert witness.packets(origin.address) == [] and host.split(".")[0].encode() not in witness.payload(
        port=53
    )
    client.approve(denial["id"], **DANA, **site.options)

    assert agent.outcome() == 200
    assert agent.request("POST", f"http://{host}/v1/x", "{}") == 200
    for method, path in ("POST", "/v1/x/y"), ("DELETE", "/v1/x"):
        agent.begin("request", method, f"http://{host}{path}")
        client.reject(held(site, agent)["id"], by="dana", **site.options)
        assert agent.outcome() == 403
    assert agent.request("DELETE", f"http://{host}/v1/x") == 403  # Nobody is asked a second time.
    assert [len(request.body) for request in origin.requests] == [500_000, 2]
    assert agent.events(event="widened")[0].items() >= (DANA | {"approves": denial["id"]}).items()
    assert len(agent.events(event="held")) == 3
    assert reconciles(site, agent)


@pytest.mark.parametrize("kind", ["run", "veth"])
def test_a_connection_to_an_unlisted_port_or_host_is_held(site, kind):
    listed, other = new_name(), new_name()
    site.world.tcp(listed, 7, handler=lambda sock, _: sock.sendall(b"hi"))
    site.world.tls(other, 5671)
    agent = KINDS[kind](site, "--allow", listed, *HOLD)

    agent.begin("receive", agent.connect(listed, 7), 2)  # The server speaks first.
    denial = held(site, agent)
    assert (denial["reason"], denial["rule"]) == ("port-not-allowed", {"destination": f"tcp://{listed}:7"})
    client.approve(denial["id"], once=True, **DANA, **site.options)
    assert agent.outcome() == b"hi"

    agent.begin("echo", other, 5671, "hello", "tls")
    denial = held(site, agent)
    assert denial["rule"] == {"destination": f"https://{other}:5671"}
    client.approve(denial["id"], **DANA, **site.options)
    assert agent.outcome() == "ok" == agent.echo(other, 5671, "again", "tls")
    assert reconciles(site, agent)


def test_names_that_share_an_address_are_each_held_after_one_is_approved(site):
    hosts = [new_name() for _ in range(UNLISTED_ADDRESSES + 1)]
    origin = site.world.https(*hosts[-2:])
    agent = Launched(site, "--allow", "listed.test", *HOLD)
    *_, first, second = (agent.addresses(host) for host in hosts)
    assert first == second

    for host in hosts[-2:]:
        agent.begin("request", "GET", f"https://{host}/")
        client.approve(held(site, agent)["id"], **DANA, **site.options)
        assert agent.outcome() == 200
    assert agent.request("GET", f"https://{hosts[-2]}/") == 200
    assert len(origin.requests) == 3


def test_the_notification_has_no_link_and_its_command_needs_a_name(site):
    host = new_name()
    site.world.https(host)
    agent = Launched(site, "--allow", "listed.test", *HOLD, "--fail-on-deny")
    agent.begin("request", "GET", f"https://{host}/a.b/@here/{'x' * 200}")

    (notice,) = wait_for(lambda: payloads(site.pager, event="held", run_id=agent.id), "the notification")
    assert site.pager.requests[-1].headers["X-Key"] == "s3cret"
    assert f"`GET {host.replace('.', '[.]')}:443/a[.]b/%40here/xxx" in notice["text"]
    assert len(notice["text"]) < 350 and notice["text"].endswith(notice["approve"])
    assert egress_json(site, "pending", agent.id)["pending"][0]["id"] == notice["id"]
    assert notice["id"] in site.egress("status", check=True).stdout
    pasted = site.egress(*shlex.split(notice["approve"])[1:])
    assert (pasted.returncode, "placeholder" in pasted.stderr) == (2, True)

    site.egress("approve", notice["id"], *AUTHORITY, "--for", "1h", check=True)
    assert (agent.outcome(), agent.exit()) == (200, 0)
    assert agent.events(event="widened")[0]["expires_at"]


def test_once_lets_exactly_one_of_many_like_requests_through(site):
    host = new_name()
    origin = site.world.https(host)
    agent = Launched(site, "--allow", "listed.test", *HOLD)
    agent.begin("each", "request", [["POST", f"https://{host}/pay", "{}"]] * 8, 8)

    denial = held(site, agent, waiting=8)
    site.egress("approve", denial["id"], *AUTHORITY, "--once", check=True)
    client.reject(held(site, agent, waiting=7)["id"], by="dana", **site.options)

    assert agent.outcome() == {"200": 1, "403": 7}
    assert agent.request("POST", f"https://{host}/pay", "{}") == 403
    assert len(origin.requests) == len(agent.events(event="held")) == 1
    assert reconciles(site, agent)


def test_a_client_that_gave_up_is_not_sent_for_and_its_retry_passes(site):
    host = new_name()
    origin = site.world.https(host)
    agent = Launched(site, "--allow", "listed.test", *HOLD)
    assert agent.attempt("request", "POST", f"https://{host}/pay", "first", timeout=2) == "TimeoutError"

    client.approve(held(site, agent, waiting=0)["id"], once=True, **DANA, **site.options)

    assert agent.request("POST", f"https://{host}/pay", "retry") == 200
    assert [request.body for request in origin.requests] == [b"retry"]
    assert agent.denial(held="abandoned")["path"] == "/pay"


def test_only_what_is_unlisted_is_held(site):
    api, gone, banned, private = (new_name() for _ in range(4))
    site.world.https(api, gone, banned)
    site.world.https(private, address=site.world.private)
    rules = [
        {"destination": f"https://{api}/v1", "except": ["/v1/admin"], "payload_class": "none"},
        {"id": "gone", "destination": f"https://{gone}/"},
        {"destination": f"https://{private}/"},
    ]
    agent = Launched(site, *contract_flags(site, *rules, deny=[banned]), *HOLD)
    assert agent.call_broker("/v1/narrow", {"drop": ["gone"]}) == 200

    for method, url, body in (
        *(("GET", f"https://{host}/", None) for host in (banned, gone, private)),
        ("GET", f"https://{api}/v1/admin", None),
        ("GET", f"https://{api}/v1/x", "a body"),
        ("POST", f"https://{api}/v2", "a body that the nearest rule's payload class refuses"),
        ("GET", f"https://{api}/v2/*", None),
        ("GET", f"https://{api}/v2/../v3", None),
        ("GET", f"https://{api}/ghp_{'a' * 36}", None),
    ):
        assert refused(agent.attempt("request", method, url, body)), url
    fetch = {"agent": "tester", "run_id": agent.id, "method": "GET", "url": f"https://{site.world.private}/"}
    assert agent.call_broker("/v1/fetch", fetch) == 403
    assert agent.events(event="held") == []


def test_a_run_has_a_limit_of_entries_and_unanswered_holds_end_in_refusals(site):
    host = new_name()
    agent = Launched(site, "--allow", "listed.test", *HOLD, "--hold-for", "3s")
    count = MAX_PENDING + 8

    outcomes = agent.each("get", [[host, f"/{n}"] for n in range(count)], count)

    assert outcomes == {"host-not-allowed": count}
    wait_for(lambda: len(agent.events(layer="http")) == count, "every denial")
    assert len(agent.events(event="held")) == len(agent.events(held="expired"))
    assert len(agent.events(held="expired")) + len(agent.events(held="over-limit")) == count
    assert len(agent.events(held="expired")) >= MAX_PENDING and agent.events(held="over-limit")
    assert len(payloads(site.pager, event="decision", run_id=agent.id)) <= 5


def test_waiting_counts_against_the_window(site):
    agent = Launched(site, "--allow", "listed.test", *HOLD, "--window", "3s", "--on-terminal", "isolate")

    assert refused(agent.attempt("get", new_name())) or agent.ending()["state"] == "expired"

    assert agent.ending()["state"] == "expired"
    wait_for(lambda: not client.pending(agent.id, **site.options), "the hold to end")


def test_a_denial_that_was_not_held_is_told_at_once_and_mended_by_one_command(site):
    api, new = new_name(), new_name()
    origin = site.world.https(api)
    site.world.https(new)
    agent = Launched(site, "--allow", f"https://{api}/")
    assert agent.attempt("request", "GET", f"https://{new}/") == "unresolved"

    (notice,) = wait_for(lambda: payloads(site.pager, run_id=agent.id), "the notification")
    with pytest.raises(EgressError, match="use --for"):
        client.approve(notice["id"], once=True, **DANA, **site.options)
    site.egress("approve", notice["id"], *AUTHORITY, check=True)
    assert agent.request("GET", f"https://{new}/") == 200

    assert agent.request("POST", f"https://{api}/x", "{}") == 403
    denial = agent.denial(method="POST")
    said = site.egress("widen", agent.id, "--allow", f"https://{api}/x", *AUTHORITY, check=True).stderr
    assert f"still denied: POST https://{api}/x" in said and denial["id"] in said and "GET" in said
    client.approve(denial["id"], once=True, **DANA, **site.options)
    assert [agent.request("POST", f"https://{api}/x", "{}") for _ in range(2)] == [200, 403]
    assert len(origin.requests) == 1
    assert reconciles(site, agent)


def test_each_suggested_rule_allows_its_denial_when_it_is_pasted(site):
    api, old, private, beyond = (new_name() for _ in range(4))
    site.world.https(api, old, beyond)
    site.world.http(api)
    site.world.http(private, address=site.world.private)
    rules = [
        {"destination": [f"https://{api}/", f"http://{api}/"], "capabilities": ["read-only-fetch"]},
        {"destination": f"https://{old}/", "expires_at": "2020-01-01T00:00:00Z"},
        {"destination": f"http://{private}/"},
    ]
    agent = Launched(site, *contract_flags(site, *rules))
    calls = [("POST", f"https://{api}/x", "{}"), ("GET", f"https://{old}/"), ("GET", f"http://{private}/")]
    assert all(refused(agent.attempt("request", *call)) for call in calls)
    assert agent.command("curl", "-s", "--proxy", f"http://{api}:80", f"https://{beyond}/")[0]
    agent.denial(method="CONNECT")

    said = [row["suggestion"] for row in agent.status()["denied"]]
    pasted = [text[len("a rule ") : text.rindex("}") + 1] for text in said]
    lines = "".join(f"- {{id: new-{n}, {rule[1:]}\n" for n, rule in enumerate(pasted))
    client.widen(
        agent.id,
        contracts=site.write("pasted.yaml", f"version: 1\nagent: tester\nrules:\n{lines}"),
        **DANA,
        **site.options,
    )

    assert [agent.request(*call) for call in (*calls, ("GET", f"https://{beyond}/"))] == [200] * 4


def test_an_agents_runs_are_widened_and_revoked_together_on_record(site):
    host = new_name()
    site.world.https(host)
    flags = contract_flags(site, {"destination": "listed.test"}, agent="fleet")
    agents, bystander = [Launched(site, *flags) for _ in range(2)], Launched(site, "--allow", "listed.test")

    site.egress("widen", "--agent", "fleet", "--allow", host, *AUTHORITY, check=True)
    assert [agent.attempt("request", "GET", f"https://{host}/") for agent in (*agents, bystander)] == [
        *(200, 200, "unresolved")
    ]
    done = site.egress("revoke", "--agent", "fleet", *AUTHORITY, "--json", check=True)

    assert {run["id"] for run in json.loads(done.stdout)["runs"]} == {agent.id for agent in agents}
    assert all(agent.ending().items() >= (DANA | {"state": "revoked"}).items() for agent in agents)
    assert (site.egress("revoke", "--agent", "fleet").returncode, bystander.exit()) == (1, 0)


@pytest.mark.parametrize("action", ["isolate", "freeze"])
def test_a_sandbox_that_nobody_reauthorizes_is_killed(site, action):
    flags = "--allow", "listed.test", "--window", "0.5s", "--on-terminal", action, "--kill-after", "0.5s"

    assert site.egress("run", *flags, "--", "sleep", "170").returncode == 124


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--hold-for", "1m"), "--hold-for needs --on-deny hold"),
        ((*HOLD, "--hold-for", "soon"), "write a duration"),
        ((*HOLD, "--observe"), "leave one out"),
        (("--kill-after", "1m"), "needs --on-terminal isolate or freeze"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(site, flags, cause):
    done = site.egress("run", "--allow", "listed.test", *flags, "--", "true")

    assert (done.returncode, cause in done.stderr) == (125, True), done.stderr
