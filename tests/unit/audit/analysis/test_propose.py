import pytest
import yaml

from ebpf_egress.audit.analysis.propose import MAX_HOSTS_FOR_A_WILDCARD, propose
from ebpf_egress.errors import EgressError
from ebpf_egress.policy.decide.verdict import decide
from ebpf_egress.policy.load.assemble import extra_rules
from ebpf_egress.policy.request import RequestFacts
from tests.support.events import HOSTILE, decision, ended, policy, started, total, widened

POLICY = policy("""
    version: 1
    agent: intake
    budget: {bytes_out: 10MB, destinations: 3, window: unlimited}
    rules:
      - id: records
        destination: https://api.example.test/v1/
        class: third-party-api
        methods: [GET, POST, DELETE]
        payload_class: small
        credential: records-token
        justification: OPS-1
      - {id: mirror, destination: ["*.mirror.test", other.test]}
      - {id: ssh, destination: "tcp://203.0.113.0/24:22"}
      - {id: web, destination: "https://**", capabilities: [read-only-fetch, file-transfer-inbound]}
    deny: ["**.gov.test", {id: paste, hosts: [paste.test]}]
    payload_classes:
      small: {max_bytes: 4KiB, forbid: [secrets]}
    inbound: [{port: 8080, from: [192.0.2.0/24]}]
""")


def request(path, method="GET", **fields):
    capability = "read-only-fetch" if method == "GET" else "authenticated-write"
    known = {"scheme": "https", "protocol": "tcp", "layer": "http", "capability": capability}
    return decision(**known | fields, method=method, path=path)


def tunnel(host, **fields):
    return decision(host=host, **{"protocol": "tcp", "layer": "tls", "capability": "tunnel"} | fields)


def proposed(*events, end=None):
    """The proposal as written, and as the contract loader reads it."""
    text = propose("intake", [started(POLICY), *events, end or ended()]).as_yaml()
    return yaml.safe_load(text), policy(text), text


def test_rules_are_cut_to_what_was_used():
    contract, loaded, text = proposed(
        request("/v1/records/7", rule="records"),
        request("/v1/records/2026/8", "POST", rule="records"),
        tunnel("eu.mirror.test", rule="mirror"),
        tunnel(None, rule="ssh", port=22, layer="connect"),
        decision(host="denied.test", verdict="deny"),
        decision(host="other.test", rule="mirror", layer="dns", port=None),
    )

    assert contract["rules"] == [
        {
            "id": "records",
            "destination": "https://api.example.test/v1/records",
            "class": "third-party-api",
            "capabilities": ["read-only-fetch", "authenticated-write"],
            "methods": ["GET", "POST"],
            "payload_class": "small",
            "credential": {"name": "records-token", "header": "Authorization", "prefix": "Bearer "},
            "justification": "OPS-1",
        },
        {"id": "mirror", "destination": "https://eu.mirror.test"},
        {"id": "ssh", "destination": "tcp://203.0.113.10:22"},
    ]
    assert "never used: web" in text
    assert (loaded.deny, loaded.inbound) == (POLICY.deny, ())
    assert loaded.rule("records").payload == POLICY.rule("records").payload


def test_a_download_keeps_its_capability():
    download = request("/a.zip", host="files.test", rule="web", response_capability="file-transfer-inbound")
    (rule,) = proposed(download)[0]["rules"]
    assert (rule["destination"], rule["capabilities"]) == (
        "https://files.test",
        ["read-only-fetch", "file-transfer-inbound"],
    )


def test_a_wildcard_that_is_really_used_stays():
    events = [tunnel(f"h{n}.mirror.test", rule="mirror") for n in range(MAX_HOSTS_FOR_A_WILDCARD + 1)]
    assert proposed(*events)[0]["rules"] == [{"id": "mirror", "destination": "https://*.mirror.test"}]


def test_the_budget_is_twice_the_peak_but_never_more_than_was_given():
    rows = [total("a.test", 1 << 20), total("b.test", 1)]
    assert proposed(end=ended(destinations=rows))[0]["budget"] == {
        "destinations": 3,
        "bytes_out": "2112KiB",
        "window": "5m",
        "names": 16,
    }
    assert proposed(end=ended(destinations=[total("a.test", 9 << 20)]))[1].budget.bytes_out == 10_000_000


def test_would_be_denials_become_rules_marked_for_review():
    observed = {"would_deny": True, "reason": "host-not-allowed"}
    contract, loaded, _ = proposed(tunnel("new.test", **observed), request("/up/1", "PUT", **observed))

    assert all(rule["purpose"].startswith("REVIEW") for rule in contract["rules"])
    assert decide(loaded, RequestFacts("https", "new.test", 443), 0).allowed
    assert decide(loaded, RequestFacts("https", "api.example.test", 443, "PUT", "/up/2"), 0).allowed
    assert not decide(loaded, RequestFacts("https", "api.example.test", 443, "PUT", "/down/2"), 0).allowed


def test_a_widening_is_not_passed_off_as_part_of_the_contract():
    rules = extra_rules(POLICY, {"allow": ["extra.test"]}, None, 0, "dana", "OPS-7", None, ())
    more = widened(POLICY.widened(rules))
    (rule,) = proposed(more, tunnel("extra.test", rule=rules[0].id))[0]["rules"]
    assert (rule["destination"], rule["purpose"][:6]) == ("https://extra.test", "REVIEW")


def test_an_agent_cannot_write_the_contract_through_what_it_asks_for():
    observed = {"would_deny": True, "reason": "host-not-allowed"}
    hosts = [tunnel(host, **observed) for host in ("**", "*.test", "0.0.0.0/0", HOSTILE)]
    contract, _, text = proposed(*hosts, request(f"/a/*/{HOSTILE}/b", **observed))

    assert [rule["destination"] for rule in contract["rules"]] == ["https://api.example.test/a"]
    assert "4 would-be denial(s)" in text


def test_an_agent_with_no_runs():
    with pytest.raises(EgressError, match="no run of the agent"):
        propose("intake", [])
