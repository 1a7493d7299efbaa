from ipaddress import ip_address, ip_network

import pytest

from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.reach import Path
from tests.support.policies import DAY, NOW, policy, reason

PUBLIC = "203.0.113.9"


def routes(rules, host, address=PUBLIC, now=NOW, own=()):
    return {(r.protocol, r.port): r.path for r in reach.routes(rules, host, address, now, own)}


def test_each_rule_takes_the_cheapest_path_that_can_enforce_it():
    rules = policy(
        "destination: [a.test, 'http://a.test', 'tcp://a.test:22', 'udp://a.test:443', 'a.test:8443']",
        "destination: 'a.test:8443/v1'",
    )
    assert routes(rules, "a.test") == {
        ("tcp", 443): Path.TUNNEL,
        ("tcp", 80): Path.BROKER,
        ("tcp", 22): Path.DIRECT,
        ("udp", 443): Path.DIRECT,
        ("tcp", 8443): Path.BROKER,
    }
    assert [reach.is_inspected(rules, "a.test", port, NOW) for port in (443, 8443)] == [False, True]


def test_a_route_lasts_as_long_as_its_last_rule():
    rules = policy("destination: a.test, expires_at: 2027-01-02T00:00:00Z", "destination: '*.test'")
    (route,) = reach.routes(rules, "a.test", PUBLIC, NOW)
    assert (route.rule.id, route.heir.id) == ("r1", "r2")


@pytest.mark.parametrize(
    "address",
    """10.0.0.1 172.31.0.1 192.168.0.1 127.0.0.1 169.254.0.1 100.64.0.1 224.0.0.1 0.0.0.0 255.255.255.255
    :: ::1 fe80::1 fd00::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::""".split(),  # noqa: SIM905
)
def test_the_guard_refuses_special_addresses(address):
    rules = policy("destination: a.test")
    assert routes(rules, "a.test", address) == {}
    assert reach.address_decision(rules, "a.test", address, NOW).reason.slug == "address-guard"


def test_documentation_ranges_are_public_but_the_nodes_own_addresses_are_not():
    rules = policy("destination: a.test")
    assert all(routes(rules, "a.test", address) for address in ("192.0.2.1", "198.51.100.1", "2001:db8::1"))
    assert routes(rules, "a.test", own={PUBLIC}) == {}


def test_networks_open_the_guard_for_their_own_rule_only():
    rules = policy("destination: 'tcp://a.test:5432', networks: [10.20.0.0/16]", "destination: a.test")
    assert routes(rules, "a.test", "10.20.0.5") == {("tcp", 5432): Path.DIRECT}
    assert routes(rules, "a.test", "10.21.0.5") == {}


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


def test_a_wide_network_leaves_out_the_guarded_ranges():
    rules = policy("destination: 'tcp://0.0.0.0/0:22', networks: [10.1.0.0/16]")
    networks = [network for network, _ in reach.network_routes(rules, NOW)]
    reached = {
        a: any(ip_address(a) in n for n in networks) for a in (PUBLIC, "10.1.0.1", "10.2.0.1", "127.0.0.1")
    }
    assert reached == {PUBLIC: True, "10.1.0.1": True, "10.2.0.1": False, "127.0.0.1": False}


def test_a_wide_ipv6_network_leaves_out_the_gateway_forms_of_guarded_ranges():
    rules = policy("destination: 'tcp://[::]/0:22'")
    networks = [network for network, _ in reach.network_routes(rules, NOW)]
    for address, is_public in (
        ("64:ff9b::a14:5", False),
        ("2002:a14:5::1", False),
        ("64:ff9b::cb00:7105", True),
    ):
        assert any(ip_address(address) in network for network in networks) == is_public
        assert (reason(rules, f"tcp://[{address}]:22") == "allowed") == is_public


def test_a_narrow_network_inherits_from_a_wider_one():
    rules = policy(
        "destination: 'tcp://203.0.113.9:22', expires_at: 2027-01-02T00:00:00Z",
        "destination: 'tcp://203.0.113.0/24:22'",
    )
    found = {str(network): (r.rule.id, r.heir.id) for network, r in reach.network_routes(rules, NOW)}
    assert found == {"203.0.113.9/32": ("r1", "r2"), "203.0.113.0/24": ("r2", "r2")}
