import asyncio

import pytest

from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.locator import HostLocator
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import HostAddresses
from ebpf_egress.policy.decide.verdict import allowed_by
from tests.support.policies import policy

NODE, NODE_BY_NAT64, PUBLIC, PRIVATE = "198.51.100.2", "64:ff9b::c633:6402", "203.0.113.9", "10.0.0.5"
WITH_NETWORKS, WITHOUT = map(
    allowed_by,
    policy(
        f"destination: 'https://a.test/a', networks: [{NODE}, {PRIVATE}]", "destination: 'https://a.test/b'"
    ).rules,
)


class FakeDaemon:
    def __init__(self, *addresses):
        own = tuple(address for address in addresses if address in (NODE, NODE_BY_NAT64))
        self.answer = HostAddresses(Reason.ALLOWED, 1, addresses, own, 60)
        self.asked, self.now, self.meanwhile = 0, 1000.0, lambda: None
        self.locator = HostLocator(self.ask, lambda: self.now)

    async def ask(self, host, port, process):
        self.asked += 1
        self.meanwhile()
        return self.answer

    def locate(self, *choices):
        decision, located = asyncio.run(self.locator.locate("a.test", 443, None, list(choices)))
        return decision, located.addresses


@pytest.mark.parametrize("guarded", [NODE, NODE_BY_NAT64, PRIVATE])
def test_a_cached_answer_is_guarded_again_for_each_rule(guarded):
    daemon = FakeDaemon(guarded, PUBLIC)
    assert daemon.locate(WITHOUT) == (WITHOUT, (PUBLIC,))
    assert daemon.locate(WITH_NETWORKS) == (WITH_NETWORKS, (guarded, PUBLIC))
    assert daemon.locate(WITHOUT) == (WITHOUT, (PUBLIC,))
    assert daemon.asked == 1


def test_a_rule_that_may_reach_no_address_gives_way_to_the_next_or_is_refused():
    daemon = FakeDaemon(NODE)
    assert daemon.locate(WITHOUT, WITH_NETWORKS) == (WITH_NETWORKS, (NODE,))
    with pytest.raises(Refused) as caught:
        daemon.locate(WITHOUT)
    assert caught.value.reason is Reason.ADDRESS_GUARD


def test_an_answer_is_kept_for_its_ttl():
    daemon = FakeDaemon(PUBLIC)
    for elapsed, asked in [(0, 1), (59, 1), (1, 2)]:
        daemon.now += elapsed
        daemon.locate(WITHOUT)
        assert daemon.asked == asked


def test_an_answer_that_was_awaited_when_the_cache_was_dropped_is_not_kept():
    daemon = FakeDaemon(PUBLIC)
    daemon.meanwhile = daemon.locator.forget
    daemon.locate(WITHOUT)
    daemon.locate(WITHOUT)
    assert daemon.asked == 2
