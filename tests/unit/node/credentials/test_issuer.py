"""The daemon's issuer and a worker's cache are tested together, on a clock that the test moves."""

import asyncio

import pytest

from ebpf_egress.broker.credentials.tokens import TokenCache
from ebpf_egress.config.credential_sources import CredentialSource
from ebpf_egress.node.credentials.fetch import Fetched, SourceFailed
from ebpf_egress.node.credentials.issuer import TokenIssuer


class Node:
    def __init__(self, lifetime=60, ttl=None):
        self.now, self.lifetime, self.failing, self.attempts = 1000.0, lifetime, False, 0
        self.expiries = {}
        self.issuer = TokenIssuer([CredentialSource("t", ("/x",), ttl)], self.fetch, lambda: self.now)
        self.workers = [TokenCache(["t"], self.issuer.renew, lambda: self.now) for _ in range(2)]
        self.issuer.publish = lambda token: [worker.receive(token) for worker in self.workers]

    async def fetch(self, source, identity):
        self.attempts += 1
        await asyncio.sleep(0)
        if self.failing:
            raise SourceFailed("it is down")
        value = f"{identity}-{self.attempts}".encode()
        self.expiries[value] = self.now + self.lifetime
        return Fetched(value, self.lifetime)

    async def request(self, identity=None, worker=0):
        await self.workers[worker].wait("t", identity)
        token = self.workers[worker].usable("t", identity)
        for _ in range(5):
            await asyncio.sleep(0)
        return token


@pytest.mark.parametrize("gap", [1, 55, 61])
def test_an_hour_of_expiries_fails_no_request(gap):
    async def hour(node):
        for second in range(0, 3600, gap):
            node.now += gap
            waited = node.workers[0].usable("t", None) is None
            assert node.now < node.expiries[(await node.request(worker=second % 2)).value]
            assert not (waited and gap == 1 and second)
        assert 59 <= node.attempts <= 90

    asyncio.run(hour(Node()))


def test_one_fetch_serves_all_who_wait_and_each_identity_has_its_own():
    async def burst(node):
        asked = [(identity, worker) for identity in ("a", "b") for worker in (0, 1)] * 10
        tokens = await asyncio.gather(*(node.request(*each) for each in asked))
        assert [token.value[:1].decode() for token in tokens] == [identity for identity, _ in asked]
        assert node.attempts == 2

    asyncio.run(burst(Node()))


def test_a_401_brings_a_new_token_but_not_faster_than_the_limit():
    async def reject(node):
        for _ in range(10):
            node.workers[0].reject(await node.request())
            node.now += 0.1
        assert node.attempts == 2
        node.now += 5
        assert (await node.request()).value == b"None-3"
        assert node.workers[1].values("t", None) == (b"None-1", b"None-2", b"None-3")

    asyncio.run(reject(Node()))


def test_a_failing_source_is_paced_and_its_last_token_serves_until_it_expires():
    async def fail(node):
        first = await node.request()
        node.failing, node.now = True, node.now + 45
        assert await node.request() is first
        assert node.issuer.latest("t", None)[0] == "it is down"
        node.now += 15
        assert [await node.request() for _ in range(20)] == [None] * 20 and node.attempts == 3
        node.failing, node.now = False, node.now + 30
        assert await node.request() and node.issuer.latest("t", None)[0] is None

    asyncio.run(fail(Node()))


@pytest.mark.parametrize(("stated", "ttl", "used"), [(100, 10, 9), (10, 100, 9), (-5, 10, None)])
def test_the_shorter_of_the_stated_life_and_the_ttl_counts(stated, ttl, used):
    token = asyncio.run(Node(stated, ttl).request())
    assert (token and token.use_until - token.issued_at) == used
