"""What the kernel lets through is what `decide()` allows, for seeded contracts in a small, crowded world."""

import json
from collections import Counter
from itertools import count, product
from random import Random
from typing import NamedTuple

import pytest

from ebpf_egress.config.sources import PolicyError
from ebpf_egress.lab import Lab
from ebpf_egress.lab.network import PRIVATE
from ebpf_egress.policy.decide import guard, reach
from ebpf_egress.policy.decide.synthetic import is_synthetic
from ebpf_egress.policy.decide.verdict import candidates, decide
from ebpf_egress.policy.load.assemble import assemble, extra_rules
from ebpf_egress.policy.request import RequestFacts
from tests.support import client_hellos as hellos
from tests.support.internals import call_daemon
from tests.support.sandboxes import KINDS

CONTRACTS = 16
NOW = 1.8e9  # between the two expiries, as is any day on which this runs
ONE, TWO, SIX, NAMELESS = "203.0.113.20", "203.0.113.21", "2001:db8::20", "192.0.2.20"
ADDRESSES = [ONE, TWO, SIX, NAMELESS, PRIVATE]
NAMES = {
    "a.test": [ONE, SIX],
    "x.a.test": [ONE],
    "y.x.a.test": [TWO, PRIVATE],
    "b.test": [TWO, SIX],
    "db.test": [PRIVATE],
}
PORTS = [443, 8443]
PATTERNS = [*NAMES, "*.test", "*.a.test", "**.a.test", "d*.test"]
HOSTS = [ONE, NAMELESS, PRIVATE, f"[{SIX}]"]
RANGES = ["203.0.113.20/31", "203.0.113.0/24", "0.0.0.0/0", "10.0.0.0/8", "[2001:db8::]/64", "[::]/0"]
DENIED = ["x.a.test", "**.a.test", "b.test", TWO, "203.0.113.0/24", "2001:db8::/32", "10.20.0.0/16"]
EXTRAS = {
    "class": ["one", "two"],
    "networks": [["10.20.0.0/16"], ["10.20.0.0/16"], ["10.30.0.0/16"]],
    "expires_at": ["2020-01-01T00:00:00Z", "2200-01-01T00:00:00Z"],
}


def some_rule(random, id):
    scheme = random.choice(["https", "https", "https", "tcp", "tcp", "udp", "udp", "inspected"])
    hosts = [*PATTERNS, *(RANGES if scheme in ("tcp", "udp") else []), *random.sample(HOSTS, 2)]
    where = [f"{host}:{random.choice(PORTS)}" for host in random.sample(hosts, random.randint(1, 2))]
    rule = {"id": id, "destination": [f"{scheme.replace('inspected', 'https')}://{w}" for w in where]}
    rule |= {"methods": ["GET"]} if scheme == "inspected" else {}
    return rule | {key: random.choice(values) for key, values in EXTRAS.items() if random.random() < 0.4}


def some_contract(random, lab, ids, load, denials=0):
    """Return the flags that name a valid contract, and what `load` makes of it."""
    for _ in range(50):
        contract = {"version": 1, "agent": "tester", "rules": [some_rule(random, id) for id in ids]}
        contract |= {"deny": random.sample(DENIED, denials)} if denials else {}
        path = lab.write("contract.yaml", json.dumps(contract))
        flags = {"contracts": [str(path)]}
        try:
            return flags, load(flags, lambda name: [(name, lab.dir.joinpath(name).read_bytes())])
        except PolicyError as error:
            refusal = error
    raise refusal


class Probe(NamedTuple):
    kind: str  # udp, tcp (bytes that are not TLS) or hello
    address: str
    port: int
    name: str | None = None


PROBES = [
    Probe(kind, address, port, name)
    for address, port in product(ADDRESSES, PORTS)
    for kind, name in [("udp", None), ("tcp", None), *(("hello", name) for name in [None, *NAMES])]
]


class Model:
    """This works out what a sandbox may reach from `decide()` and the address guard alone."""

    def __init__(self, policy):
        self.policy = policy
        self.answered = set()

    def change(self, policy):
        self.policy = policy
        self.answered = {(name, address) for name, address in self.answered if address in self.answer(name)}

    def answer(self, name):
        asked = [
            RequestFacts(scheme, name, port, method)
            for port in PORTS
            for scheme, method in [("udp", None), ("tcp", None), ("https", "GET")]
        ]
        return sorted(a for a in NAMES[name] if any(self._permits(request, a) for request in asked))

    def note_answer(self, name, given):
        """An address may be withheld only if another host there differs in being inspected."""
        real, permitted = {a for a in given if not is_synthetic(a)}, set(self.answer(name))
        assert real <= permitted
        assert {":" in a for a in given} == {":" in a for a in permitted}
        for address in permitted - real:
            hosts = [name, address, *(other for other, at in self.answered if at == address)]
            assert any(self._differ(hosts, port) for port in PORTS), f"{address} was withheld from {name}"
        self.answered |= {(name, address) for address in real}

    def may_arrive(self, probe, at):
        """The broker dials the name in a hello, wherever that was sent."""
        if probe.kind == "hello" and probe.name and at in NAMES[probe.name] and self._tunnels(probe, at):
            return True
        return at == probe.address and self._is_allowed(probe)

    def must_arrive(self, probe):
        """Where an inspected rule shares the address and port, at most a tunnel's hello is passed on."""
        inspected = {h for h in self._hosts(probe) if reach.is_inspected(self.policy, h, probe.port, NOW)}
        if probe.kind == "udp" or not inspected:
            return self._is_allowed(probe)
        if self._differ(self._hosts(probe)[1:], probe.port):
            return False
        return self._is_greeted(probe) and (probe.name or probe.address) not in inspected

    def _differ(self, hosts, port):
        return len({reach.is_inspected(self.policy, host, port, NOW) for host in hosts}) > 1

    def _is_allowed(self, probe):
        scheme = "udp" if probe.kind == "udp" else "tcp"
        requests = [RequestFacts(scheme, host, probe.port) for host in self._hosts(probe)]
        return any(self._permits(request, probe.address) for request in requests) or self._is_greeted(probe)

    def _is_greeted(self, probe):
        named = (probe.name or probe.address) in self._hosts(probe)
        return probe.kind == "hello" and named and self._tunnels(probe, probe.address)

    def _tunnels(self, probe, address):
        return self._permits(RequestFacts("https", probe.name or address, probe.port), address)

    def _hosts(self, probe):
        return [probe.address, *(name for name, address in self.answered if address == probe.address)]

    def _permits(self, request, address):
        if request.host == address:
            return decide(self.policy, request, NOW).allowed
        rules = candidates(self.policy, request, NOW)
        return not reach.is_denied(self.policy, address) and any(guard.admits(r, address) for r in rules)


