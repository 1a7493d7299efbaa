from ipaddress import ip_network

from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.reach import RoutePath
from tests.support.policies import DAY, NOW, policy

PUBLIC = "203.0.113.9"


def routes(rules, host, address=PUBLIC, now=NOW, own=()):
    return {(r.protocol, r.port): r.path for r in reach.routes(rules, host, address, now, own)}


def test_each_rule_takes_the_cheapest_path_that_can_enforce_it():
    rules = policy(
        "destination: [a.test, 'http://a.test', 'tcp://a.test:22', 'udp://a.test:443', 'a.test:8443']",
        "destination: 'a.test:8443/v1'",
    )
    assert routes(rules, "a.test") == {
        ("tcp", 443): RoutePath.TUNNEL,
        ("tcp", 80): RoutePath.BROKER,
        ("tcp", 22): RoutePath.DIRECT,
        ("udp", 443): RoutePath.DIRECT,
        ("tcp", 8443): RoutePath.BROKER,
    }
    assert [reach.is_inspected(rules, "a.test", port, NOW) for port in (443, 8443)] == [False, True]


def test_a_route_lasts_as_long_as_its_last_rule():
    rules = policy("destination: a.test, expires_at: 2027-01-02T00:00:00Z", "destination: '*.test'")
    (route,) = reach.routes(rules, "a.test", PUBLIC, NOW)
    assert (route.rule.id, route.fallback_rule.id) == ("r1", "r2")


def test_a_denied_network_cannot_be_reached_by_name():
    rules = policy("destination: a.test", top="deny: [203.0.113.0/28]")
    for address in (PUBLIC, f"64:ff9b::{PUBLIC}"):
        assert routes(rules, "a.test", address) == {}
        assert reach.address_decision(rules, "a.test", address, NOW).reason.slug == "host-denied"
    assert routes(rules, "a.test", "203.0.113.99")
    assert reach.denied_networks(rules) == list(
        map(ip_network, ("203.0.113.0/28", "64:ff9b::cb00:7100/124", "2002:cb00:7100::/44"))
    )


def test_which_names_may_be_looked_up():
    rules = policy(
        "destination: '*.a.test', expires_at: 2027-01-02T00:00:00Z",
        "destination: b.test",
        "destination: 'tcp://203.0.113.0/24:22'",
        top="deny: [no.a.test]",
    ).narrowed(["r2"])
    expected = {
        "x.a.test": "allowed",
        "no.a.test": "host-denied",
        "b.test": "rule-dropped",
        **dict.fromkeys(("a.test", "*.a.test", "", "x.7", "a:b.test", "x\\046y.a.test"), "host-not-allowed"),
    }
    assert {name: reach.name_decision(rules, name, NOW).reason.slug for name in expected} == expected
    assert reach.name_decision(rules, "x.a.test", NOW + DAY).reason.slug == "rule-expired"


def test_a_narrow_network_inherits_from_a_wider_one():
    rules = policy(
        "destination: 'tcp://203.0.113.9:22', expires_at: 2027-01-02T00:00:00Z",
        "destination: 'tcp://203.0.113.0/24:22'",
    )
    found = {str(network): (r.rule.id, r.fallback_rule.id) for network, r in reach.network_routes(rules, NOW)}
    assert found == {"203.0.113.9/32": ("r1", "r2"), "203.0.113.0/24": ("r2", "r2")}
