"""The daemon follows the node's own addresses."""

from ebpf_egress.lab import wait_for
from tests.support.sandboxes import InCgroup

ADDED = {"203.0.113.77": 32, "2001:db8::77": 128}


def change(node, how, addresses):
    with node.netlink() as ip:
        for address, length in addresses.items():
            ip.addr(how, index=1, address=address, prefixlen=length)


def test_an_address_is_guarded_for_as_long_as_the_node_has_it(node, world):
    world.dns.set("own.test", node.address, node.address6)
    world.dns.set("*.new.test", *ADDED, ttl=0)
    agent, names = InCgroup(node), (f"n{n}.new.test" for n in range(4000))

    def answer():
        return set(agent.addresses(next(names)))

    with agent.under(allow=["own.test", "*.new.test"]):
        assert agent.addresses("own.test") == []
        assert answer() == set(ADDED)
        change(node, "add", ADDED)
        wait_for(lambda: not answer(), "the new addresses to be guarded")
        change(node, "del", ADDED)
        wait_for(lambda: answer() == set(ADDED), "them to be public again")
    assert {event["destination"]["ip"] for event in node.events(reason="address-guard")} >= set(ADDED)
    assert node.daemon_log.read_text() == ""


def test_a_grant_ends_when_its_address_becomes_the_nodes(node, world):
    origin = world.tcp("db.test", 5432)
    agent = InCgroup(node)
    with agent.under(allow=["tcp://db.test:5432"]):
        agent.resolve("db.test")
        assert agent.reaches(origin.address, origin.port)
        change(node, "add", {origin.address: 32})

        def is_denied():
            agent.reaches(origin.address, origin.port)
            return node.events(decision="deny", ip=origin.address)

        wait_for(is_denied, "a denial")
