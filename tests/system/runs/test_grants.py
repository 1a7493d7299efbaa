"""A sandbox's grants, judged by what they leave in the kernel's maps."""

import itertools
import os
from random import Random

import pytest

from ebpf_egress.kernel import programs
from ebpf_egress.kernel.tables import FlowPath, Grant, GrantTarget, MapContents, Tables
from ebpf_egress.lab import Lab
from ebpf_egress.runs.grants import Grants, QuotaFull, ResolvedAddress

SHARED = "203.0.113.1"
BY_PRECEDENCE = [FlowPath.TUNNEL, FlowPath.DIRECT, FlowPath.STEERED]
_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def tables():
    with Lab() as lab:
        lab.run("mount", "-t", "bpf", "bpf", lab.scratch, check=True)
        loaded = programs.load(str(lab.inside(lab.scratch / "pins")))
        for program in loaded.by_name.values():
            os.close(program.fd)
        yield Tables(loaded.folder)


class Box:
    def __init__(self, tables, quota=100):
        self._tables, self._quota, self._number = tables, quota, next(_numbers)
        self.restart()

    def restart(self):
        self.grants = Grants(self._tables, self._number, self.stored(), self._quota)

    def stored(self):
        return self._tables.contents().get(self._number, MapContents())

    def admit(self, name, address, path=FlowPath.TUNNEL, ports=(443,), now=0, ttl=10):
        number = self.grants.number(name)
        grants = {GrantTarget(address, port, 6): Grant(number, 1, 1, path) for port in ports}
        self.grants.admit(ResolvedAddress(number, address), grants, now, ttl)

    def withdraw(self, name, address):
        self.grants.revise(ResolvedAddress(self.grants.number(name), address), {})

    def named(self):
        return {self.grants.name(name) for name, _ in self.stored().grants if name}

    def lead(self, address=SHARED):
        grant = self.stored().grants.get((0, GrantTarget(address, 443, 6)))
        return grant and self.grants.name(grant.name)


def test_at_quota_only_a_grant_past_its_ttl_makes_room_and_the_oldest_first(tables):
    box = Box(tables, quota=3)
    for n, (name, ttl) in enumerate({"long": 100, "old": 10, "young": 10}.items()):
        box.admit(name, f"203.0.113.{n}", now=n, ttl=ttl)
    with pytest.raises(QuotaFull):
        box.admit("new", "2001:db8::1", now=5)
    assert box.named() == {"long", "old", "young"}

    epoch = box.grants.epoch
    box.admit("new", "2001:db8::1", now=50)
    assert box.named() == {"long", "young", "new"}
    assert (box.lead("203.0.113.1"), box.grants.name_at("203.0.113.1")) == (None, None)
    assert box.grants.epoch > epoch, "the resolver must not repeat the answer that lost its grant"


def test_renewing_takes_no_room_and_never_shortens_a_ttl(tables):
    box = Box(tables, quota=2)
    box.admit("a", SHARED, ports=(80, 443), ttl=100)
    box.admit("a", SHARED, ports=(80, 443), now=1, ttl=1)
    with pytest.raises(QuotaFull):
        box.admit("b", SHARED, now=50)
    assert box.named() == {"a"}


@pytest.mark.parametrize(
    "order", list(itertools.permutations(BY_PRECEDENCE)), ids=lambda o: "-".join(p.name for p in o)
)
def test_at_a_shared_address_the_path_decides_which_name_leads(tables, order):
    box = Box(tables)
    for path in order:
        box.admit(path.name, SHARED, path)
    for path in reversed(BY_PRECEDENCE):
        assert box.lead() == path.name
        box.withdraw(path.name, SHARED)
    assert box.stored().grants == {}


def test_among_equals_the_name_last_resolved_leads(tables):
    box = Box(tables)
    for name in "aba":
        box.admit(name, SHARED)
        assert box.lead() == box.grants.name_at(SHARED) == name


def test_a_restart_keeps_names_grants_and_their_count(tables):
    box = Box(tables, quota=3)
    box.admit("a", SHARED, FlowPath.STEERED, ports=(80, 443))
    box.admit("b", SHARED)
    before = box.stored()
    box.restart()
    assert box.stored() == before
    assert [box.grants.number(name) for name in "bac"] == [2, 1, 3]
    box.withdraw("a", SHARED)
    assert box.lead() == "b"
    box.admit("c", "203.0.113.2", ports=(1, 2, 3), now=1)
    assert box.named() == {"c"}


def test_no_sequence_of_changes_strays_from_the_quota_or_touches_a_neighbour(tables):
    neighbour, box, random = Box(tables), Box(tables, quota=6), Random(1)
    neighbour.admit("a", SHARED)
    untouched, refusals = neighbour.stored(), 0
    for now in range(150):
        name, address = random.choice("abcd"), random.choice([SHARED, "2001:db8::1"])
        if random.random() < 0.05:
            box.restart()
        elif (
            random.random() < 0.3
            and ResolvedAddress(box.grants.number(name), address) in box.grants.answers()
        ):
            box.withdraw(name, address)
        else:
            ports = random.sample([22, 80, 443], random.randint(1, 2))
            try:
                box.admit(name, address, random.choice(BY_PRECEDENCE), ports, now, ttl=8)
            except QuotaFull:
                refusals += 1

        held = box.stored().grants
        claims = {key: grant for key, grant in held.items() if key[0]}
        assert len(claims) <= 6
        assert {ResolvedAddress(name, to.address) for name, to in claims} == set(box.grants.answers())
        assert {to for name, to in held if not name} == {to for _, to in claims}
        for (_, to), grant in claims.items():
            lead = held[0, to]
            assert claims[lead.name, to] == lead
            assert BY_PRECEDENCE.index(lead.path) >= BY_PRECEDENCE.index(grant.path)
    assert refusals
    box.grants.clear()
    assert (box.stored(), neighbour.stored()) == (MapContents(), untouched)
