import json

import pytest

from ebpf_egress.model.holds import Attempt
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy import approvals
from ebpf_egress.policy.denial_details import content_detail
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.matchers.protocol import RequestContent
from ebpf_egress.policy.request import RequestFacts

WRITES = {"methods": ["POST"], "justification": "t"}
SCHEMA = {"properties": {"query": {"properties": {"text": {"maxLength": 3}}}}}
RULES = [
    {"id": "web", "destination": "https://web.test"},
    {"id": "any", "destination": "tcp://0.0.0.0/0:22"},
    {
        "id": "crm",
        "destination": "https://crm.test/v1",
        "class": "records",
        "credential": "key",
        "payload_class": "small",
        "then_drop": ["web"],
        "budget": {"bytes_out": 1000, "requests": 2, "separate": True},
        **WRITES,
    },
    {"id": "graph", "destination": "https://git.test/graphql", "graphql": ["query"], "credential": "key"},
]
CONTRACT = {"version": 1, "agent": "a", "rules": RULES, "payload_classes": {"small": {"json_schema": SCHEMA}}}
POLICY = assemble({"contracts": ["c.yaml"]}, lambda name: [(name, json.dumps(CONTRACT).encode())], 0)


def rule_for(*attempt):
    found = approvals.remedy(POLICY, Attempt(*attempt), 0)
    return found and found.rule


def test_an_approval_keeps_the_nearest_rules_limits_and_is_never_separate():
    rule, nearest = rule_for("https", "crm.test", 443, "POST", "/v2/x"), POLICY.rule("crm")

    kept = "class_", "payload", "credential", "then_drop", "bytes_out", "requests"
    assert [getattr(rule, name) for name in kept] == [getattr(nearest, name) for name in kept]
    assert (rule.separate, rule.destinations[0].exact, rule.methods) == (False, True, {"POST"})


@pytest.mark.parametrize(
    "attempt",
    [
        ("http", "crm.test", 80, "POST", "/v1"),
        ("https", "crm.test", 8443, "POST", "/v1"),
        ("https", "git.test", 443, "POST", "/repos"),
    ],
)
def test_a_credential_stays_with_its_origin_and_its_operations(attempt):
    assert rule_for(*attempt).credential is None


@pytest.mark.parametrize(
    "attempt",
    [
        ("http", "10.0.0.1", 80, "GET", "/"),
        ("tcp", "crm.test", 443),
        ("https", "git.test", 443, "PUT", "/graphql"),
        ("https", "new.test", 443, "GET", "/a/*"),
        ("https", "new.test", 443, "TRACE", "/"),
    ],
)
def test_no_approval_goes_round_the_guard_an_inspection_or_a_matcher(attempt):
    assert rule_for(*attempt) is None


@pytest.mark.parametrize(
    ("reason", "headers", "body", "detail"),
    [
        (
            Reason.SECRET_IN_PAYLOAD,
            [("x-note", "ghp_" + "a" * 36)],
            b"",
            "a GitHub token in the header x-note",
        ),
        (Reason.SECRET_IN_PAYLOAD, [("ghp_" + "a" * 36, "x")], b"", "a GitHub token in a header"),
        (Reason.SECRET_IN_PAYLOAD, [], b"the-injected-key", "an injected credential in the body"),
        (Reason.SCHEMA_MISMATCH, [], b'{"query": {"text": "long"}}', "the field query.text fails maxLength"),
        (Reason.SCHEMA_MISMATCH, [], b"{", "the body cannot be read as JSON"),
    ],
)
def test_a_detail_names_the_cause_and_not_its_value(reason, headers, body, detail):
    facts = RequestFacts("https", "crm.test", 443, "POST", "/v1", headers=headers)
    content = RequestContent(facts, body, b"", [b"the-injected-key"])

    assert content_detail(reason, POLICY.rule("crm"), content) == detail
