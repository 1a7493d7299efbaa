"""An import allows no more than its source did, and what it cannot read is an error."""

import pytest

from tests.support.policies import load, reason

CILIUM = """
---
kind: CiliumNetworkPolicy
apiVersion: cilium.io/v2
metadata: {{name: {name}, namespace: {namespace}}}
spec: {{endpointSelector: {{matchLabels: {{app: {app}}}}}, {rules}}}
"""
ALLOW = "egress: [{toCIDR: [203.0.113.0/24], toPorts: [{ports: [{port: '22', protocol: TCP}]}]}]"


def cilium(rules=ALLOW, name="worker", namespace="prod", app="worker"):
    return CILIUM.format(name=name, namespace=namespace, app=app, rules=rules)


@pytest.fixture
def convert(cli):
    return lambda text, *flags: cli("import", "source", *flags, files={"source": text})


def allowed(result, *lines):
    assert result.status == 0, result.err
    policy = load(result.out)
    return [line for line in lines if reason(policy, line) == "allowed"]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a.test\n.\n", 2),
        ("a.test\n..\n", 2),
        ("acl bad dstdomain .b.test\nhttp_access deny bad\n", 1),
        ("a.test\n[blocked]\nb.test\n", 2),
        ("a.test\n!b.test\n", 2),
        ("||b.test^\n", 1),
        ("address=/b.test/\n", 1),
        ("127.0.0.1 b.test\n", 1),
        (cilium(f"{ALLOW}, egressDeny: [{{toEntities: [world]}}]"), 6),
        (cilium(f"{ALLOW}, egressDeny: [{{toPorts: [{{ports: [{{port: '22'}}]}}]}}]"), 6),
        ('{"allowedDomains": ["a.test"\n\n "b.test"]}', 3),
    ],
)
def test_a_source_that_cannot_be_carried_over_safely_is_refused(convert, text, line):
    result = convert(text)
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith(f"source:{line}: ")


def test_a_url_in_a_list_permits_every_method(convert):
    lines = ("CONNECT b.test", "POST c.test/api/x", "c.test/other")
    assert allowed(convert("https://b.test/\nhttps://c.test/api\n"), *lines) == list(lines[:2])


def test_cilium_policies_with_one_name_can_be_selected(convert):
    other = ALLOW.replace("203.0.113", "198.51.100")
    lines = ("tcp://203.0.113.9:22", "tcp://198.51.100.9:22")
    assert allowed(
        convert(cilium() + cilium(other, namespace="test"), "--select", "test/worker"), *lines
    ) == [lines[1]]
    assert allowed(convert(cilium() + cilium(other), "--select", "worker-1"), *lines) == [lines[0]]


@pytest.mark.parametrize(("app", "is_allowed"), [("worker", False), ("other", True)])
def test_a_denial_in_another_cilium_policy_binds_the_pods_that_it_selects(convert, app, is_allowed):
    text = cilium() + cilium("egressDeny: [{toCIDR: [203.0.113.0/28]}]", name="guard", app=app)
    assert bool(allowed(convert(text, "--select", "worker"), "tcp://203.0.113.9:22")) == is_allowed


def test_claude_codes_settings_with_comments(convert):
    text = """// Shared by the team \\ud83d\\ude80
    {"note": "\\ud83d\\ude80 https://x.test", /* was: "b.test" */
     "sandbox": {"network": {"allowedDomains": [
        "*.a.test", // "c.test"
     ]}}}"""
    result = convert(text)
    assert allowed(result, "x.y.a.test", "b.test", "c.test") == ["x.y.a.test"]
    assert "source:4: note: a host with no port" in result.err


def test_each_job_of_a_workflow_has_its_own_list(convert):
    text = """
        on: push
        jobs:
          build:
            steps:
              - uses: step-security/harden-runner@v2
                with:
                  allowed-endpoints: >
                    a.test:443
                    git.test:22
          deploy:
            steps: [{with: {allowed-endpoints: "b.test:443"}}]
          lint:
            steps: [{run: make lint}]
    """
    assert "2 allowlists (build, deploy)" in convert(text).err
    lines = ("a.test", "tcp://git.test:22", "b.test")
    assert allowed(convert(text, "--select", "build"), *lines) == list(lines[:2])


def test_an_openshell_policy(convert):
    text = """
        version: 1
        network_policies:
          tools:
            endpoints:
              - {host: plain.test, port: 443}
              - {host: read.test, port: 443, protocol: rest, access: read-only}
              - {host: part.test, port: 443, protocol: rest, access: full, deny_rules: [{path: /admin}]}
              - {host: graph.test, port: 443, protocol: graphql, access: read-only, path: /graphql}
              - host: git.test
                port: 443
                protocol: rest
                rules:
                  - allow: {method: GET, path: "/**/info/refs*"}
                  - allow: {method: PUT, path: "/files/**"}
                  - allow: {method: POST, path: /hook}
                  - allow: {method: POST, path: /ask, query: {team: a}}
            binaries: [{path: /usr/bin/git}]
    """
    passing = [
        "CONNECT plain.test",
        "read.test/x",
        "git.test/a/b/info/refs",
        "PUT git.test/files/a/b",
        "POST git.test/hook",
    ]
    refused = [
        "POST read.test/x",
        "part.test/admin",
        "git.test/a/b",
        "PUT git.test/files",
        "POST git.test/hook/x",
        "POST git.test/ask",
    ]
    result = convert(text)
    assert allowed(result, *passing, *refused) == passing
    assert "graphql:\n  - query\n" in result.out and "deny_rules" in result.err


def test_a_source_of_which_nothing_carries_over_is_an_error(convert):
    result = convert(
        "endpoints: [{host: a.test, port: 443, rules: [{allow: {method: GET, path: '/bot*/**'}}]}]"
    )
    assert (result.status, result.out) == (2, "")
    assert 'left out "/bot*/**"' in result.err


def test_a_manifest_may_be_json_with_comments(cli):
    manifest = '{\n // "old": {"url": "https://old.test/mcp"},\n "servers": {\n"\\ud83d\\ude80": {"url": "https://m.test/mcp"},},}'
    files = {"c.yaml": "version: 1\nagent: a\n", "mcp.json": manifest}
    drift = cli("validate", "c.yaml", "--manifest", "mcp.json", "--json", files=files).json["drift"]
    assert [(each["line"], "\U0001f680" in each["message"]) for each in drift] == [(4, True)]
