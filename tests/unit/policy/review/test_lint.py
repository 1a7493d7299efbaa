import pytest

from ebpf_egress.policy.review.lint import unchecked_by_tunnels, warnings
from tests.support.policies import NOW, policy

TICKET = "justification: T, expires_at: 2028-01-01T00:00:00Z"
READS = "capabilities: [read-only-fetch]"


@pytest.mark.parametrize(
    ("rules", "warning"),
    [
        (["destination: a.test/x, expires_at: 2026-12-31T00:00:00Z"], "expired at 2026-12-31T00:00:00Z"),
        (["destination: a.test/x, expires_at: 2027-01-14T00:00:00Z"], "expires soon"),
        (["destination: a.test"], "add justification and expires_at"),
        (["destination: 'tcp://a.test:22', justification: T"], "add expires_at"),
        (["destination: a.test/x/y", "destination: '*.test/x', class: c"], 'rule "r2" already permits'),
        (["destination: a.test/x", "destination: a.test/x"], '"r2": shadowed: rule "r1"'),
        (["destination: a.test/x", f"destination: a.test, {TICKET}"], 'the tunnel "r2"'),
        (["destination: '*.a.test/x'", f"destination: b.a.test, {TICKET}"], 'the tunnel "r2"'),
        (["destination: a.test/x", f"destination: 'udp://*.test:443', {TICKET}"], "HTTP/3 can reach"),
        (["destination: no.test/x"], "deny names no.test"),
        ([f"destination: 'https://**', {READS}"], "any public host"),
        ([f"destination: '**.co.xx', {READS}"], "anyone can get a name"),
        ([f"destination: 'tcp://203.0.0.0/8:22', {TICKET}"], "a /8 network"),
        (["destination: a.test/x, networks: [0.0.0.0/0]"], "address guard off"),
        ([f"destination: 'udp://a.test:53', {TICKET}"], "port 53"),
        (["destination: 'http://a.test', credential: t"], "clear text"),
        (["destination: '*.a.test', credential: t"], "every host that matches"),
        (["destination: a.test, credential: other"], "not in budget.credentials"),
        (["destination: a.test, capabilities: [file-transfer-inbound]"], "alone it allows nothing"),
        ([f"destination: a.test, methods: [PUT], {READS}, {TICKET}"], "permit no PUT"),
        (["destination: [a.test, b.test/x]"], "all are inspected"),
    ],
)
def test_warnings(rules, warning):
    found = warnings(policy(*rules, top="deny: [no.test]\nbudget: {credentials: [t]}"), NOW)
    about = [problem for problem in found if warning in problem.message]
    assert len(about) == 1, found
    assert about[0].place.line in (4, 5)


def test_a_more_specific_rule_that_adds_something_is_not_shadowed():
    wide = "destination: a.test/"
    assert not warnings(policy(wide, "destination: a.test/x, credential: t"), NOW)
    assert not warnings(policy(f"{wide}, {TICKET}", "destination: a.test/x"), NOW)


def test_widen_warns_only_of_its_own_rules():
    rules = policy("destination: a.test/x", "destination: a.test", "destination: b.test")
    assert [len(list(unchecked_by_tunnels(rules, [rule], NOW))) for rule in rules.rules] == [1, 1, 0]
