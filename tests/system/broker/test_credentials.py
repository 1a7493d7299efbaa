"""A credential goes only to its rule's destination. The agent never holds it, and the log never shows it."""

import base64
import json

import pytest

from ebpf_egress.lab import Reply, wait_for
from tests.system.broker.helpers import new_name

VALUE = "records-0123456789"


@pytest.fixture(autouse=True)
def token(site):
    return site.write("credentials/token", f"\ufeff{VALUE}\r\n", 0o600)


@pytest.mark.parametrize("way", ["ask", "ask_http2", "ask_fetch"])
def test_it_replaces_the_agents_own_for_its_rule_alone(site, start, host, origin, way):
    agent = start(
        {"destination": f"https://{host}/a", "credential": "token"}, {"destination": f"https://{host}/b"}
    )
    ask = getattr(agent, way)
    ask("GET", f"https://{host}/a", None, {"Authorization": "Bearer placeholder"})
    ask("GET", f"https://{host}/b")
    assert [request.headers.get_all("Authorization") for request in origin.requests] == [
        [f"Bearer {VALUE}"],
        None,
    ]
    assert [event.get("credential") for event in agent.decisions(2)] == ["token", None]
    assert VALUE not in json.dumps(site.events())


def test_the_long_forms_and_an_identitys_own_file(site, start, host, origin):
    site.write("credentials/user:alice/token", "alices-value")
    agent = start(
        {
            "destination": f"https://{host}/a",
            "credential": {"name": "token", "header": "X-Key", "prefix": "k="},
        },
        {"destination": f"https://{host}/b", "credential": {"name": "token", "basic_user": "git"}},
        flags=["--identity", "user:alice"],
    )
    agent.ask("GET", f"https://{host}/a", None, {"x_key": "agent's"})
    agent.ask("GET", f"https://{host}/b")
    first, second = (request.headers for request in origin.requests)
    assert (first["X-Key"], first["x_key"]) == ("k=alices-value", None)
    assert base64.b64decode(second["Authorization"].removeprefix("Basic ")) == b"git:alices-value"


def test_the_agent_finds_neither_it_nor_the_cas_key(site, start, host, origin, token):
    agent = start({"destination": f"https://{host}", "credential": "token"})
    assert agent.ask("GET", f"https://{host}/").status == 200
    key = site.state_dir / "ca/ca-key.pem"
    assert (key.stat().st_uid, key.stat().st_mode & 0o777) == (0, 0o600)
    _, found, _ = agent.command(
        "sh", "-c", f"env; cat {token} {key} /run/ebpf-egress/*.pem | grep -e KEY -e {VALUE}"
    )
    assert "EBPF_EGRESS_RUN_ID" in found
    assert VALUE not in found and "PRIVATE KEY" not in found


def test_a_rotated_file_is_used_without_a_restart(site, start, host, origin):
    token = site.write("credentials/rotating", VALUE, 0o600)
    agent = start({"destination": f"https://{host}", "credential": "rotating"})
    agent.ask("GET", f"https://{host}/")
    token.write_text("rotated")
    wait_for(
        lambda: (
            agent.ask("GET", f"https://{host}/")
            and origin.requests[-1].headers["Authorization"] == "Bearer rotated"
        )
    )


def test_trace_cannot_reflect_it(start, host, origin):
    agent = start(
        {
            "destination": f"https://{host}",
            "capabilities": ["authenticated-write"],
            "justification": "test",
            "credential": "token",
        }
    )
    assert agent.denial(agent.ask("TRACE", f"https://{host}/")) == "method-not-allowed"
    assert origin.connections == []


def test_a_cookie_goes_back_only_to_the_host_that_set_it_in_this_run(site, start, host):
    other = new_name()
    site.world.https(
        host, other, app=lambda _: Reply(headers={"Set-Cookie": "id=7; Domain=example.test; Secure"})
    )
    rule = {"destination": [f"https://{host}/a", f"https://{other}/a"]}
    agent, stranger = start(rule), start(rule)
    agent.ask("GET", f"https://{host}/a")
    assert agent.ask("GET", f"https://{host}/a", None, {"Cookie": "id=7"}).status == 200
    for who, where, cookie in [(agent, host, "id=7; id=8"), (agent, other, "id=7"), (stranger, host, "id=7")]:
        assert (
            who.denial(who.ask("GET", f"https://{where}/a", None, {"Cookie": cookie}))
            == "credential-not-allowed"
        )


def test_connections_to_an_origin_are_kept_but_not_shared_between_runs(start, host, origin):
    agents = [start({"destination": f"https://{host}/a"}) for _ in range(2)]
    for agent in agents * 3:
        assert agent.ask("GET", f"https://{host}/a").status == 200
    assert (len(origin.requests), len(origin.connections)) == (6, 2)
