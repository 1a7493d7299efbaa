import pytest

from ebpf_egress.resolver.limits import Cache, TokenBucket


def test_a_full_cache_drops_its_oldest_entries():
    cache = Cache(100)
    for key in "abac":
        cache.put(key, key.upper(), 40, now=0, ttl=60)
    assert [cache.get(key, now=10) for key in "abc"] == [("A", 50), None, ("C", 50)]


def test_an_expired_entry_is_not_given_and_makes_room():
    cache = Cache(100)
    cache.put("a", 1, 1, now=0, ttl=60)
    assert cache.get("a", now=60) is None
    cache.put("b", 2, 1, now=60, ttl=60)
    assert list(cache.entries) == ["b"]


def test_an_allowance_gives_its_burst_then_its_share_and_saves_no_more_than_the_burst():
    allowance = TokenBucket(share=0.25, burst=1)
    for now in (100, 10_000):
        allowance.spend(1, now)
        assert allowance.delay(now) == 0
        allowance.spend(0.1, now)
        assert allowance.delay(now) == pytest.approx(0.4)