class FarSide:
    """There is an echo server at every address and port. Each probe has a tag by which it is known there."""

    def __init__(self, world):
        for name, addresses in NAMES.items():
            world.dns.set(name, *addresses)
        self._streams = [world.tcp(None, port, address=a) for a, port in product(ADDRESSES, PORTS)]
        self._datagrams = [world.udp(None, port, address=a) for a, port in product(ADDRESSES, PORTS)]
        self._serial = count()

    def try_all(self, agent):
        """Return, for each probe, the address at which it arrived, or None."""
        tags = [b"<%08d>\r\n\r\n" % next(self._serial) for _ in PROBES]
        echoed = [_send(agent, probe, tag) for probe, tag in zip(PROBES, tags, strict=True)]
        heard = [(o.address, c.data) for o in self._streams for c in _taken(o.connections)]
        heard += [(o.address, data) for o in self._datagrams for data in _taken(o.datagrams)]
        arrived = {bytes(data[-len(tags[0]) :]): address for address, data in heard if data}
        assert arrived.keys() == {tag for tag, back in zip(tags, echoed, strict=True) if back}
        return {probe: arrived.get(tag) for probe, tag in zip(PROBES, tags, strict=True)}


def _taken(records):
    return [records.pop() for _ in range(len(records))]


def _send(agent, probe, tag):
    if probe.kind == "hello":
        names = [hellos.server_name(probe.name.encode())] if probe.name else []
        tag = hellos.records(hellos.message(*names, hellos.extension(21, tag)))
    return agent.reaches(probe.address, probe.port, [tag], protocol="udp" if probe.kind == "udp" else "tcp")


@pytest.fixture(scope="module")
def lab():
    with Lab(broker_workers=1) as lab:
        lab.start_daemon()
        yield lab


@pytest.fixture(scope="module")
def far_side(lab):
    return FarSide(lab.world)


@pytest.mark.parametrize("kind", ["cgroup", "veth"])
def test_the_kernel_agrees_with_decide(lab, far_side, kind):
    agent, seen = KINDS[kind](lab), Counter()
    assert far_side.try_all(agent) == {probe: probe.address for probe in PROBES}, "with no run, all arrive"
    for seed in range(CONTRACTS):
        for step, model in life_of_a_run(lab, agent, Random(f"{kind} {seed}")):
            outcomes = far_side.try_all(agent)
            leaked = [probe for probe, at in outcomes.items() if at and not model.may_arrive(probe, at)]
            refused = [probe for probe, at in outcomes.items() if not at and model.must_arrive(probe)]
            rules = [(r.id, *map(str, r.destinations), r.opaque, r.live(NOW)) for r in model.policy.rules]
            assert (leaked, refused) == ([], []), f"seed {seed}, {step}: {rules}, answered {model.answered}"
            seen.update((probe.kind, bool(at)) for probe, at in outcomes.items())
    assert min(seen[outcome] for outcome in product(["udp", "tcp", "hello"], [True, False])) > 30


def life_of_a_run(lab, agent, random):
    """Take a run from step to step, and yield the model at each."""

    def look_up(names):
        for name in names:
            model.note_answer(name, agent.addresses(name))

    def start(flags, read):
        return assemble(flags, read, NOW)

    def widen(flags, read):
        return extra_rules(model.policy, flags, read, NOW, "an operator", "T-1", None, ())

    ids = [f"r{n}" for n in range(random.randint(3, 7))]
    flags, policy = some_contract(random, lab, ids, start, denials=random.choice([0, 0, 1, 2]))
    model = Model(policy)
    with agent.under(**flags) as run:
        look_up(random.sample(list(NAMES), 3))
        yield "started", model

        drop = [random.choice([rule.id, rule.class_]) for rule in random.sample(policy.rules, 1)]
        drop.append(f"{random.choice(ids)}:form-submission")  # which makes a tunnel an inspected rule
        look_up(random.sample(list(NAMES), 3))
        call_daemon(lab, "narrow", run=run, drop=drop)
        model.change(model.policy.narrowed(drop))
        yield f"narrowed by {drop}", model

        flags, rules = some_contract(random, lab, ["w1", "w2"], widen)
        call_daemon(lab, "widen", run=run, flags=flags, by="an operator", ticket="T-1")
        model.change(model.policy.widened(rules))
        look_up(random.sample(list(NAMES), 2))
        yield "widened", model
