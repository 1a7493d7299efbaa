"""Several files, run specs, flags, `require`, and changes to a live run."""

import json
from hashlib import sha256

import pytest

from ebpf_egress.policy.effective import Budget, Policy
from ebpf_egress.policy.load.assemble import assemble, budget_from, extra_rules
from tests.support.policies import DAY, NOW, ask, contract, error, load, policy, reader, reason

CONTRACT = contract(
    "id: api, class: third-party, destination: a.test/v1, methods: [GET, POST], credential: t, "
    "justification: T",
    "id: pypi, destination: [pypi.test, '*.files.test']",
    "id: db, class: internal, destination: 'tcp://db.test:5432'",
    top="budget: {destinations: 5, bytes_out: 1MiB}\ndeny: [no.test]",
)
EXCEPTION = "requesting_agent: a\ndestination: https://portal.test/data\njustification: T-9"


def with_spec(text, **flags):
    files = {"d/c.yaml": CONTRACT, "d/spec.yaml": f"version: 1\ncontract: c.yaml\n{text}"}
    return assemble({"spec": "d/spec.yaml"} | flags, reader(files), NOW)


def widen(files=None, expires_at=None, require=(), base=None, **flags):
    base = base or load(CONTRACT)
    return extra_rules(base, flags, reader(files or {}), NOW, "alice", "T-5", expires_at, require)


def test_allow_alone_is_a_policy():
    flags = {"allow": ["A.test", "https://a.test:443", "b.test/v1"], "max_bytes": "2GiB", "window": 90}
    loaded = assemble(flags, reader({}), NOW)
    assert (loaded.agent, [rule.id for rule in loaded.rules]) == ("ad-hoc", ["allow-1", "allow-2"])
    assert (loaded.budget.bytes_out, loaded.budget.window) == (2 << 30, 90)
    assert [reason(loaded, f"POST {url}") for url in ("a.test", "b.test/v1")] == [
        "allowed",
        "method-not-allowed",
    ]


def test_no_policy_is_an_error():
    assert "give -c FILE" in error(assemble, {}, reader({}), NOW)
    assert "no .yaml" in error(assemble, {"contracts": ["empty"]}, reader({}), NOW)


def test_a_folder_joins_a_contract_and_its_exceptions_and_pins_each():
    files = {
        "d/a.yaml": CONTRACT,
        "d/OPS 7.yaml": EXCEPTION,
        "d/b.yaml": contract(top="budget: {destinations: 9}"),
    }
    loaded = assemble({"contracts": ["d", "d/a.yaml"]}, reader(files), NOW)
    assert ask(loaded, "portal.test/data/1")["rule"] == "OPS-7"
    assert loaded.budget.destinations == 5
    assert loaded.sources == tuple((name, sha256(text.encode()).hexdigest()) for name, text in files.items())


def test_files_must_be_for_one_agent():
    files = {"x.yaml": EXCEPTION.replace("agent: a", "agent: b")}
    message = error(load, CONTRACT, files=files, contracts=["c.yaml", "x.yaml"])
    assert message.startswith('x.yaml:1: this file is for the agent "b"')


def test_a_spec_keeps_only_what_it_names():
    loaded = with_spec("identity: user:alice\nreach: {third-party: [read-only-fetch], pypi: [tunnel]}")
    asked = ("a.test/v1", "POST a.test/v1", "POST pypi.test", "tcp://db.test:5432")
    assert [reason(loaded, line) for line in asked] == [
        "allowed",
        "capability-not-allowed",
        "allowed",
        "rule-dropped",
    ]
    assert (loaded.identity, [name for name, _ in loaded.sources]) == (
        "user:alice",
        ["d/c.yaml", "d/spec.yaml"],
    )


def test_an_empty_reach_keeps_nothing():
    assert with_spec("reach: {}").rules == ()


def test_a_tunnel_narrowed_to_reading_is_inspected():
    loaded = load(CONTRACT, reach=["pypi:read-only-fetch"])
    assert ask(loaded, "pypi.test")["enforced_by"] == "broker"
    assert reason(loaded, "POST pypi.test") == "capability-not-allowed"


def test_a_default_is_no_ceiling():
    assert with_spec("budget: {window: 7d, names: unlimited}").budget == Budget(
        5, 1 << 20, 7 * DAY, None, ("t",)
    )


@pytest.mark.parametrize(
    ("spec", "flags", "message"),
    [
        ("budget: {destinations: 6}", {}, "d/spec.yaml:3: destinations: 6 is more than the 5 at d/c.yaml:7"),
        ("budget: {bytes_out: unlimited}", {}, "unlimited is more than the 1MiB"),
        ("budget: {credentials: [other]}", {}, '"other" is not in the budget'),
        ("reach: {pypy: [tunnel]}", {}, 'did you mean "pypi"'),
        ("reach: {api: [tunnel]}", {}, "cannot give tunnel"),
        ("reach: {db: [read-only-fetch]}", {}, "cannot give read-only-fetch"),
        ("reach:", {}, "found nothing"),
        ("rules: []", {}, "not a run spec"),
        (
            "budget: {window: 1m}",
            {"window": "2m"},
            "--window: window: 2m is more than the 1m at d/spec.yaml:3",
        ),
        ("budget: {credentials: []}", {"credentials": ["t"]}, '"t" is not in the budget'),
        ("reach: {api: [read-only-fetch]}", {"reach": ["pypi"]}, 'leaves out "pypi"'),
        (
            "reach: {api: [read-only-fetch]}",
            {"reach": ["api:form-submission"]},
            "cannot give form-submission",
        ),
        ("identity: user:alice", {"identity": "user:bob"}, 'acts for "user:alice"'),
        ("", {"identity": "../root"}, '".." part'),
        ("", {"max_bytes": "lots"}, '--max-bytes: "lots": write a size'),
        ("", {"allow": ["new.test"]}, "--allow: https://new.test is not in the contract"),
        ("", {"allow": ["a.test/v2"]}, "not in the contract"),
    ],
)
def test_asking_for_more_is_an_error(spec, flags, message):
    assert message in error(with_spec, spec, **flags)


