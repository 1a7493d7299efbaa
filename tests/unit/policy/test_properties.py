"""Seeded property tests. The world is small, so that random rules and requests meet often."""

import copy
import json
from collections import Counter
from itertools import product
from random import Random

import pytest

from ebpf_egress.config.sources import PolicyError
from ebpf_egress.policy import names, paths
from ebpf_egress.policy.capabilities import CAPABILITIES, DOWNLOAD, needed_by_request
from ebpf_egress.policy.credentials import Presented
from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.verdict import Request, decide
from ebpf_egress.policy.destinations import parse_destination
from ebpf_egress.policy.effective import Policy, Rule
from ebpf_egress.policy.index import HostTable, RuleIndex
from ebpf_egress.policy.review.diff import diff
from tests.support.policies import DAY, NOW, load

SEEDS = range(4)
PATTERNS = ["a.test", "x.a.test", "x.a.test", "*.a.test", "**.a.test", "x*.a.test", "*.test", "**"]
HOSTS = ["a.test", "x.a.test", "xy.a.test", "y.x.a.test", "b.test"]
NETWORKS = ["203.0.113.9", "203.0.113.0/24", "0.0.0.0/0", "10.0.0.0/8", "10.1.0.9"]
ADDRESSES = ["203.0.113.9", "203.0.113.10", "10.1.0.9", "10.2.0.9"]
PREFIXES = ["", "", "", "/", "/p", "/p/q", "/*/q", "/p/*", "/p%2Fr/q"]
PATHS = [
    "/",
    "/p",
    "/p/q",
    "/r/q",
    "/p/r",
    "/p/q/..",
    "/p%2Fr/q",
    "/p/q/git-upload-pack",
    "/p/q?s",
    "/p/" + "q" * 99,
]
BODIES = [
    *((method, None, 0) for method in ("GET", "GET", "HEAD", "OPTIONS", "POST", "DELETE")),
    ("GET", "application/json", 5),
    ("POST", "application/json", 5),
    ("POST", "application/json", 500),
    ("POST", "application/x-www-form-urlencoded", 5),
    ("POST", "application/x-git-upload-pack-request", 5),
    ("PUT", "application/zip", 5),
]
MINE = Presented("authorization", "mine")
CLASSES = {"small": {"max_bytes": 10}, "json": {"content_types": ["application/json"]}}
CHOICES = {
    "class": ["one", "two"],
    "methods": [["GET"], ["GET", "HEAD"], ["GET", "POST"], ["POST"], ["PUT", "DELETE"]],
    "capabilities": [[c] for c in CAPABILITIES] + [list(CAPABILITIES[:n]) for n in range(1, 6)],
    "payload_class": ["none", "identifier-only", "any", *CLASSES],
    "credential": ["own", "s", "t", {"own_sha256": sorted(MINE.digests())}],
    "networks": [["10.1.0.0/16"], ["10.0.0.0/8"]],
    "budget": [{"bytes_out": 10}, {"bytes_out": 99}],
    "expires_at": ["2020-01-01T00:00:00Z", "2027-01-02T00:00:00Z", "2028-01-01T00:00:00Z"],
}


def some_destination(random):
    if random.random() < 0.2:
        return f"tcp://{random.choice(NETWORKS + PATTERNS[:5])}:443"
    return f"{random.choice(['https'] * 5 + ['http'])}://{random.choice(PATTERNS)}{random.choice(PREFIXES)}"


def some_rule(random, id):
    rule = {"id": id, "justification": "T", "destination": some_destination(random)}
    return rule | {key: random.choice(values) for key, values in CHOICES.items() if random.random() < 0.3}


def valid(contract, **flags):
    try:
        return load(json.dumps(contract), **flags)
    except PolicyError:
        return None


def some_contract(random):
    contract = {"version": 1, "agent": "a", "payload_classes": CLASSES, "rules": []}
    contract |= {"deny": [random.choice(PATTERNS[:6] + NETWORKS)]} if random.random() < 0.2 else {}
    for number in range(random.randint(1, 5)):
        grown = contract | {"rules": [*contract["rules"], some_rule(random, f"r{number}")]}
        contract = grown if valid(grown) else contract
    return contract if contract["rules"] else some_contract(random)


def edited(random, contract):
    contract = copy.deepcopy(contract)
    rule = random.choice(contract["rules"])
    key = random.choice([*CHOICES, "destination", "destination", "id", "remove", "remove", "add", "deny"])
    if key == "remove":
        contract["rules"].remove(rule)
    elif key == "add":
        contract["rules"].append(some_rule(random, "added"))
    elif key == "deny":
        contract["deny"] = random.sample(PATTERNS + NETWORKS, random.randint(0, 1))
    elif key in ("destination", "id"):
        rule[key] = some_destination(random) if key == "destination" else random.choice("az")
    elif key in rule and random.random() < 0.4:
        del rule[key]
    else:
        rule[key] = random.choice(CHOICES[key])
    return contract


