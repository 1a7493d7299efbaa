import json

import pytest

from ebpf_egress.policy.matchers.mcp import McpAccess
from ebpf_egress.policy.matchers.operations import allowing, loggable
from tests.support.operations import allows
from tests.support.policies import policy

ACCESS = "mcp: {tools: [search, 'get_*'], resources: ['file:///docs/*']}"
RULES = policy(f"destination: a.test/mcp, {ACCESS}, justification: T")


def call(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


SEARCH = call("tools/call", name="search")


@pytest.mark.parametrize(
    ("message", "headers", "allowed"),
    [
        (call("initialize"), {}, True),
        ({"id": 1, "result": {}}, {}, True),
        ([SEARCH, call("tools/call", name="get_a", arguments={"name": "rm"})], {}, True),
        (SEARCH, {"Mcp-Method": "tools/call", "Mcp-Name": "=?base64?c2VhcmNo?="}, True),
        (call("resources/read", uri="file:///docs/a"), {}, True),
        (call("tools/call", name="rm"), {}, False),
        ({"method": "tools/call", "params": {"name": "rm"}}, {}, False),
        ([SEARCH, call("tools/call", name="rm")], {}, False),
        (call("tools/call", name="search", Name="rm"), {}, False),
        (call("tools/call", name=["search"]), {}, False),
        ({"id": 1, "result": {}, "METHOD": "tools/call"}, {}, False),
        (SEARCH | {"param\u017f": {"name": "rm"}}, {}, False),
        (SEARCH, {"Mcp-Name": "rm"}, False),
        (call("ping"), {"Mcp-Method": "tools/call"}, False),
        (call("ping"), {"Mcp_Name": "rm"}, False),
        (call("resources/read", uri="file:///docs/%2e%2e/key"), {}, False),
        (call("prompts/get", name="a"), {}, False),
        (call("completion/complete", ref={"type": "ref/prompt", "name": "a"}), {}, False),
        (call("subscriptions/listen", notifications={"resourceSubscriptions": ["file:///key"]}), {}, False),
        (call("tools/call search"), {}, False),
        (call("vendor/exec"), {}, False),
    ],
)
def test_messages(message, headers, allowed):
    assert allows(RULES, "POST /mcp", json.dumps(message).encode(), headers=headers) == allowed


def test_a_session_can_be_streamed_and_ended():
    assert [allows(RULES, f"{method} /mcp") for method in ("GET", "DELETE", "PUT")] == [True, True, False]


def test_a_method_cannot_pass_for_another_protocols_operation():
    rule = "destination: a.test/mcp, justification: T, "
    rules = policy(rule + ACCESS, rule + "graphql: query")
    assert not allows(
        rules, "POST /mcp", json.dumps({"method": "query.a", "query": "mutation { a }"}).encode()
    )


def test_an_agents_text_never_becomes_a_pattern():
    assert allowing(["tools/call rm"]) == McpAccess(("rm",))
    assert allowing(["tools/call *"]) is None
    assert allowing(loggable(["tools/call " + "a" * 999])) is None