def test_dropping_a_credential_closes_its_rules():
    assert reason(load(CONTRACT, credentials=[]), "a.test/v1") == "credential-not-budgeted"


def test_allow_beside_a_contract_keeps_what_both_permit():
    loaded = load(CONTRACT, allow=["eu.files.test", "a.test/v1/x"])
    assert [reason(loaded, line) for line in ("eu.files.test", "POST a.test/v1/x")] == ["allowed"] * 2
    assert {reason(loaded, line) for line in ("us.files.test", "a.test/v1/y", "pypi.test")} == {
        "rule-dropped"
    }
    assert reason(loaded, "PUT a.test/v1/x") == "method-not-allowed"


def test_allow_does_not_promote_a_wildcard_rule():
    loaded = policy(
        "id: a, destination: '*.a.test', capabilities: [read-only-fetch], credential: admin",
        "id: b, destination: x.a.test, methods: [GET]",
        allow=["x.a.test"],
    )
    assert ask(loaded, "x.a.test")["rule"] == "b"
    assert ask(loaded, "POST x.a.test/r/git-upload-pack")["decision"] == "deny"


def test_the_node_can_require_tickets_expiries_and_identities():
    require = ("justification", "expires_at", "identity")
    lines = error(load, CONTRACT, require=require, reach=["api"]).split("\n")
    assert lines[0] == 'c.yaml:4: rule "api": this node requires "expires_at" on every rule'
    assert len(lines) == 2
    assert "requires an identity" in lines[1]
    assert load(f"{EXCEPTION}\nexpires_at: 2028-01-01T00:00:00Z", require=require, identity="me").rules


def test_narrowing_a_live_run():
    start = load(CONTRACT)
    narrowed = start.narrowed(["internal", "pypi:authenticated-write"])
    asked = ("tcp://db.test:5432", "pypi.test", "DELETE pypi.test")
    assert [reason(narrowed, line) for line in asked] == ["rule-dropped", "allowed", "capability-not-allowed"]
    assert narrowed.narrowed(["internal", "pypi:authenticated-write"]) == narrowed
    assert narrowed.hash != start.hash
    assert "no rule or class" in error(start.narrowed, ["nothing"])
    assert "unknown capability" in error(start.narrowed, ["api:write"])


def test_dropping_the_tunnel_capability_drops_the_whole_tunnel():
    assert reason(load(CONTRACT).narrowed(["pypi:tunnel"]), "pypi.test") == "rule-dropped"


def test_widening_adds_rules_with_a_ticket_an_expiry_and_free_ids():
    start = load(CONTRACT)
    once = start.widened(widen(allow=["new.test"], expires_at=NOW + 60))
    twice = once.widened(widen({"api.yaml": EXCEPTION}, base=once, contracts=["api.yaml"], allow=["b.test"]))
    added = [(rule.id, rule.justification, rule.requested_by) for rule in twice.rules[3:]]
    assert added == [("widen-1", "T-5", "alice"), ("api-2", "T-9", "alice"), ("widen-2", "T-5", "alice")]
    assert [reason(twice, "new.test", now=NOW + n) for n in (59, 60)] == ["allowed", "rule-expired"]
    assert twice.budget == start.budget


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to add"),
        ({"allow": ["no.test"]}, "deny names no.test"),
        ({"allow": ["b.test"], "require": ["expires_at"]}, 'requires "expires_at"'),
        ({"files": {"x": f"{EXCEPTION}\ncredential: other"}}, "not in the run's budget"),
        ({"files": {"x": f"{EXCEPTION}\nexpires_at: 2020-01-01T00:00:00Z"}}, "already expired"),
        ({"files": {"x": EXCEPTION.replace("agent: a", "agent: b")}}, "not the run's"),
        ({"files": {"x": contract("destination: b.test", top="deny: [c.test]")}}, "rules only"),
    ],
)
def test_a_widening_that_would_not_work_is_refused(options, message):
    assert message in error(widen, contracts=list(options.get("files", ())), **options)


def test_reauthorizing_may_exceed_the_contract():
    budget = budget_from(load(CONTRACT).budget, {"max_bytes": "1GiB", "max_destinations": None})
    assert (budget.bytes_out, budget.destinations) == (1 << 30, 5)


def test_a_stored_policy_of_another_version_is_refused():
    stored = json.loads(json.dumps(load(CONTRACT).to_json()))
    assert Policy.from_json(stored) == load(CONTRACT)
    assert "format 2" in error(Policy.from_json, stored | {"version": 2})