def some_requests(random):
    requests = [Request(scheme, host, 443) for scheme, host in product(("https", "tcp"), HOSTS + ADDRESSES)]
    for _ in range(300):
        scheme, port = random.choice([("https", 443)] * 4 + [("http", 80)])
        path, _, query = random.choice(PATHS).partition("?")
        method, kind, size = random.choice(BODIES)
        if "git" in path and random.random() < 0.7:
            method, kind, size = BODIES[-2]
        needs = needed_by_request(method, path, has_body=size > 0, content_type=kind)
        needs |= {DOWNLOAD} if random.random() < 0.15 else set()
        credentials = random.choice([(), (), (), (MINE,), (Presented("x-api-key", "theirs"),)])
        host = random.choice([*HOSTS, "x.a.test"])
        requests.append(Request(scheme, host, port, method, path, query, needs, size, kind, (), credentials))
    return requests


def check_within(inner, outer, random, seen):
    """Whatever `inner` allows, at any address and time, `outer` does. Gives each pair of deciding rules."""
    pairs = []
    for request in some_requests(random):
        now = random.choice([NOW, NOW, NOW + 2 * DAY, NOW + 900 * DAY])
        decision, before = decide(inner, request, now), decide(outer, request, now)
        seen[before.allowed, decision.allowed] += 1
        if decision.allowed:
            assert before.allowed, (request, inner.to_json(), outer.to_json())
            pairs.append((before.rule, decision.rule))
    for host, address in product(HOSTS, ADDRESSES):
        ports = [{route.port for route in reach.routes(p, host, address, NOW)} for p in (inner, outer)]
        assert ports[0] <= ports[1], (host, address, inner.to_json(), outer.to_json())
    return pairs


def injected(rule):
    return rule.credential and rule.credential.name


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_spec_flags_and_drops_never_allow_what_the_contract_denies(seed):
    random, seen = Random(seed), Counter()
    for _ in range(150):
        contract = some_contract(random)
        words = [rule["id"] for rule in contract["rules"]] + ["unknown"]
        asked = {
            word: random.sample(CAPABILITIES, 1 + (random.random() < 0.3)) for word in random.sample(words, 2)
        }
        spec = {"version": 1, "contract": "c.yaml"} | random.choice(
            [{"reach": asked}, {"reach": dict([asked.popitem()])}, {"budget": {"credentials": []}}, {}]
        )
        flags = random.choice(
            [{}, {}, {"allow": [some_destination(random)]}, {"reach": [random.choice(words)]}]
        )
        narrowed = valid(contract, files={"s.yaml": json.dumps(spec)}, spec="s.yaml", **flags)
        if narrowed is None:
            continue
        check_within(narrowed, valid(contract), random, seen)
        drop = f"{random.choice(words[:-1])}:{random.choice(CAPABILITIES)}"
        check_within(narrowed.narrowed([drop]), narrowed, random, seen)
    assert min(seen[True, True], seen[True, False]) > 200, "the cases must exercise both outcomes"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_diff_with_no_widening_never_admits_a_new_request(seed):
    random, seen = Random(seed), Counter()
    for _ in range(200):
        contract = some_contract(random)
        one, other = valid(contract), valid(edited(random, contract))
        assert diff(one, one, NOW) == ([], [], []), contract
        for old, new in ((one, other), (other, one)) if other else ():
            if not diff(old, new, NOW).widened:
                for before, after in check_within(new, old, random, seen):
                    context = (before.id, after.id, old.to_json(), new.to_json())
                    assert injected(after) in (None, injected(before)), context
                    assert (after.bytes_out or 1000) <= (before.bytes_out or 1000), context
    assert min(seen[True, True], seen[True, False]) > 200, "the cases must exercise both outcomes"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_policy_survives_storage(seed):
    random = Random(seed)
    for _ in range(40):
        contract = some_contract(random)
        policy = valid(contract, allow=[some_destination(random)]) or valid(contract)
        policy = policy.narrowed([f"{contract['rules'][0]['id']}:{random.choice(CAPABILITIES)}"])
        restored = Policy.from_json(json.loads(json.dumps(policy.to_json())))
        assert (restored, restored.hash) == (policy, policy.hash)


NAME_PIECES = [
    *"aB.-_*ßü\u3002\u0130\u212a\u00ad7",
    ".",
    "**.",
    ".test",
    "xn--",
    "::",
    "[",
    "]",
    "203.0.113.0",
    "/24",
]
PATH_PIECES = [*"//a.%;\\ é*2eE5F", "..", "%2e", "%2F", "%25", "%7e", "%c3"]


@pytest.mark.parametrize(
    ("normalise", "start", "pieces"),
    [
        (names.normal_host, [""], NAME_PIECES),
        (names.normal_pattern, [""], NAME_PIECES),
        (paths.normal_path, ["/"], PATH_PIECES),
        (lambda text: str(parse_destination(text)), ["a.test/", "203.0.113.9/"], PATH_PIECES),
        (lambda text: str(parse_destination(text)), ["", "HTTP://", "tcp://"], [*NAME_PIECES, ":80", ":443"]),
    ],
)
def test_normalising_twice_changes_nothing(normalise, start, pieces):
    random, changed = Random(0), 0
    for _ in range(20_000):
        text = random.choice(start) + "".join(random.choices(pieces, k=random.randint(1, 7)))
        try:
            once = normalise(text)
        except ValueError:
            continue
        assert normalise(once) == once, text
        changed += once != text
    assert changed > 500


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
