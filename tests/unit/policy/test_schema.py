"""The published JSON Schema is kept in step with the loader."""

import json
from random import Random

import pytest
import yaml
from jsonschema import Draft202012Validator

from ebpf_egress.config import scalars
from ebpf_egress.config.sources import Source
from ebpf_egress.policy.capabilities import CAPABILITIES
from ebpf_egress.policy.load import contract as load
from ebpf_egress.policy.load import payload as load_payload
from ebpf_egress.policy.load import rule as load_rule
from ebpf_egress.policy.load.budget import BUDGET_KEYS
from ebpf_egress.policy.load.credential import CREDENTIAL_KEYS
from tests.support.paths import REPOSITORY
from tests.support.policies import EXAMPLES, contract
from tests.support.random_policies import some_contract

SCHEMA = json.loads((REPOSITORY / "configs/schema/contract.schema.json").read_text())
DEFS = SCHEMA["$defs"]


def fits(text):
    """As an editor reads YAML: a date is a string."""
    return Draft202012Validator(SCHEMA).is_valid(json.loads(json.dumps(yaml.safe_load(text), default=str)))


def test_it_is_a_schema_with_the_loaders_keys_and_words():
    Draft202012Validator.check_schema(SCHEMA)
    keys = {
        "contract": load.CONTRACT_KEYS,
        "exception": load.EXCEPTION_KEYS,
        "spec": load.SPEC_KEYS,
        "rule": ("id", *load_rule.RULE_KEYS),
        "budget": BUDGET_KEYS,
        "include": load.INCLUDE_KEYS,
        "deny": load.DENY_KEYS,
        "inbound": load.INBOUND_KEYS,
        "payload_class": load_payload.PAYLOAD_KEYS,
    }
    assert {name: tuple(DEFS[name]["properties"]) for name in keys} == keys
    forms = [DEFS["injected"], *DEFS["credential"]["anyOf"]]
    assert {key for form in forms for key in form.get("properties", ())} == set(CREDENTIAL_KEYS)
    assert tuple(DEFS["capabilities"]["anyOf"][0]["enum"]) == CAPABILITIES
    assert tuple(DEFS["rule"]["properties"]["methods"]["anyOf"][0]["enum"]) == load_rule.METHODS
    assert [DEFS[name]["pattern"] for name in ("slug", "agent")] == [
        f"^{scalars.SLUG}$",
        f"^{scalars.AGENT}$",
    ]


def test_what_loads_fits():
    examples = [path.read_text() for path in EXAMPLES.rglob("*.yaml") if path.parent.name != "manifests"]
    assert len(examples) == 5
    for text in examples + [json.dumps(some_contract(Random(seed))) for seed in range(20)]:
        assert fits(text), text


@pytest.mark.parametrize(
    "text",
    [
        "agent: a",
        "version: 1\ncontract: c.yaml\nreach: {x: [read]}",
        "requesting_agent: a",
        contract("destination: a.test, method: [GET]"),
        contract("destination: 'ftp://a.test'"),
        contract("destination: a.test, expires_at: 2027-09-30 10:00"),
        contract("destination: a.test, credential: {name: t, own_sha256: []}"),
        contract("destination: a.test", top="budget: {bytes_out: 10M}"),
        contract("destination: a.test", top="inbound: [{port: 0, from: 192.0.2.0/24}]"),
    ],
)
def test_both_refuse(text):
    problems = []
    load.load(Source("c.yaml", text.encode()), problems)
    assert problems
    assert not fits(text)
