import json
import time

import pytest

from ebpf_egress.config.sources import PolicyError, Source
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.assemble import assemble, extra_rules
from ebpf_egress.policy.review.explain import DescribedRequest, explain


def required(**rule):
    contract = json.dumps(
        {"version": 1, "agent": "a", "rules": [{"id": "api", "destination": "a.test", **rule}]}
    )
    sources = [Source("contract.yaml", contract.encode())]
    return assemble({"contracts": ["contract.yaml"]}, lambda _: sources, time.time(), ["approved_by"])


def test_a_node_can_require_an_approver_which_is_stored_and_explained():
    with pytest.raises(PolicyError, match='requires "approved_by"'):
        required()
    stored = required(approved_by="dana").to_stored()
    answer = explain(Policy.from_stored(stored), DescribedRequest("a.test"), 0)
    assert (answer["approved_by"], stored.version) == ("dana", 2)


def test_whoever_widens_is_the_approver():
    policy = required(approved_by="dana")
    [rule] = extra_rules(policy, {"allow": ["b.test"]}, None, 0, "omar", "OPS-1", None, ["approved_by"])
    assert rule.requested_by == "omar"
