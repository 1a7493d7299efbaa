"""A run that reads private data has lost its ways out by the time that the origin hears of the read."""

import contextlib
import json
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebpf_egress.lab import wait_for
from tests.support.contracts import contract_flags
from tests.support.sandboxes import InCgroup
from tests.system.broker.helpers import WRITES, expect_cut, new_name, read_answer


@pytest.fixture
def crm(site):
    name = new_name()
    return name, site.world.https(name)


def test_the_first_use_cuts_open_flows_and_is_logged(site, start, host, origin, crm):
    sink = site.world.sink(raw := new_name(), 9)
    agent = start(
        {"id": "crm", "destination": f"{crm[0]}/v1", "then_drop": ["out"]},
        {"class": "out", "destination": host, **WRITES},
        {"class": "out", "destination": f"tcp://{raw}:9"},
    )
    assert agent.denial(agent.ask("GET", f"https://{crm[0]}/other")) == "path-not-allowed"
    upload, stream = agent.tls(host), agent.connect(raw, 9)
    upload.sendall(f"POST / HTTP/1.1\r\nHost: {host}\r\nContent-Length: 99\r\n\r\nbefore".encode())
    stream.sendall(b"before")
    wait_for(lambda: origin.received == sink.received == len("before"))
    assert agent.ask("GET", f"https://{crm[0]}/v1/7").status == 200
    with contextlib.suppress(ConnectionError):
        stream.sendall(b"private")
    expect_cut(stream)
    assert b"rule-dropped" in upload.recv(9999)
    assert agent.ask("GET", f"https://{crm[0]}/v1/8").status == 200
    [event] = site.events(run_id=agent.id, event="narrowed")
    assert (event["by"], event["rule"], event["drop"]) == ("rule", "crm", ["out"])
    assert origin.received == sink.received == len("before")


def test_of_many_readers_at_once_none_can_write_what_it_read(start, host, origin, crm):
    agent = start(
        {"destination": f"{crm[0]}/v1", "then_drop": ["out"]}, {"id": "out", "destination": host, **WRITES}
    )
    pairs = [(agent.http(f"https://{crm[0]}/"), agent.http(f"https://{host}/")) for _ in range(12)]

    def leak(pair):
        assert agent.ask("GET", f"https://{crm[0]}/v1/7", on=pair[0]).status == 200
        return agent.denial(agent.ask("POST", f"https://{host}/", b"private", on=pair[1]))

    with ThreadPoolExecutor(len(pairs)) as threads:
        assert set(threads.map(leak, pairs)) == {"rule-dropped"}
    assert origin.requests == []


def test_of_two_rules_that_drop_each_other_one_is_used(start, host, origin, crm):
    agent = start(
        {"id": "crm", "destination": f"{crm[0]}/", "then_drop": ["web"]},
        {"id": "web", "destination": f"{host}/", "then_drop": ["crm"]},
    )
    connections = [agent.http(f"https://{name}/") for name in (crm[0], host)]
    for connection in connections:
        connection.request("GET", "/")
    assert sorted(connection.getresponse().status for connection in connections) == [200, 403]
    assert len(origin.requests) + len(crm[1].requests) == 1


@pytest.fixture
def member(site, host, origin, crm):
    """Give a function that attaches a sandbox, which may read the CRM and echo to the host, or is a child."""
    site.world.tcp(host, 7)
    rules = (
        {"destination": f"{crm[0]}/v1", "then_drop": ["out"]},
        {"id": "out", "destination": f"tcp://{host}:7"},
    )

    def member(*flags, **keys):
        return InCgroup(site, *flags, *([] if "--within" in flags else contract_flags(site, *rules, **keys)))

    return member


def reads(site, agent, name):
    context = ssl.create_default_context(cafile=site.state_dir / "ca/ca.pem")
    with context.wrap_socket(agent.take_socket(name, 443), server_hostname=name) as sock:
        sock.sendall(f"GET /v1/7 HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
        return read_answer(sock).status == 200


def test_a_childs_read_takes_from_its_whole_family(site, member, host, crm):
    parent, stranger = member(), member()
    own = contract_flags(site, {"id": "renamed", "destination": f"{crm[0]}/v1/7"})
    child, sibling = member("--within", parent.id, *own), member("--within", parent.id)
    flow = sibling.connect(host, 7)
    assert reads(site, child, crm[0])
    assert sibling.attempt("exchange", flow) != "ok"
    others = [parent, sibling, member("--within", parent.id), stranger]
    assert [agent.attempt("echo", host, 7) == "ok" for agent in others] == [False, False, False, True]


@pytest.mark.parametrize("per", ["run", "task"])
def test_it_covers_the_task_and_survives_a_retry(site, member, host, crm, per):
    reader, parallel, other = (
        member("--task", key, budget={"per": per}) for key in (host, host, f"{host}-2")
    )
    assert parallel.echo(host, 7) == "ok"
    assert reads(site, reader, crm[0])
    assert parallel.attempt("echo", host, 7) != "ok"
    reader.finish()
    parallel.finish()
    retry = member("--task", host, budget={"per": per})
    assert [agent.attempt("echo", host, 7) == "ok" for agent in (retry, other)] == [False, True]


@pytest.mark.parametrize("by_name", [True, False])
def test_a_tcp_rule_drops_before_its_servers_greeting(site, start, host, origin, by_name):
    server = site.world.tcp(name := new_name(), 5432, handler=lambda sock, _: sock.sendall(b"private"))
    database = name if by_name else server.address
    agent = start(
        {"destination": f"tcp://{database}:5432", "then_drop": ["out"]},
        {"id": "out", "destination": host, **WRITES},
    )
    writer = agent.http(f"https://{host}/")
    assert agent.ask("POST", f"https://{host}/", b"public", on=writer).status == 200
    assert agent.connect(database, 5432).recv(7) == b"private"
    assert agent.denial(agent.ask("POST", f"https://{host}/", b"private", on=writer)) == "rule-dropped"


def test_a_proposal_keeps_the_drops_and_the_limits_on_paths(site, start, host, origin, crm):
    sink = site.world.sink(raw := new_name(), 5001)
    agent = start(
        {
            "id": "crm",
            "destination": f"{crm[0]}/v1",
            "except": ["/v1/a/keys", "/v1/b"],
            "then_drop": ["out", "idle"],
        },
        {"id": "out", "destination": f"{host}/pulls", "exact": True, **WRITES},
        {"id": "idle", "destination": f"{host}/idle"},
        {"id": "ftp", "destination": f"tcp://{raw}:5000-5100"},
        agent="proposer",
    )
    agent.connect(raw, 5001).sendall(b"data")
    assert agent.ask("POST", f"https://{host}/pulls", b"a").status == 200
    assert agent.ask("GET", f"https://{crm[0]}/v1/a/7").status == 200
    agent.decisions(2)
    wait_for(lambda: sink.received and site.events(run_id=agent.id, event="decision", rule="ftp", port=5001))
    proposal = site.egress("propose", "--agent", "proposer", "--json", check=True).stdout
    rules = {rule["id"]: rule for rule in json.loads(proposal)["rules"]}
    assert (rules["crm"]["then_drop"], rules["crm"]["except"]) == (["out"], ["/v1/a/keys"])
    assert (rules["out"]["exact"], rules["ftp"]["destination"]) == (True, f"tcp://{raw}:5000-5100")
    site.egress("validate", site.write("proposed.yaml", proposal), check=True)
