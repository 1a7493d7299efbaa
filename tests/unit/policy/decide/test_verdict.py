from hashlib import sha256

import pytest

from ebpf_egress.policy.decide.verdict import candidates, decide
from ebpf_egress.policy.request import RequestFacts
from tests.support.policies import DAY, NOW, ask, policy, reason

WRITES = "justification: T-1"
JSON = "Content-Type: application/json"
FORM = "Content-Type: application/x-www-form-urlencoded"
ZIP = "Content-Type: application/zip"
GIT_FETCH = (
    "POST https://a.test/r.git/git-upload-pack",
    "Content-Type: application/x-git-upload-pack-request",
)
GIT_PUSH = (
    "POST https://a.test/r.git/git-receive-pack",
    "Content-Type: application/x-git-receive-pack-request",
)
READ_ONLY = "destination: a.test, capabilities: [read-only-fetch]"
FORMS = f"destination: a.test, capabilities: [form-submission], {WRITES}"
IDENTIFIERS = f"destination: a.test, methods: [GET, POST], payload_class: identifier-only, {WRITES}"
PINNED = f"destination: a.test, credential: {{own_sha256: [{sha256(b'mine').hexdigest()}]}}"


@pytest.mark.parametrize(
    ("rule", "request_", "expected"),
    [
        ("destination: a.test", ["DELETE https://a.test/x", "Authorization: Bearer x"], "allowed"),
        ("destination: a.test", ["CONNECT https://a.test"], "allowed"),
        ("destination: a.test", ["http://a.test"], "scheme-not-allowed"),
        ("destination: a.test", ["https://a.test:8443"], "port-not-allowed"),
        ("destination: a.test", ["udp://a.test:443"], "protocol-not-allowed"),
        ("destination: a.test", ["tcp://a.test:443"], "protocol-not-allowed"),
        ("destination: 'http://a.test'", ["PUT http://a.test/x", "Cookie: a=b"], "allowed"),
        ("destination: 'http://a.test'", ["CONNECT http://a.test"], "capability-not-allowed"),
        ("destination: 'tcp://a.test:443'", ["POST https://a.test/x"], "allowed"),
        ("destination: 'tcp://203.0.113.0/24:22'", ["tcp://203.0.113.9:22"], "allowed"),
        ("destination: 'tcp://203.0.113.0/24:22'", ["tcp://203.0.114.9:22"], "host-not-allowed"),
        ("destination: 'tcp://0.0.0.0/0:22'", ["tcp://169.254.0.9:22"], "address-guard"),
        ("destination: 'tcp://0.0.0.0/0:22', networks: [10.1.0.0/16]", ["tcp://10.1.0.9:22"], "allowed"),
        ("destination: 'tcp://10.1.0.0/16:22'", ["tcp://10.1.0.9:22"], "allowed"),
        ("destination: 'https://**', capabilities: [tunnel]", ["https://any.where.test"], "allowed"),
        ("destination: 'https://**', capabilities: [tunnel]", ["https://203.0.113.9"], "host-not-allowed"),
        ("destination: a.test/v1", ["HEAD https://a.test/v1"], "allowed"),
        ("destination: a.test/v1", ["OPTIONS https://a.test/v1"], "method-not-allowed"),
        ("destination: a.test/", ["POST https://a.test/"], "method-not-allowed"),
        ("destination: a.test/", ["CONNECT https://a.test"], "capability-not-allowed"),
        ("destination: a.test/", ["GET https://a.test/", JSON], "capability-not-allowed"),
        ("destination: a.test/", ["wss://a.test/"], "capability-not-allowed"),
        (READ_ONLY, ["OPTIONS https://a.test"], "allowed"),
        (READ_ONLY, ["POST https://a.test"], "capability-not-allowed"),
        (READ_ONLY, GIT_FETCH, "allowed"),
        (READ_ONLY, GIT_PUSH, "capability-not-allowed"),
        (READ_ONLY, ["POST https://a.test/upload", GIT_FETCH[1]], "capability-not-allowed"),
        ("destination: '*.test', capabilities: [read-only-fetch]", GIT_FETCH, "capability-not-allowed"),
        (f"{READ_ONLY}, methods: [GET]", GIT_FETCH, "method-not-allowed"),
        (FORMS, ["POST https://a.test", FORM], "allowed"),
        (FORMS, ["POST https://a.test"], "allowed"),
        (FORMS, ["POST https://a.test", JSON], "capability-not-allowed"),
        (FORMS, ["POST https://a.test", ZIP], "capability-not-allowed"),
        (FORMS, ["DELETE https://a.test", FORM], "capability-not-allowed"),
        (FORMS, ["GET https://a.test"], "capability-not-allowed"),
        (f"destination: a.test, methods: [PUT], {WRITES}", ["PUT https://a.test", ZIP], "allowed"),
        (f"destination: a.test, capabilities: authenticated-write, {WRITES}", ["wss://a.test"], "allowed"),
        (
            f"destination: a.test, capabilities: authenticated-write, {WRITES}",
            ["TRACE a.test"],
            "method-not-allowed",
        ),
        (IDENTIFIERS, [f"https://a.test/{'x' * 80}?id={'y' * 80}"], "allowed"),
        (IDENTIFIERS, [f"https://a.test/{'x' * 81}"], "payload-not-allowed"),
        (IDENTIFIERS, [f"https://a.test/?id={'y' * 81}"], "payload-not-allowed"),
        (IDENTIFIERS, [f"https://a.test{'/x' * 17}"], "payload-not-allowed"),
        (IDENTIFIERS, [f"https://a.test/?{'x=1&' * 17}"], "payload-not-allowed"),
        (IDENTIFIERS, ["https://a.test", f"X-Note: {'z' * 256}"], "payload-not-allowed"),
        (IDENTIFIERS, ["https://a.test", *(f"X-{n}: {'z' * 200}" for n in range(11))], "payload-not-allowed"),
        (IDENTIFIERS, ["POST https://a.test", JSON], "payload-not-allowed"),
        ("destination: a.test, payload_class: none", ["https://a.test/x"], "allowed"),
        ("destination: a.test, payload_class: none", ["https://a.test/x?y"], "payload-not-allowed"),
        (READ_ONLY, ["https://a.test", "Authorization: Bearer x"], "credential-not-allowed"),
        (READ_ONLY, ["https://a.test", "X_API_Key: x"], "credential-not-allowed"),
        (READ_ONLY, ["https://a.test", "Cookie: session=x"], "credential-not-allowed"),
        (READ_ONLY, ["https://user:word@a.test"], "credential-not-allowed"),
        (f"{READ_ONLY}, credential: own", ["https://a.test", "X-Api-Key: x"], "allowed"),
        (f"{READ_ONLY}, credential: token", ["https://a.test", "Authorization: Bearer x"], "allowed"),
        (f"{READ_ONLY}, credential: token", ["https://a.test", "X-Api-Key: x"], "credential-not-allowed"),
        (PINNED, ["https://a.test", "Authorization: Bearer mine"], "allowed"),
        (PINNED, ["https://a.test", "X-Api-Key: mine"], "allowed"),
        (PINNED, ["https://a.test", "Authorization: Bearer theirs"], "credential-not-allowed"),
        (PINNED, ["https://a.test", "X-Api-Key: mine", "Api-Key: theirs"], "credential-not-allowed"),
        (PINNED, ["https://a.test", "Cookie: theirs=mine"], "credential-not-allowed"),
    ],
)
def test_verdicts(rule, request_, expected):
    assert reason(policy(rule), *request_) == expected


