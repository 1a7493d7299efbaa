import json

import pytest

from tests.support.policies import load, reason

SMOKESCREEN = """
    version: v1
    services:
      - {name: billing, project: p, action: enforce, allowed_domains: [pay.test, "*.bank.test"]}
      - {name: crawler, action: report, allowed_domains: [news.test], allowed_external_proxies: [proxy.test]}
    default: {action: enforce}
    global_allow_list: [status.test]
    global_deny_list: [bad.test, old.bank.test]
"""
CILIUM = """
    apiVersion: v1
    kind: ConfigMap
    ---
    apiVersion: cilium.io/v2
    kind: CiliumNetworkPolicy
    metadata: {name: worker}
    spec:
      endpointSelector: {matchLabels: {app: worker}}
      egress:
        - toEndpoints: [{matchLabels: {k8s-app: kube-dns}}]
          toPorts: [{ports: [{port: "53", protocol: ANY}], rules: {dns: [{matchPattern: "*"}]}}]
        - toFQDNs: [{matchName: api.test}, {matchPattern: "*.cdn.test"}]
          toPorts: [{ports: [{port: "443", protocol: TCP}, {port: "9000", endPort: 9001, protocol: UDP}]}]
        - toFQDNs: [{matchName: all.test}]
        - toFQDNs: [{matchName: web.test}]
          toPorts:
            - ports: [{port: "80", protocol: TCP}]
              rules: {http: [{method: GET, path: /public/.*}, {method: POST, path: "/v[12]/x"}]}
        - toCIDR: [203.0.113.0/24]
          toPorts: [{ports: [{port: "22", protocol: TCP}]}]
        - toCIDRSet: [{cidr: 198.51.100.0/24, except: [198.51.100.0/28]}]
      egressDeny:
        - toCIDR: [203.0.113.0/28]
"""


@pytest.fixture
def imported(cli):
    def run(text, *flags, allows, denies):
        result = cli("import", "source", *flags, files={"source": text})
        assert result.status == 0, result.err
        policy = load(result.out)
        assert [line for line in allows.split(", ") if reason(policy, line) != "allowed"] == []
        assert [line for line in denies.split(", ") if reason(policy, line) == "allowed"] == []
        return policy, result.err

    return run


def test_a_plain_list(imported):
    text = "\ufeff# CI\r\nA.test:443 a.test:80\r\n\r\ngit.test:22  # ssh\r\n"
    text += "- *.b.test\r\n.c.test, cp*.d.test\r\ne.test:x\r\n"
    policy, notes = imported(
        text,
        allows="POST a.test, POST http://a.test, tcp://git.test:22, x.b.test, c.test, x.y.c.test, cp1.d.test",
        denies="git.test, b.test, x.y.b.test, d.test, e.test, http://c.test",
    )
    assert [rule.id for rule in policy.rules][:3] == ["a.test", "git.test", "any.b.test"]
    assert 'source:5: note: "*." matches one label' in notes
    assert "source:7: note: left out" in notes


def test_deep_wildcards_and_lists_in_json_or_yaml(imported):
    for text in (
        '["*.a.test:443"]',
        '[{"endpoints": ["*.a.test"]}]',
        "allowed-endpoints: >\n  *.a.test:443\n",
    ):
        assert imported(text, "--deep-wildcards", allows="x.y.a.test", denies="a.test")[1] == ""


def test_smokescreen(imported):
    policy, notes = imported(
        SMOKESCREEN,
        *("--select", "billing"),
        allows="pay.test, http://pay.test, x.y.bank.test, old.bank.test, status.test",
        denies="bank.test, news.test, bad.test",
    )
    assert policy.agent == "billing"
    assert "any port" in notes
    _, notes = imported(SMOKESCREEN, "--agent", "crawler", allows="news.test, any.test", denies="bad.test")
    assert 'the action "report" allows any host' in notes
    assert 'left out "allowed_external_proxies"' in notes
    imported(SMOKESCREEN, "--select", "default", allows="status.test", denies="pay.test")


def test_sandbox_runtime(imported):
    network = {
        "allowedDomains": ["*.a.test", "b.test:22"],
        "deniedDomains": ["*.no.a.test"],
        "allowLocalBinding": True,
    }
    _, notes = imported(
        json.dumps({"network": network, "filesystem": {}}),
        allows="x.y.a.test, http://x.a.test, tcp://b.test:22",
        denies="a.test, x.y.no.a.test, b.test",
    )
    assert 'left out "allowLocalBinding"' in notes
    assert 'left out "filesystem"' in notes


def test_cilium(imported):
    policy, notes = imported(
        CILIUM,
        allows="api.test, x.cdn.test, udp://api.test:9001, all.test, http://web.test/public/a, "
        "tcp://203.0.113.99:22",
        denies="x.y.cdn.test, udp://api.test:9002, http://api.test, POST http://web.test/v1/x, "
        "http://web.test/a, tcp://203.0.113.1:22, tcp://198.51.100.99:443",
    )
    assert policy.agent == "worker"
    for cause in ("endpointSelector", "own resolver", "all ports", "the http rule on line 19", "toCIDRSet"):
        assert cause in notes


def test_several_allowlists_are_never_joined(cli):
    result = cli("import", "acl.yaml", files={"acl.yaml": SMOKESCREEN})
    assert (result.status, result.out) == (2, "")
    assert "3 allowlists (billing, crawler, default)" in result.err
    assert cli("import", "acl.yaml", "-o", "out/").out.count("wrote") == 3
    assert cli("validate", "out").status == 0


def test_an_existing_file_is_not_overwritten(cli, tmp_path):
    assert cli("import", "list", "-o", "c.yaml", files={"list": "a.test", "c.yaml": "mine"}).status == 2
    assert (tmp_path / "c.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "found no allowlist"),
        ("name: something else", "found no allowlist"),
        ('{"allowedDomains": ["a.test"], "deniedDomains": ["a b"]}', "cannot carry over the denial"),
        ("services: [{name: x, action: enforced}]", "must be enforce"),
    ],
)
def test_what_cannot_be_imported_safely_is_an_error(cli, text, cause):
    result = cli("import", "source", files={"source": text})
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
