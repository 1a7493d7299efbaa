import pytest

from ebpf_egress.policy.decide.drops import set_off_by
from ebpf_egress.policy.decide.verdict import decide
from ebpf_egress.policy.request import RequestFacts
from ebpf_egress.policy.review.diff import diff
from tests.support.policies import NOW, error, policy

CRM = "id: crm, destination: crm.test/v1, then_drop: [out]"
WRITES = "methods: [POST], justification: T"
OUT = f"id: pr, class: out, destination: a.test/pulls, {WRITES}"


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([CRM], 'no rule or class is named "out"'),
        ([CRM + ", class: out"], "takes this rule away"),
        (
            [CRM, OUT, f"id: wide, destination: a.test, {WRITES}"],
            '"wide" stays, and permits all that "pr" does',
        ),
        ([CRM, OUT + ", credential: t", "id: wide, destination: a.test"], '"wide" stays'),
        ([CRM, OUT, "id: wide, destination: crm.test"], 'the tunnel "wide" reaches'),
        (["destination: 'udp://db.test:1', then_drop: out", OUT], "cannot be inspected"),
        ([CRM.replace("[out]", "['out:write']"), OUT], "then_drop"),
    ],
)
def test_a_drop_that_would_not_hold_is_an_error(rules, message):
    assert message in error(policy, *rules)


@pytest.mark.parametrize(
    ("path", "is_set_off"),
    [
        ("/v1/7", True),
        ("/V1/7", True),
        ("/x/../v1", True),
        ("/v1%2F7", True),
        ("/v2", False),
        ("/v1/health", False),
    ],
)
def test_a_wider_rule_is_no_way_round(path, is_set_off):
    whole = policy(
        CRM, OUT, "id: wide, destination: crm.test/", "id: health, destination: crm.test/v1/health"
    )
    request = RequestFacts("https", "crm.test", 443, "GET", path)
    for rules in (whole, whole.narrowed(["crm"])):
        assert bool(set_off_by(rules, request, decide(rules, request, NOW).rule)) == is_set_off


@pytest.mark.parametrize(
    "changed",
    [
        ["id: crm, destination: crm.test/v1", OUT, "id: other, class: out, destination: b.test/"],
        [CRM, OUT.replace("class: out", "class: kept"), "id: other, class: out, destination: b.test/"],
        [CRM, OUT, "id: other, class: out, destination: b.test/", "destination: crm.test/v1/people"],
    ],
)
def test_escaping_a_drop_is_a_widening(changed):
    before = policy(CRM, OUT, "id: other, class: out, destination: b.test/")
    assert {change.aspect for change in diff(before, policy(*changed), NOW).widened} == {"then_drop"}
