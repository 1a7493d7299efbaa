from ipaddress import ip_address

import pytest

from ebpf_egress.model.proxy import UpstreamProxy
from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.runs.proxy_routing import ProxyRouting

NODE = "198.51.100.2"
RULES = ["tcp://10.0.0.0/8:3128", "udp://10.0.0.0/8:123", "tcp://127.0.0.1:3128", f"tcp://{NODE}:3128"]


def test_a_range_of_ports_is_no_way_to_the_proxy():
    routing = ProxyRouting(UpstreamProxy("http", "proxy", 3128, direct_cidrs=("10.1.0.0/16",)), {NODE})
    routing.learn(["10.1.0.9"])
    routes = routing.network_routes(
        reach.network_routes(assemble({"allow": ["tcp://10.1.0.0/16:*"]}, None, 0), 0)
    )
    assert [str(n) for n, r in routes if r.block == (3128, 0) and r.path.value == "broker"] == ["10.1.0.9/32"]


def path_of(proxy_address, protocol, address):
    """Give the path of the longest prefix, as the kernel's map would."""
    routing = ProxyRouting(UpstreamProxy("http", "proxy", 3128, direct_cidrs=("10.1.0.0/16", NODE)), {NODE})
    routing.learn([proxy_address])
    routes = routing.network_routes(reach.network_routes(assemble({"allow": RULES}, None, 0), 0))
    table = {network: route.path.value for network, route in routes if route.protocol == protocol}
    matching = [network for network in table if ip_address(address) in network]
    return table[max(matching, key=lambda network: network.prefixlen)] if matching else None


@pytest.mark.parametrize(
    ("proxy", "protocol", "address", "path"),
    [
        ("10.1.0.9", "tcp", "10.2.0.1", "broker"),
        ("10.1.0.9", "tcp", "10.1.0.1", "direct"),
        ("10.1.0.9", "tcp", "10.1.0.9", "broker"),
        ("10.1.0.9", "tcp", "127.0.0.1", "direct"),
        ("10.1.0.9", "tcp", "11.0.0.1", None),
        ("10.1.0.9", "udp", "10.1.0.1", "direct"),
        ("10.1.0.9", "udp", "10.2.0.1", None),
        ("127.0.0.1", "tcp", "127.0.0.1", "broker"),
        ("127.0.0.1", "tcp", NODE, "broker"),
        ("127.0.0.1", "tcp", "127.0.0.2", None),
        (NODE, "tcp", "127.0.0.1", "broker"),
    ],
)
def test_only_no_proxy_is_reached_directly_and_never_the_proxy_itself(proxy, protocol, address, path):
    assert path_of(proxy, protocol, address) == path
