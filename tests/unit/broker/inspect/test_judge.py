"""The broker's judge and `explain` give one verdict on a head."""

from collections import Counter
from random import Random

import pytest

from ebpf_egress.broker.http.messages import RequestHead
from ebpf_egress.broker.inspect.judge import BufferMode, Judge
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.capabilities import READ_METHODS
from tests.support.policies import DAY, NOW, ask, policy
from tests.support.random_policies import BODIES, CLASSES, HOSTS, PATHS, some_contract, valid
from tests.support.transcripts import read_requests

WRITES = "justification: T-1"
READS = "destination: a.test/v1"
SOCKETS = f"destination: a.test, capabilities: [authenticated-write], {WRITES}"
UPGRADE = ("Connection: Upgrade", "Upgrade: websocket")
DELETE = "X-HTTP-Method-Override: DELETE"
TOKEN = "ghp_" + "a1" * 18
TOP = "payload_classes: {clean: {forbid: [secrets]}, small: {max_bytes: 4}}"
EXTRA_HEADERS = [
    *[()] * 4,
    *[UPGRADE] * 3,
    (DELETE,),
    ("x_http_method: get",),
    ("X-Method-Override: POST",),
    ("X-Original-URL: /admin",),
    ("X_Rewrite_URL: /admin",),
    ("Connection: X-HTTP-Method-Override", DELETE),
    ("Connection: upgrade", "Upgrade: h2c"),
    ("Upgrade: websocket",),
    ("Authorization: mine",),
    ("Cookie: a=b",),
    (f"Keep-Alive: {'x' * 300}",),
    (f"X-Note: {TOKEN}",),
]


def judged(rules, line, *headers, body=b"", claim=None):
    """Take a request through the broker's HTTP/1.1 reader and the judge's stages."""
    method, url = line.split()
    host, _, path = url.removeprefix("https://").partition("/")
    head = "\r\n".join([f"{method} /{path} HTTP/1.1", f"Host: {host}", *headers, "", ""])
    [(request, _, _)], _ = read_requests(head.encode() + body)
    request.scheme, request.port, request.payload_class = "https", 443, claim
    request.settle_host(None)
    judge = Judge(rules, observe=False)
    cookies = [request.fields[b"cookie"].decode()] if b"cookie" in request.fields else []
    verdict = judge.head(request, cookies, NOW)
    if verdict.buffering is BufferMode.START:
        verdict = judge.start(request, verdict.facts, body, NOW)
    if verdict.buffering is BufferMode.WHOLE:
        verdict = judge.whole(request, verdict, body, [], [], NOW)
    return verdict.decision


def agreed(rules, line, *headers, body=b""):
    """Return the reason and the rule or nearest rule, once the judge and `explain` are seen to agree."""
    decision, answer = judged(rules, line, *headers, body=body), ask(rules, line, *headers)
    if body and rules.has_matchers:  # A matcher reads the body, which `explain` does not have.
        assert decision.allowed <= (answer["decision"] == "allow")
        return decision.reason.slug, None
    assert (decision.allowed, decision.reason.slug) == (answer["decision"] == "allow", answer["reason"])
    assert decision.capability == answer["capability"]
    rule = decision.rule or decision.nearest_rule
    if rule:  # For a host that no rule names, only `explain` suggests a similar one.
        assert rule.id == (answer["rule"] or answer["nearest_rule"])
    return decision.reason.slug, rule and rule.id


@pytest.mark.parametrize(
    ("rule", "method", "headers", "reason"),
    [
        (READS, "GET", [DELETE], "method-not-allowed"),
        (READS, "GET", ["X-HTTP-Method: delete"], "method-not-allowed"),
        (READS, "GET", ["X_Method_Override: PUT"], "method-not-allowed"),
        (READS, "GET", ["X-HTTP-Method-Override: HEAD"], "allowed"),
        (READS, "GET", ["X-HTTP-Method-Override: HEAD", DELETE], "method-not-allowed"),
        (READS, "GET", [DELETE, "Connection: X-HTTP-Method-Override"], "allowed"),
        (f"{READS}, methods: [GET, DELETE], {WRITES}", "GET", [DELETE], "allowed"),
        (READS, "GET", ["X-Original-URL: /admin"], "path-ambiguous"),
        (READS, "GET", ["X_Rewrite_URL: /admin"], "path-ambiguous"),
        ("destination: a.test/", "GET", ["X-Original-URL: /admin"], "allowed"),
        ("destination: a.test", "GET", [DELETE, "X-Original-URL: /admin", *UPGRADE], "allowed"),
        (f"{SOCKETS}, credential: token", "TRACE", [], "method-not-allowed"),
        (f"{SOCKETS}, credential: token", "DELETE", ["X-HTTP-Method: TRACE"], "method-not-allowed"),
        (SOCKETS, "GET", UPGRADE, "allowed"),
        (f"{SOCKETS}, payload_class: small", "GET", UPGRADE, "payload-not-allowed"),
        (READS, "GET", UPGRADE, "capability-not-allowed"),
        (READS, "GET", ["Connection: Upgrade", "Upgrade: h2c"], "allowed"),
        (f"{READS}, payload_class: clean", "GET", [f"X-Note: {TOKEN}"], "secret-in-payload"),
        (f"{READS}, payload_class: clean, credential: own", "GET", [f"X-Api-Key: {TOKEN}"], "allowed"),
    ],
)
def test_explain_and_the_judge_make_the_same_checks(rule, method, headers, reason):
    assert agreed(policy(rule, top=TOP), f"{method} https://a.test/v1", *headers) == (reason, "r1")


