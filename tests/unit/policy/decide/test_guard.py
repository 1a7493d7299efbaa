from ipaddress import ip_address

import pytest

from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.reach import RoutePath
from tests.support.policies import NOW, policy, reason

PUBLIC = "203.0.113.9"


def routes(rules, host, address=PUBLIC, now=NOW, own=()):
    return {(r.protocol, r.port): r.path for r in reach.routes(rules, host, address, now, own)}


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
    assert routes(rules, "a.test", "10.20.0.5") == {("tcp", 5432): RoutePath.DIRECT}
    assert routes(rules, "a.test", "10.21.0.5") == {}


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
