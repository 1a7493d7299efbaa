import json
from collections import Counter
from random import Random

import pytest

from ebpf_egress.policy.capabilities import CAPABILITIES
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.rules import Budget
from tests.support.policies import DAY, NOW, ask, contract, error, load, policy, reader, reason
from tests.support.random_policies import ENOUGH, SEEDS, check_within, some_contract, some_destination, valid

CONTRACT = contract(
    "id: api, class: third-party, destination: a.test/v1, methods: [GET, POST], credential: t, "
    "justification: T",
    "id: pypi, destination: [pypi.test, '*.files.test']",
    "id: db, class: internal, destination: 'tcp://db.test:5432'",
    top="budget: {destinations: 5, bytes_out: 1MiB}\ndeny: [no.test]",
)


def with_spec(text, **flags):
    files = {"d/c.yaml": CONTRACT, "d/spec.yaml": f"version: 1\ncontract: c.yaml\n{text}"}
    return assemble({"spec": "d/spec.yaml"} | flags, reader(files), NOW)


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


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_spec_flags_and_drops_never_allow_what_the_contract_denies(seed):
    random, seen = Random(seed), Counter()
    for _ in range(150):
        contract = some_contract(random)
        words = [rule["id"] for rule in contract["rules"]] + ["unknown"]
        asked = {
            word: random.sample(CAPABILITIES, 1 + (random.random() < 0.3)) for word in random.sample(words, 2)
        }
        spec = {"version": 1, "contract": "c.yaml"} | random.choice(
            [{"reach": asked}, {"reach": dict([asked.popitem()])}, {"budget": {"credentials": []}}, {}]
        )
        flags = random.choice(
            [{}, {}, {"allow": [some_destination(random)]}, {"reach": [random.choice(words)]}]
        )
        narrowed = valid(contract, files={"s.yaml": json.dumps(spec)}, spec="s.yaml", **flags)
        if narrowed is None:
            continue
        check_within(narrowed, valid(contract), random, seen)
        drop = f"{random.choice(words[:-1])}:{random.choice(CAPABILITIES)}"
        check_within(narrowed.narrowed([drop]), narrowed, random, seen)
    assert min(seen[True, True], seen[True, False]) > ENOUGH, "the cases must exercise both outcomes"
