"""`redact` and `cookies: strip`, seen from the origin."""

import json

import pytest

from ebpf_egress.lab.origins import Reply
from tests.support.contracts import contract_flags
from tests.support.model_api import ANSWER, ModelApi
from tests.support.real_clients import model_turn
from tests.system.broker.helpers import WRITES

TOKEN = "ghp_" + "a1" * 18
SCHEMA = {"type": "object", "required": ["messages"], "properties": {"tools": False}}
CLASSES = {"prompt": {"redact": ["secrets"], "json_schema": SCHEMA}}
JSON = {"Content-Type": "application/json"}


def test_a_20_mb_model_request_is_masked_and_held_to_its_schema(start, host, origin):
    agent = start({"destination": host, "payload_class": "prompt", **WRITES}, payload_classes=CLASSES)
    messages = [{"role": "user", "content": 'He said, "read this".\n' * 400}] * 2100
    body = json.dumps({"messages": [*messages, {"content": f"a\n{TOKEN}\nb"}]}).encode()
    assert len(body) > 20_000_000
    connection = agent.http(f"https://{host}/")
    connection.sock.settimeout(120)
    assert agent.ask("POST", f"https://{host}/v1", body, JSON, on=connection).status == 200
    assert origin.requests[0].body == body.replace(TOKEN.encode(), b"REDACTED")
    assert agent.decisions(1)[0]["redacted"] == 1
    body = json.dumps({"messages": messages, "tools": []})
    assert (
        agent.denial(agent.ask("POST", f"https://{host}/v1", body, JSON, on=connection)) == "schema-mismatch"
    )


def test_an_sdks_conversation_goes_on_without_its_secret(site, host):
    site.world.https(host, app=(api := ModelApi()))
    rule = {"destination": host, "payload_class": "prompt", "credential": "own", **WRITES}
    turn = model_turn("anthropic", f"https://{host}", prompt=f"I found {TOKEN} here")
    result = site.egress("run", *contract_flags(site, rule, payload_classes=CLASSES), "--", *turn, check=True)
    assert ANSWER in result.stdout
    assert "I found REDACTED here" in str(api.calls)


@pytest.mark.parametrize("ask", ["ask", "ask_http2"])
def test_only_the_origins_own_cookies_reach_it(site, start, host, ask):
    origin = site.world.https(host, app=lambda request: Reply(headers={"Set-Cookie": "given=1"}))
    agent = start({"destination": host, "cookies": "strip"})
    for cookies in ("mine=2", "mine=2; given=1; given=3", "given=1"):
        assert getattr(agent, ask)("GET", f"https://{host}/", None, {"Cookie": cookies}).status == 200
    assert [request.headers.get_all("Cookie") for request in origin.requests] == [
        None,
        ["given=1"],
        ["given=1"],
    ]
    assert [event.get("cookies_stripped", False) for event in agent.decisions(3)] == [True, True, False]
