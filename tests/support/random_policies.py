"""Seeded contracts and requests. Their world is small, so that random rules and requests meet often."""

import copy
import json
from functools import cache, lru_cache
from itertools import product
from random import Random

from ebpf_egress.config.sources import PolicyError
from ebpf_egress.policy.capabilities import CAPABILITIES, DOWNLOAD, needed_by_request
from ebpf_egress.policy.credentials import Presented
from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.verdict import decide
from ebpf_egress.policy.request import RequestFacts
from tests.support.policies import DAY, NOW, load

SEEDS = range(4)
# A property test must meet each outcome more often than this.
ENOUGH = 200
PATTERNS = ["a.test", "x.a.test", "x.a.test", "*.a.test", "**.a.test", "x*.a.test", "*.test", "**"]
HOSTS = ["a.test", "x.a.test", "xy.a.test", "y.x.a.test", "b.test"]
NETWORKS = ["203.0.113.9", "203.0.113.0/24", "0.0.0.0/0", "10.0.0.0/8", "10.1.0.9"]
ADDRESSES = ["203.0.113.9", "203.0.113.10", "10.1.0.9", "10.2.0.9"]
PORTS = ["443", "443", "443", "*", "400-500", "443-4200", "1-79"]
PROBED_PORTS = [1, 80, 443, 500, 501, 4200, 65535]
PREFIXES = ["", "", "", "/", "/p", "/p/q", "/*/q", "/p/*", "/p%2Fr/q", "/*%2F*/q", "/P"]
PATHS = [
    "/",
    "/p",
    "/p/q",
    "/r/q",
    "/p/r",
    "/p/q/..",
    "/P/q",
    "/p/%51",
    "/p/r/../q",
    "/p/r/s/../t",
    "/p/q/",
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
CLASSES = {
    "small": {"max_bytes": 10},
    "json": {"content_types": ["application/json"]},
    "clean": {"forbid": ["secrets"]},
    "masked": {"redact": ["secrets"]},
}
MATCHERS = [
    {"git": "fetch"},
    {"git": {"push": ["refs/heads/a*"]}},
    {"git": {"push": ["refs/heads/*"], "options": ["ci.*"]}},
    {"graphql": ["query"]},
    {"graphql": ["query.a", "mutation.a"]},
    {"graphql": ["mutation"]},
    {"mcp": {"tools": ["a"]}},
    {"mcp": {"tools": ["a*"], "prompts": ["*"]}},
]
_PUSH = "application/x-git-receive-pack-request"
# Each row has what follows a rule's path, the method, the body's type and the body's operations.
OPERATIONS = [
    ("/info/refs?service=git-upload-pack", "GET", None, ()),
    ("/info/refs?service=git-receive-pack", "GET", None, ()),
    ("/git-receive-pack", "POST", _PUSH, ("push refs/heads/ab",)),
    ("/git-receive-pack", "POST", _PUSH, ("push refs/heads/b",)),
    ("/git-receive-pack", "POST", _PUSH, ("push refs/heads/a", "push-option ci.skip")),
    ("/info/lfs/objects/batch", "POST", "application/vnd.git-lfs+json", ("lfs download",)),
    *(
        ("", "POST", "application/json", (name,))
        for name in (
            "query.a",
            "query.b",
            "mutation.a",
            "mutation.b",
            "tools/call ab",
            "tools/call a",
            "prompts/get a",
        )
    ),
]
# Few rules get each of these, since most of them suit only some destinations.
RARE = {
    "exact": [True],
    "ignore_case": [True],
    "cookies": ["strip", "deny"],
    "then_drop": [["r0"], ["one"], ["r1:authenticated-write", "r0"]],
    "except": [["/p/q"], ["/*/r"], ["/p/q/git-upload-pack", "/r"]],
}
CHOICES = RARE | {
    "class": ["one", "two"],
    "methods": [["GET"], ["GET", "HEAD"], ["GET", "POST"], ["POST"], ["PUT", "DELETE"]],
    "capabilities": [[c] for c in CAPABILITIES] + [list(CAPABILITIES[:n]) for n in range(1, 6)],
    "payload_class": ["none", "identifier-only", "any", *CLASSES],
    "credential": ["own", "s", "t", {"own_sha256": sorted(MINE.digests())}],
    "networks": [["10.1.0.0/16"], ["10.0.0.0/8"]],
    "budget": [
        *({"bytes_out": size, "separate": apart} for size in (10, 99) for apart in (False, True)),
        *({"requests": count} for count in (1, 5)),
    ],
    "expires_at": ["2020-01-01T00:00:00Z", "2027-01-02T00:00:00Z", "2028-01-01T00:00:00Z"],
}


def some_destination(random):
    if random.random() < 0.2:
        return f"tcp://{random.choice(NETWORKS + PATTERNS[:5])}:{random.choice(PORTS)}"
    return f"{random.choice(['https'] * 5 + ['http'])}://{random.choice(PATTERNS)}{random.choice(PREFIXES)}"


def some_rule(random, id):
    rule = {"id": id, "justification": "T", "destination": some_destination(random)}
    if random.random() < 0.2:
        rule["destination"] = f"{random.choice(PATTERNS[:4])}{random.choice(['/p', '/p', '/p/q', '/*'])}"
        keys = [
            key for key in ("class", "credential", "payload_class", "expires_at") if random.random() < 0.2
        ]
        return rule | random.choice(MATCHERS) | {key: random.choice(CHOICES[key]) for key in keys}
    keys = [key for key in CHOICES if random.random() < (0.1 if key in RARE else 0.3)]
    return rule | {key: random.choice(CHOICES[key]) for key in keys}


def valid(contract, **flags):
    """Return the contract's policy, or None if it is refused."""
    return _loaded(json.dumps(contract), json.dumps(flags))


@lru_cache(maxsize=16)
def _loaded(text, flags):
    try:
        return load(text, **json.loads(flags))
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
    matcher = next((name for name in ("git", "graphql", "mcp") if name in rule), None)
    if matcher and random.random() < 0.7:
        del rule[matcher]
        rule |= random.choice([*MATCHERS, {"methods": ["GET", "POST", "PUT", "DELETE"]}, {}])
    elif key == "remove":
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
    opaque = [
        RequestFacts(scheme, host, 443) for scheme, host in product(("https", "tcp"), HOSTS + ADDRESSES)
    ]
    opaque += [RequestFacts("tcp", host, port) for host in ("x.a.test", "10.1.0.9") for port in PROBED_PORTS]
    return opaque + random.choices(_http_requests(), k=300)


@cache
def _http_requests():
    """Build the requests once, since building one takes nearly as long as judging it."""
    random, requests = Random(0), []
    for _ in range(30_000):
        scheme, port = random.choice([("https", 443)] * 4 + [("http", 80)])
        path, _, query = random.choice(PATHS).partition("?")
        method, kind, size = random.choice(BODIES)
        if "git" in path and random.random() < 0.7:
            method, kind, size = BODIES[-2]
        operations = ()
        if random.random() < 0.25:
            tail, method, kind, operations = random.choice(OPERATIONS)
            path, _, query = (random.choice(["/p", "/p", "/p/q", "/r"]) + tail).partition("?")
            size = 5 if kind else 0
        needs = needed_by_request(method, path, has_body=size > 0, content_type=kind)
        needs |= {DOWNLOAD} if random.random() < 0.15 else set()
        credentials = random.choice([(), (), (), (MINE,), (Presented("x-api-key", "theirs"),)])
        credentials += (Presented("cookie", "a=b"),) if random.random() < 0.1 else ()
        host = random.choice([*HOSTS, "x.a.test"])
        facts = RequestFacts(scheme, host, port, method, path, query, needs, size, kind, (), credentials)
        requests.append(facts._replace(operations=operations))
    return requests


def check_within(inner, outer, random, seen):
    """Check that `outer` allows whatever `inner` does, and return each pair of deciding rules.

    `seen` counts the requests that both allow, and, until there are enough, those that only `outer` does.
    """
    pairs = []
    requests = some_requests(random)
    moments = random.choices([NOW, NOW, NOW + 2 * DAY, NOW + 900 * DAY], k=len(requests))
    for request, now in zip(requests, moments, strict=True):
        decision = decide(inner, request, now)
        if decision.allowed or seen[True, False] <= ENOUGH:
            before = decide(outer, request, now)
            seen[before.allowed, decision.allowed] += 1
        if decision.allowed:
            assert before.allowed, (request, inner.to_stored(), outer.to_stored())
            pairs.append((before.rule, decision.rule))
    for host, address in product(HOSTS, ADDRESSES):
        found = [reach.routes(p, host, address, NOW) for p in (inner, outer)]
        ports = [{port for r in routes for port in PROBED_PORTS if r.block.holds(port)} for routes in found]
        assert ports[0] <= ports[1], (host, address, inner.to_stored(), outer.to_stored())
    return pairs