def test_a_download_needs_its_capability():
    assert reason(policy(READ_ONLY), "https://a.test", download=True) == "capability-not-allowed"
    assert reason(policy("destination: a.test, methods: [GET]"), "https://a.test", download=True) == "allowed"


def test_a_payload_class_bounds_type_and_size():
    rules = policy(
        f"destination: a.test, methods: [POST], payload_class: small, {WRITES}",
        top="payload_classes: {small: {max_bytes: 1KiB, content_types: [application/json, text/*]}}",
    )
    assert reason(rules, "POST a.test", f"{JSON}; charset=utf-8", body_size=1024) == "allowed"
    assert reason(rules, "POST a.test", "Content-Type: Text/CSV") == "allowed"
    assert reason(rules, "POST a.test", JSON, body_size=1025) == "payload-too-large"
    assert reason(rules, "POST a.test", FORM) == "content-type-not-allowed"


def test_the_most_specific_rule_that_permits_supplies_the_ticket():
    rules = policy(
        f"id: any, destination: '**.a.test', methods: [GET, POST], {WRITES}",
        "id: label, destination: '*.a.test/v1/x/y'",
        "id: b, destination: api.a.test/",
        "id: a, destination: api.a.test/",
        "id: star, destination: 'api.a.test/v1/*'",
        "id: path, destination: api.a.test/v1/x, justification: T-2, class: docs",
    )
    request = RequestFacts("https", "api.a.test", 443, "GET", "/v1/x/y")
    assert [rule.id for rule in candidates(rules, request, NOW)] == ["path", "star", "a", "b", "label", "any"]
    assert decide(rules, request, NOW).rule.id == "path"
    expected = {
        "decision": "allow",
        "reason": "allowed",
        "class": "docs",
        "capability": "read-only-fetch",
        "payload_class": "any",
        "rule": "path",
        "nearest_rule": None,
        "justification": "T-2",
    }
    answer = ask(rules, "https://api.a.test/v1/x/y")
    assert {key: answer[key] for key in expected} == expected
    assert ask(rules, "POST https://api.a.test/v1/x")["rule"] == "any"


def test_two_rules_do_not_add_up_to_permit_one_request():
    rules = policy(f"{READ_ONLY}, credential: own", f"destination: a.test/x, methods: [POST], {WRITES}")
    answer = ask(rules, "POST https://a.test/x", "Authorization: x")
    assert (answer["reason"], answer["nearest_rule"]) == ("credential-not-allowed", "r2")


def test_a_tunnel_permits_what_an_inspected_rule_leaves():
    rules = policy("id: a, destination: a.test", "id: z, destination: a.test, credential: token")
    assert [ask(rules, f"{method} a.test")["rule"] for method in ("GET", "POST")] == ["z", "a"]


def test_the_nearest_rule_shares_the_most_path():
    rules = policy(
        "destination: a.test/docs/guide", "destination: a.test/v1/records", "destination: a.test:444"
    )
    assert ask(rules, "https://a.test/v1/users")["nearest_rule"] == "r2"


def test_an_expired_rule_loads_and_allows_nothing():
    rules = policy("destination: a.test, expires_at: 2027-01-02T00:00:00Z")
    assert reason(rules, "a.test", now=NOW + DAY - 1) == "allowed"
    assert reason(rules, "a.test", now=NOW + DAY) == "rule-expired"


def test_deny_beats_every_rule_and_is_named_in_the_log():
    rules = policy("destination: x.gov.test", top="deny: [{id: gov, class: portal, hosts: ['**.gov.test']}]")
    answer = ask(rules, "x.gov.test")
    assert (answer["reason"], answer["rule"], answer["class"]) == ("host-denied", "gov", "portal")
    assert candidates(rules, RequestFacts("https", "x.gov.test", 443), NOW) == []
