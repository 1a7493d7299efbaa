import json
import re

import pytest
import yaml

from ebpf_egress.policy.review.lint import unchecked_by_tunnels, warnings
from tests.support.policies import EXAMPLES, NOW, ROOT, contract, policy

AT = ("--at", "2027-01-01")
TICKET = "justification: T, expires_at: 2028-01-01T00:00:00Z"
READS = "capabilities: [read-only-fetch]"


@pytest.mark.parametrize(
    ("rules", "warning"),
    [
        (["destination: a.test/x, expires_at: 2026-12-31T00:00:00Z"], "expired at 2026-12-31T00:00:00Z"),
        (["destination: a.test/x, expires_at: 2027-01-14T00:00:00Z"], "expires soon"),
        (["destination: a.test"], "add justification and expires_at"),
        (["destination: 'tcp://a.test:22', justification: T"], "add expires_at"),
        (["destination: a.test/x/y", "destination: '*.test/x', class: c"], 'rule "r2" already permits'),
        (["destination: a.test/x", "destination: a.test/x"], '"r2": shadowed: rule "r1"'),
        (["destination: a.test/x", f"destination: a.test, {TICKET}"], 'the tunnel "r2"'),
        (["destination: '*.a.test/x'", f"destination: b.a.test, {TICKET}"], 'the tunnel "r2"'),
        (["destination: no.test/x"], "deny names no.test"),
        ([f"destination: 'https://**', {READS}"], "any public host"),
        ([f"destination: '**.co.xx', {READS}"], "anyone can get a name"),
        ([f"destination: 'tcp://203.0.0.0/8:22', {TICKET}"], "a /8 network"),
        (["destination: a.test/x, networks: [0.0.0.0/0]"], "address guard off"),
        ([f"destination: 'udp://a.test:53', {TICKET}"], "port 53"),
        (["destination: 'http://a.test', credential: t"], "clear text"),
        (["destination: '*.a.test', credential: t"], "every host that matches"),
        (["destination: a.test, credential: other"], "not in budget.credentials"),
        (["destination: a.test, capabilities: [file-transfer-inbound]"], "alone it allows nothing"),
        ([f"destination: a.test, methods: [PUT], {READS}, {TICKET}"], "permit no PUT"),
        (["destination: [a.test, b.test/x]"], "all are inspected"),
    ],
)
def test_warnings(rules, warning):
    found = warnings(policy(*rules, top="deny: [no.test]\nbudget: {credentials: [t]}"), NOW)
    about = [problem for problem in found if warning in problem.message]
    assert len(about) == 1, found
    assert about[0].place.line in (4, 5)


def test_a_more_specific_rule_that_adds_something_is_not_shadowed():
    wide = "destination: a.test/"
    assert not warnings(policy(wide, "destination: a.test/x, credential: t"), NOW)
    assert not warnings(policy(f"{wide}, {TICKET}", "destination: a.test/x"), NOW)


def test_widen_warns_only_of_its_own_rules():
    rules = policy("destination: a.test/x", "destination: a.test", "destination: b.test")
    assert [len(list(unchecked_by_tunnels(rules, [rule], NOW))) for rule in rules.rules] == [1, 1, 0]


def test_exit_codes(cli):
    files = {"ok.yaml": contract("destination: a.test/x"), "warn.yaml": contract("destination: a.test")}
    assert cli("validate", "--strict", "ok.yaml", files=files) == (0, "1 file, 0 errors, 0 warnings\n", "")
    assert cli("validate", "ok.yaml", "warn.yaml").status == 0
    strict = cli("validate", "--strict", "warn.yaml")
    assert strict.status == 1
    assert strict.err.startswith('warn.yaml:4: warning: rule "r1": ')


def test_every_files_errors_are_reported_together(cli):
    files = {
        "a.yaml": contract("destination: a.test, method: [GET]"),
        "s.yaml": "version: 1\ncontract: gone.yaml",
    }
    result = cli("validate", "--json", "a.yaml", "missing.yaml", "s.yaml", files=files)
    assert (result.status, result.json["valid"]) == (2, False)
    places = [(error["file"], error["line"]) for error in result.json["errors"]]
    assert places == [("a.yaml", 4), ("missing.yaml", None), ("s.yaml", 2)]


def test_a_spec_is_checked_against_its_contract(cli):
    files = {
        "d/c.yaml": contract("destination: a.test/x", top="budget: {window: 1m}"),
        "d/s.yaml": "version: 1\ncontract: c.yaml\nbudget: {window: 1h}",
    }
    result = cli("validate", "d/s.yaml", files=files)
    assert result.status == 2
    assert result.err.startswith("d/s.yaml:3: window: 1h is more than the 1m")


def test_an_exception_is_checked_with_its_agents_contract(cli):
    files = {
        "d/c.yaml": contract(top="payload_classes: {small: {max_bytes: 1KiB}}"),
        "d/x.yaml": "requesting_agent: a\ndestination: a.test\npayload_class: small",
    }
    for arguments in (["d"], ["d/x.yaml", "d/c.yaml"]):
        result = cli("validate", *arguments, files=files)
        assert result.status == 0
        assert "an exception should have a ticket and an expiry" in result.err


def test_a_contracts_text_cannot_drive_the_terminal(cli):
    result = cli("validate", "c.yaml", files={"c.yaml": contract('destination: a.test, "\\e[2J\\nx": 1')})
    assert "\x1b" not in result.err
    assert result.err.count("\n") == 1


def test_the_pre_commit_hook_takes_the_examples_and_passes_them(cli):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    files = sorted(path for path in EXAMPLES.rglob("*") if re.search(hook["files"], str(path)))
    assert files == sorted(path for path in EXAMPLES.rglob("*.yaml") if path.parent.name != "manifests")
    result = cli(*hook["entry"].split()[1:], *files, *AT, "--json")
    assert result.status == 0
    assert [w["message"] for w in result.json["warnings"]] == [
        'rule "web": very broad: https://** is any public host'
    ]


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