def test_both_see_a_declared_body_and_a_secret_in_the_query():
    rules = policy(f"{READS}, payload_class: clean", top=TOP)
    assert (
        agreed(rules, "GET https://a.test/v1", "Content-Length: 1", body=b"x")[0] == "capability-not-allowed"
    )
    assert agreed(rules, f"GET https://a.test/v1?key={TOKEN}")[0] == "secret-in-payload"


def test_a_wider_rule_may_permit_the_override_and_a_denial_names_the_most_specific():
    rules = policy(
        READS, f"destination: a.test, methods: [GET, DELETE], payload_class: clean, {WRITES}", top=TOP
    )
    assert agreed(rules, "GET https://a.test/v1", DELETE) == ("allowed", "r2")
    assert agreed(rules, f"GET https://a.test/v1?{TOKEN}", DELETE) == ("method-not-allowed", "r1")
    assert agreed(rules.narrowed(["r2"]), "GET https://a.test/v1", DELETE) == ("method-not-allowed", "r1")


@pytest.mark.parametrize(
    ("allowed", "claim", "body", "reason"),
    [
        ("any", "small", b"1234", Reason.ALLOWED),
        ("any", "small", b"12345", Reason.PAYLOAD_TOO_LARGE),
        ("any", "clean", TOKEN.encode(), Reason.SECRET_IN_PAYLOAD),
        ("any", "unknown", b"", Reason.PAYLOAD_NOT_ALLOWED),
        ("small", "any", b"1", Reason.PAYLOAD_NOT_ALLOWED),
        ("small", "none", b"", Reason.ALLOWED),
        ("small", "none", b"1", Reason.PAYLOAD_NOT_ALLOWED),
        ("none", "identifier-only", b"", Reason.PAYLOAD_NOT_ALLOWED),
    ],
)
def test_a_caller_is_held_to_the_payload_class_that_it_claims(allowed, claim, body, reason):
    rules = policy(f"{SOCKETS}, payload_class: {allowed}", top=TOP)
    decision = judged(rules, "POST https://a.test/", f"Content-Length: {len(body)}", body=body, claim=claim)
    assert decision.reason is reason


@pytest.mark.parametrize("seed", range(4))
def test_explain_and_the_judge_agree_on_generated_heads(seed):
    random, seen = Random(seed), Counter()
    for _ in range(120):
        contract = some_contract(random)
        contract["payload_classes"] = CLASSES | {"json": CLASSES["json"] | {"forbid": ["secrets"]}}
        rules = valid(contract)
        hosts = [host for host in HOSTS if rules.index.for_host(host)] or ["b.test"]
        for _ in range(40):
            method, kind, size = random.choice(BODIES)
            headers = [*random.choice(EXTRA_HEADERS), *([f"Content-Type: {kind}"] if kind else [])]
            line = f"{method} https://{random.choice(hosts)}{random.choice(PATHS)}"
            if size:
                headers.append(f"Content-Length: {size}")
            elif method not in READ_METHODS:
                headers.append("Content-Length: 0")
            seen[agreed(rules, line, *headers, body=b"x" * size)[0]] += 1
    for reason in ("allowed", "method-not-allowed", "path-ambiguous", "payload-not-allowed"):
        assert seen[reason] > 5, "the cases must exercise each outcome"


def head_of(host, target, headers=()):
    request = RequestHead("https", 443, "GET", target.encode(), [(b"Host", host.encode()), *headers])
    request.settle_host(None)
    return request


@pytest.mark.parametrize("seed", range(4))
def test_a_kept_verdict_is_the_one_that_a_new_judge_gives(seed):
    random, kept = Random(seed), 0
    words = [
        "p",
        "p",
        "P",
        "q",
        "q",
        "r",
        "q.json",
        "q.",
        "x" * 300,
        "",
        ".",
        "..",
        "%51",
        "p%2Fr",
        "a;b",
        "*",
    ]
    for _ in range(120):
        rules = valid(some_contract(random))
        judge, hosts = Judge(rules, observe=False), [h for h in HOSTS if rules.index.for_host(h)] or HOSTS
        host, headers = random.choice(hosts), random.choice([(), (), [(b"X-Original-URL", b"/admin")]])
        seen = []
        for step in range(60):
            path = "/" + "/".join(random.choices(words, k=random.randrange(4)))
            request = head_of(host, path + random.choice(["", "", "?a=1", "?" + "x" * 600]), headers)
            now = NOW + step * DAY / 20
            verdict = judge.head(request, [], now)
            assert verdict == Judge(rules, observe=False).head(request, [], now), request.target
            kept += any(old.decision is verdict.decision and old.facts != verdict.facts for old in seen)
            seen.append(verdict)
    assert kept > 100, "verdicts must be kept across URLs"
