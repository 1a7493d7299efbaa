"""What a sandbox sends while the daemon stands still is served when it goes on."""

import pytest
from dnslib import DNSRecord

from tests.support.contracts import allow
from tests.support.dns import framed
from tests.support.processes import stalled
from tests.support.sandboxes import KINDS

QUERY = DNSRecord.question("db.example.test").pack()
pytestmark = pytest.mark.parametrize("kind", ["run", "veth"])


def test_more_connections_than_the_resolver_holds_wait_their_turn(node, world, kind):
    world.place("db.example.test")
    agent = KINDS[kind](node, *allow("db.example.test"))
    with stalled(node):
        handles = [agent.connect(world.dns.address, 53) for _ in range(200)]
        for handle in handles:
            agent.send(handle, framed(QUERY))
    for handle in handles:
        length = int.from_bytes(agent.receive(handle, 2))
        assert len(DNSRecord.parse(agent.receive(handle, length)).rr) == 1
        agent.close(handle)


def test_lookups_do_not_cost_a_waiting_connection_its_place(node, world, kind):
    api = world.http("api.example.test")
    agent = KINDS[kind](node, *allow("http://api.example.test"))
    assert agent.get("api.example.test") == 200
    with stalled(node):
        waiting = agent.connect(api.address, 80)
        agent.flood_dns(world.dns.address, 3000)
    assert agent.request("GET", "http://api.example.test/", on=waiting) == 200
