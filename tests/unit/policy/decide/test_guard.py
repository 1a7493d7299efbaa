import functools
from ipaddress import ip_address

import pytest

from ebpf_egress.policy.decide import guard, reach
from ebpf_egress.policy.decide.reach import RoutePath
from ebpf_egress.policy.names import parse_address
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


# These addresses are only ever judged. No test may send anything to one.
PLATFORM = {
    "Azure WireServer": "168.63.129.16",
    "IBM infrastructure": "161.26.0.10",
    "IBM service endpoint": "166.9.0.1",
    "Alibaba metadata": "100.100.100.200",
    "AWS metadata": "fd00:ec2::254",
    "Google metadata": "fd20:ce::254",
    "Oracle metadata": "fd00:c1::a9fe:a9fe",
    "WireServer, mapped": "::ffff:168.63.129.16",
    "WireServer, NAT64": "64:ff9b::a83f:8110",
    "WireServer, 6to4": "2002:a83f:8110::1",
    "IBM, NAT64": "64:ff9b::a11a:a",
    "IBM, 6to4": "2002:a609:1::1",
}
EVERYWHERE = "destination: ['tcp://0.0.0.0/0:80', 'tcp://[::]/0:80']"
each_platform = pytest.mark.parametrize("address", PLATFORM.values(), ids=PLATFORM)


def url(address):
    return f"tcp://[{address}]:80" if ":" in address else f"tcp://{address}:80"


@functools.cache
def kernel_networks(rule):
    return [network for network, _ in reach.network_routes(policy(rule), NOW)]


def is_reached(rule, address):
    """Give the verdict on a connection, which must be the same in the networks that the kernel is given."""
    allowed = reason(policy(rule), url(address)) == "allowed"
    assert any(parse_address(address) in network for network in kernel_networks(rule)) == allowed
    return allowed


@each_platform
def test_a_platform_address_is_refused_to_a_name_a_wide_network_and_observe_mode(address):
    rules = policy("destination: a.test")
    assert reach.address_decision(rules, "a.test", address, NOW).reason.slug == "address-guard"
    assert not is_reached(EVERYWHERE, address)
    # Observe mode asks the first of these in the resolver and broker, and gives the kernel the second.
    assert guard.is_guarded(address)
    assert any(ip_address(address) in network for network in guard.GUARDED)


@each_platform
def test_a_rule_reaches_a_platform_address_that_it_names_or_has_in_networks(address):
    plain = parse_address(address)
    assert is_reached(f"destination: '{url(str(plain))}'", address)
    assert routes(policy(f"destination: a.test, networks: ['{plain}']"), "a.test", address)


def test_a_network_around_a_platform_address_reaches_it_only_with_networks():
    rule, address = "destination: 'tcp://168.63.129.0/24:80'", PLATFORM["Azure WireServer"]
    assert not is_reached(rule, address)
    assert is_reached(f"{rule}, networks: [{address}/32]", address)


@pytest.mark.parametrize(
    "address",
    ["168.63.129.15", "168.63.129.17", "161.27.0.0", "166.7.255.255", "166.12.0.0", "2002:a83f:8111::"],
)
def test_the_neighbours_of_platform_addresses_stay_public(address):
    assert not guard.is_guarded(address)
    assert is_reached(EVERYWHERE, address)
