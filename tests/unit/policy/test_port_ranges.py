from random import Random

import pytest

from ebpf_egress.model.ports import blocks_around, blocks_of
from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.reach import RoutePath
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.review.diff import diff
from tests.support.policies import NOW, error, policy, reason

FTP = "destination: 'tcp://a.test:50000-50100'"


def test_blocks_cover_exactly_their_range():
    random = Random(0)
    for _ in range(300):
        first, last = sorted(random.choice([1, 15, 16, 65535, random.randint(1, 65535)]) for _ in "ab")
        blocks = set(blocks_of(range(first, last + 1)))
        assert len(blocks) <= 105
        for port in {first - 1, first, random.randint(1, 65535), last, last + 1} - {0, 65536}:
            assert len(blocks & set(blocks_around(port))) == (first <= port <= last)


def test_a_range_has_both_its_ends():
    rules = policy(FTP, top="inbound: [{port: 8000-8009, from: 192.0.2.0/24}]")
    assert Policy.from_stored(rules.to_stored()) == rules
    assert rules.to_stored().version == 2
    reasons = [reason(rules, f"tcp://a.test:{port}") for port in (49999, 50000, 50100, 50101)]
    assert reasons == ["port-not-allowed", "allowed", "allowed", "port-not-allowed"]


def test_an_inspected_port_within_a_range_is_still_brokered():
    rules = policy("destination: 'tcp://a.test:*'", "destination: a.test/v1")
    paths = reach.tcp_paths(rules, "a.test", NOW)
    assert [paths.get(port) for port in (1, 442, 443, 444)] == [
        *[RoutePath.DIRECT] * 2,
        RoutePath.BROKER,
        RoutePath.DIRECT,
    ]
    assert reach.mixed_ports(rules, NOW, observe=False) == {443}


def test_a_flag_keeps_part_of_a_range():
    [rule] = policy(FTP, allow=["tcp://a.test:50090-60000"]).rules
    assert list(map(str, rule.destinations)) == ["tcp://a.test:50090-50100"]


@pytest.mark.parametrize(("ports", "widens"), [("10-29", False), ("10-30", True), ("'*'", True)])
def test_diff_reads_inbound_ranges_together(ports, widens):
    old = policy(FTP, top="inbound: [{port: 10-19, from: 192.0.2.0/24}, {port: 20-29, from: 192.0.2.0/24}]")
    new = policy(FTP, top=f"inbound: [{{port: {ports}, from: 192.0.2.0/24}}]")
    assert bool(diff(old, new, NOW).widened) == widens


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        ("tcp://a.test:9-1", "write 1-9"),
        ("tcp://a.test:1-65536", "1 to 65535"),
        ("a.test:1-9", "takes one port"),
    ],
)
def test_mistakes(destination, message):
    assert message in error(policy, f"destination: '{destination}'")
