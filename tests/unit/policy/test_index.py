from itertools import product
from random import Random

from ebpf_egress.policy import names
from ebpf_egress.policy.destinations import parse_destination
from ebpf_egress.policy.index import HostTable, RuleIndex
from ebpf_egress.policy.rules import Rule
from tests.support.random_policies import some_destination


def test_the_index_agrees_with_matching_each_pattern():
    labels = ["a", "b", "ab", "aba"]
    hosts = [".".join((*parts, "test")) for n in (1, 2, 3) for parts in product(labels, repeat=n)]
    globs = [
        ".".join((*p, "test")) for n in (1, 2) for p in product([*labels, "*", "a*", "*a", "a*a"], repeat=n)
    ]
    patterns = ["**", *globs, *(f"**.{glob}" for glob in globs)]
    table = HostTable({pattern: pattern for pattern in patterns})
    matched = {pattern: {host for host in hosts if names.covers(pattern, host)} for pattern in patterns}
    for host in hosts:
        assert sorted(table.matching(host)) == sorted(p for p in patterns if host in matched[p])
    for one, other in product(patterns, repeat=2):
        assert not names.covers(one, other) or matched[other] <= matched[one]
        assert names.overlap(one, other) or not matched[one] & matched[other]


def test_the_index_finds_every_covering_and_overlapping_destination():
    random = Random(0)
    destinations = [parse_destination(some_destination(random)) for _ in range(150)]
    index = RuleIndex([Rule("all", tuple(destinations))])
    for one in destinations:
        assert {e.destination for e in index.covering(one)} == {d for d in destinations if d.covers(one)}
        assert {e.destination for e in index.overlapping(one)} == {d for d in destinations if d.overlaps(one)}
