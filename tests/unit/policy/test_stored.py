import json
from functools import reduce
from hashlib import sha256
from operator import getitem
from random import Random

import msgspec
import pytest

from ebpf_egress.policy.capabilities import CAPABILITIES
from ebpf_egress.policy.effective import Policy
from tests.support.policies import contract, error, load
from tests.support.random_policies import SEEDS, some_contract, some_destination, valid

CONTRACT = contract(
    "id: api, class: third-party, destination: a.test/v1, methods: [GET, POST], credential: t, "
    "justification: T",
    "id: pypi, destination: [pypi.test, '*.files.test']",
    "id: db, class: internal, destination: 'tcp://db.test:5432'",
    top="budget: {destinations: 5, bytes_out: 1MiB}\ndeny: [no.test]",
)


def test_a_stored_policy_of_another_version_is_refused():
    stored = json.loads(msgspec.json.encode(load(CONTRACT).to_stored()))
    assert Policy.from_json(json.dumps(stored).encode()) == load(CONTRACT)
    assert "format 3" in error(Policy.from_json, json.dumps(stored | {"version": 3}).encode())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_policy_survives_storage(seed):
    random = Random(seed)
    for _ in range(40):
        contract = some_contract(random)
        policy = valid(contract, allow=[some_destination(random)]) or valid(contract)
        policy = policy.narrowed([f"{contract['rules'][0]['id']}:{random.choice(CAPABILITIES)}"])
        restored = Policy.from_json(msgspec.json.encode(policy.to_stored()))
        assert (restored, restored.hash) == (policy, policy.hash)


FULL = contract(
    "id: api, destination: '*.a.test/v1', methods: [GET, POST], payload_class: small, justification: T-é,"
    " credential: {name: t, header: X-Key}, budget: {bytes_out: 1MB}, expires_at: 2028-01-01T00:00:00.5Z",
    "id: git, destination: b.test, credential: {name: t, basic_user: ''}, networks: [10.1.0.0/16]",
    f"id: pinned, destination: c.test, credential: {{own_sha256: [{'ab' * 32}]}}, payload_class: none",
    "id: own, destination: d.test, credential: own, purpose: p, requested_by: me",
    top="""
    budget: {window: 1500ms, names: unlimited}
    deny: [x.test, {id: d, class: c, hosts: [192.0.2.0/24]}]
    inbound: [{port: 80, from: [192.0.2.0/24]}]
    payload_classes: {small: {max_bytes: 4KiB, json_schema: {maximum: 1.0, minimum: 1e-7}, forbid: [secrets]}}
    """,
)


def stored_with(path, value):
    """Return the stored form of a policy that has every part, with one value set."""
    document = json.loads(msgspec.json.encode(load(FULL).narrowed(["own"]).to_stored()))
    *parents, key = [int(step) if step.isdigit() else step for step in path.split(".")]
    reduce(getitem, parents, document)[key] = value
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("flags", "policy_hash", "stored_sha256"),
    [
        (
            {},
            "1103537eba1c4948b0ad89d7b75166fd20b3c2aaf7820333a46136c6b4557e9d",
            "40405667aa1625f7759809d12d1d70067d0e471921cc9751372443047f377d35",
        ),
        (
            {"window": "1s", "identity": "user:é", "allow": ["x.a.test/v1/p"]},
            "cccf234cd2774c84a62b220598275e652077c2321ead733a8c4aa9a448748ccb",
            "1d40fce011e8d96bf67872301843e978228334263fd98a71d533ef3e7f4a2ba7",
        ),
    ],
)
def test_the_hash_and_the_stored_bytes_are_those_of_the_first_release(flags, policy_hash, stored_sha256):
    policy = load(FULL, **flags)
    data = msgspec.json.encode(policy.to_stored())
    assert (policy.hash, sha256(data).hexdigest()) == (policy_hash, stored_sha256)
    assert (Policy.from_json(data), Policy.from_json(data).hash) == (policy, policy_hash)


@pytest.mark.parametrize(
    "within",
    [
        *("", "budget.", "rules.0.", "rules.0.budget.", "rules.0.credential.", "rules.0.payload."),
        *("payload_classes.small.", "deny.0.", "inbound.0.", "sources.0.", "dropped.0."),
    ],
)
def test_a_field_of_a_later_release_is_refused_by_name(within):
    message = error(Policy.from_json, stored_with(f"{within}max_requests", 5))
    assert "unknown field `max_requests`" in message
    assert "upgrade ebpf-egress" in message


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("rules.0.payload.forbid", ["secrets", "pii"], '"pii" of `forbid`'),
        ("payload_classes.small.forbid", ["pii"], '"pii" of `forbid`'),
        ("rules.0.capabilities", ["publish"], '"publish" of `capabilities`'),
        ("rules.2.payload_class", "tiny", '"tiny" of `payload_class`'),
        ("rules.0.credential", "oauth", '`credential`: "oauth"'),
        ("rules.0.credential.own_sha256", [], "`credential`"),
        ("rules.0.destination", ["tcp://a.test:1+9"], '"1+9"'),
        ("budget.bytes_out", {"per_minute": 5}, "budget.bytes_out"),
    ],
)
def test_a_value_of_a_later_release_is_refused_by_name(path, value, named):
    message = error(Policy.from_json, stored_with(path, value))
    assert named in message
    assert "upgrade ebpf-egress" in message


def test_a_later_version_is_named_before_the_fields_that_it_added():
    for message in (
        error(Policy.from_json, b'{"limits": {}, "version": 3}'),
        error(Policy.from_stored, msgspec.structs.replace(load(FULL).to_stored(), version=3)),
    ):
        assert "format 3" in message
        assert "upgrade ebpf-egress" in message


@pytest.mark.parametrize("data", [b"", b"[]", b'{"version": 1', b'{"version": 1, "agent": "\xff"}'])
def test_damaged_bytes_are_refused(data):
    assert "cannot read a stored policy" in error(Policy.from_json, data)
