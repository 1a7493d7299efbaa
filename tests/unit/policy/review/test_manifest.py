import json
import re

import pytest

from tests.support.policies import contract

TOOLS = """
    tools:
      - {name: read, origins: [https://a.test], methods: [GET]}
      - {name: save, origins: [https://a.test/v1/notes], methods: [POST]}
      - {name: sql, origins: ["tcp://db.test:5432"]}
      - {name: calculator}
"""
API = "destination: a.test/v1, justification: T, methods: "
DB = "destination: 'tcp://db.test:5432'"


@pytest.mark.parametrize(
    ("rules", "drift"),
    [
        ([API + "[GET, HEAD, POST]", DB], []),
        ([API + "[GET]", DB], [("missing", "m.yaml", 4, "uses POST https://a.test/v1/notes")]),
        ([API + "[GET, POST]"], [("missing", "m.yaml", 5, '"sql" uses tcp://db.test:5432')]),
        ([API + "[GET, POST, DELETE]", DB], [("unused", "c.yaml", 4, "no tool uses DELETE")]),
        ([API + "[GET, POST]", DB, "destination: b.test"], [("unused", "c.yaml", 6, "https://b.test")]),
    ],
)
def test_drift_both_ways(cli, rules, drift):
    files = {"c.yaml": contract(*rules), "m.yaml": TOOLS}
    result = cli("validate", "c.yaml", "--manifest", "m.yaml", "--json", files=files)
    assert result.status == bool(drift)
    for found, (*where, message) in zip(result.json["drift"], drift, strict=True):
        assert [found["kind"], found["file"], found["line"]] == where
        assert message in found["message"]


@pytest.mark.parametrize("section", ["mcpServers", "servers"])
def test_the_remote_servers_of_an_mcp_config(cli, section):
    servers = {
        "local": {"command": "npx", "args": ["files", "https://not-a-server.test"]},
        "allowed": {"type": "http", "url": "https://ok.test/mcp"},
        "read-only": {"url": "https://me:hunter2@reads.test/mcp?key=hunter2"},
        "keyed": {"url": "https://ok.test/mcp", "headers": {"Authorization": "Bearer hunter2"}},
        "bridged": {"command": "npx", "args": ["-y", "mcp-remote", "https://far.test/sse"]},
    }
    rules = contract(
        "destination: ok.test/mcp, methods: [GET, POST, DELETE], justification: T", "destination: reads.test/"
    )
    files = {"c.yaml": rules, "mcp.json": json.dumps({section: servers}, indent="\t")}
    result = cli("validate", "c.yaml", "--manifest", "mcp.json", files=files)
    assert result.status == 1
    assert re.findall('drift: MCP server "(.*?)"', result.err) == ["read-only", "keyed", "bridged"]
    assert "hunter2" not in result.err


def test_a_bad_manifest_is_an_error(cli):
    files = {"c.yaml": contract(), "m.yaml": "tools:\n- {name: x, origin: a.test}"}
    result = cli("validate", "c.yaml", "--manifest", "m.yaml", files=files)
    assert (result.status, result.err) == (
        2,
        'm.yaml:2: tool: unknown key "origin"; did you mean "origins"?\n',
    )
