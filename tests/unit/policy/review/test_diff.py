from collections import Counter
from random import Random

import pytest
from markdown_it import MarkdownIt

from ebpf_egress.policy.review.diff import diff
from tests.support.policies import NOW, contract, policy
from tests.support.random_policies import ENOUGH, SEEDS, check_within, edited, some_contract, valid

A = "destination: a.test"
WRITE = f"{A}, justification: T, methods:"
CLASSES = """
    payload_classes:
      small: {max_bytes: 1KiB, content_types: [text/plain], forbid: [secrets]}
      large: {max_bytes: 2KiB, content_types: [text/*]}
      shaped: {json_schema: {const: 1}}
      other: {json_schema: {const: true}}
"""


def made(spec):
    """A rule, a list of rules, or (as a 1-tuple) the rest of the contract."""
    if isinstance(spec, tuple):
        return policy(f"{A}, credential: t", top=spec[0])
    return policy(*([spec] if isinstance(spec, str) else spec), top=CLASSES)


def aspects(changes):
    return {change.aspect for change in changes}


@pytest.mark.parametrize(
    ("less", "more", "aspect"),
    [
        ([], A, "destination"),
        (A, "destination: [a.test, 'a.test:8443']", "destination"),
        (A, "destination: '*.test'", "destination"),
        ("destination: 'cp*.a.test'", "destination: '*.a.test'", "destination"),
        ("destination: '*.a.test'", "destination: '**.a.test'", "destination"),
        (f"{A}/v1/x", f"{A}/v1/*", "destination"),
        (f"{A}/v1/x", f"{A}/v1", "destination"),
        (A, "destination: 'tcp://a.test:443'", "destination"),
        ("destination: 'tcp://203.0.113.0/25:22'", "destination: 'tcp://203.0.113.0/24:22'", "destination"),
        (f"{A}/", A, "capabilities"),
        (f"{WRITE} [POST]", f"{WRITE} [POST, DELETE]", "methods"),
        (
            f"{A}, capabilities: read-only-fetch",
            f"{A}, capabilities: [read-only-fetch, file-transfer-inbound]",
            "capabilities",
        ),
        (f"{A}, payload_class: none", f"{A}, payload_class: identifier-only", "payload"),
        (f"{A}, payload_class: identifier-only", f"{A}, payload_class: any", "payload"),
        (f"{A}, payload_class: small", f"{A}, payload_class: large", "payload"),
        (f"{A}/", f"{A}/, credential: own", "credential"),
        (f"{A}/", f"{A}/, credential: t", "credential"),
        (f"{A}, credential: {{own_sha256: {'a' * 64}}}", f"{A}, credential: own", "credential"),
        (A, f"{A}, networks: [10.0.0.0/8]", "networks"),
        (f"{A}, budget: {{bytes_out: 1KiB}}", A, "budget"),
        (f"{A}, expires_at: 2028-01-01T00:00:00Z", f"{A}, expires_at: 2029-01-01T00:00:00Z", "expiry"),
        (f"{A}, expires_at: 2028-01-01T00:00:00Z", A, "expiry"),
        (f"{A}, expires_at: 2020-01-01T00:00:00Z", A, "destination"),
        (("budget: {bytes_out: 1MB}",), ("budget: {bytes_out: 1MiB}",), "budget.bytes_out"),
        (("budget: {window: 1h}",), ("budget: {window: unlimited}",), "budget.window"),
        (("budget: {destinations: 256}",), ("",), "budget.destinations"),
        (("budget: {credentials: []}",), ("",), "budget.credentials"),
        (("deny: ['**.b.test']",), ("deny: ['*.b.test']",), "deny"),
        (("",), ("inbound: [{port: 80, from: 192.0.2.0/24}]",), "inbound"),
    ],
)
def test_a_widening_is_a_narrowing_the_other_way(less, more, aspect):
    less, more = made(less), made(more)
    assert aspect in aspects(diff(less, more, NOW).widened)
    back = diff(more, less, NOW)
    assert aspect in aspects(back.narrowed)
    assert back.widened == []


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            "destination: [a.test, b.test]",
            ["id: x, destination: B.test.", "id: y, destination: 'https://a.test:443'"],
        ),
        (f"{WRITE} [POST, PUT]", [f"{WRITE} [PUT]", f"{WRITE} [post]"]),
        ("destination: '*.a.test'", ["destination: '*.a.test'", "destination: x.a.test"]),
        (f"{A}, networks: [10.0.0.0/8]", f"{A}, networks: [10.0.0.0/9, 10.128.0.0/9]"),
        (("budget: {window: 1h, bytes_out: 1KiB}",), ("budget: {bytes_out: 1024, window: 60m}",)),
    ],
)
def test_respelling_and_regrouping_change_nothing(one, other):
    assert diff(made(one), made(other), NOW)[:2] == ([], [])


@pytest.mark.parametrize(
    ("old", "new", "aspect"),
    [
        (f"{A}, payload_class: shaped", f"{A}, payload_class: other", "payload"),
        (f"{A}, credential: t", f"{A}, credential: {{name: t, header: X-Echo}}", "credential"),
        ([f"{A}, credential: admin", f"{A}/public"], f"{A}, credential: admin", "credential"),
        ([f"{A}/", f"{A}/x, budget: {{bytes_out: 1KiB}}"], f"{A}/", "budget"),
        (
            "destination: [a.test, b.test], budget: {bytes_out: 1KiB}",
            [f"destination: {host}, budget: {{bytes_out: 1KiB}}" for host in ("a.test", "b.test")],
            "budget",
        ),
        (
            "destination: '*.test', capabilities: read-only-fetch",
            f"{A}, capabilities: read-only-fetch",
            "capabilities",
        ),
    ],
    ids=[
        "schema",
        "header",
        "a broader credential takes over",
        "a share goes",
        "a share doubles",
        "git fetch",
    ],
)
def test_changes_that_look_harmless_but_widen(old, new, aspect):
    assert aspects(diff(made(old), made(new), NOW).widened) == {aspect}


def test_a_git_fetch_that_leaves_a_wildcard_rules_share_widens():
    rest = [
        "destination: '*.test', justification: T, methods: POST, budget: {bytes_out: 99}",
        "destination: 'tcp://**.test:443'",
    ]
    old, new = made([f"{A}/x", *rest]), made([f"{A}/x, capabilities: read-only-fetch", *rest])
    assert aspects(diff(old, new, NOW).widened) == {"budget"}


def test_the_command_exits_1_on_a_widening_only(cli):
    files = {"old.yaml": contract(f"{WRITE} [POST]"), "new.yaml": contract(f"{WRITE} [POST, PUT], class: c")}
    assert cli("diff", "old.yaml", "new.yaml", files=files) == (
        1,
        'Widened:\n  rule "r1": https://a.test: methods: POST -> POST, PUT\n'
        'Other changes:\n  rule "r1": class: unknown -> c\n',
        "",
    )
    back = cli("diff", "new.yaml", "old.yaml", "--json")
    change = {
        "aspect": "methods",
        "old": "POST, PUT",
        "new": "POST",
        "rule": "r1",
        "destination": "https://a.test",
    }
    assert (back.status, back.json["widened"], back.json["narrowed"]) == (0, [], [change])
    assert cli("diff", "old.yaml", "old.yaml") == (0, "Nothing is widened or narrowed.\n", "")
    assert cli("diff", "old.yaml", "missing.yaml").status == 2


def test_a_new_file_a_removed_file_a_spec_and_another_agent(cli):
    files = {
        "empty": "",
        "c.yaml": contract(A, "destination: b.test"),
        "b.yaml": contract(A, "destination: b.test").replace("agent: a", "agent: b"),
        "s.yaml": "version: 1\ncontract: c.yaml\nreach: {r1: [tunnel]}",
    }
    pairs = [
        ("empty", "c.yaml"),
        ("c.yaml", "empty"),
        ("s.yaml", "c.yaml"),
        ("c.yaml", "s.yaml"),
        ("c.yaml", "b.yaml"),
    ]
    assert [cli("diff", *pair, files=files).status for pair in pairs] == [1, 0, 1, 0, 1]


def test_a_contracts_text_stays_text_in_markdown(cli):
    text = "`a` | [b](https://b.test) <img src=x> @team"
    files = {"old.yaml": contract(A), "new.yaml": contract(f"{A}, purpose: '{text}'")}
    markdown = cli("diff", "old.yaml", "new.yaml", "--format", "markdown", files=files).out
    html = MarkdownIt().enable("table").render(markdown)
    assert html.count("<td>") == 5
    assert "<td><code>`a` | [b](https://b.test) &lt;img src=x&gt; @team</code></td>" in html


def injected(rule):
    return rule.credential and rule.credential.name


@pytest.mark.parametrize("seed", SEEDS)
def test_a_diff_with_no_widening_never_admits_a_new_request(seed):
    random, seen = Random(seed), Counter()
    for _ in range(200):
        contract = some_contract(random)
        one, other = valid(contract), valid(edited(random, contract))
        assert diff(one, one, NOW) == ([], [], []), contract
        for old, new in ((one, other), (other, one)) if other and other != one else ():
            if not diff(old, new, NOW).widened:
                for before, after in check_within(new, old, random, seen):
                    context = (before.id, after.id, old.to_stored(), new.to_stored())
                    assert set(before.then_drop) <= set(after.then_drop), context
                    assert injected(after) in (None, injected(before)), context
                    assert (after.bytes_out or 1000) <= (before.bytes_out or 1000), context
                    assert (after.requests or 1000) <= (before.requests or 1000), context
                    assert after.separate <= before.separate, context
                for rule in old.dropping_rules:
                    check_within(
                        new.narrowed(new.known_drops(rule.then_drop)),
                        old.narrowed(rule.then_drop),
                        random,
                        seen,
                    )
    assert min(seen[True, True], seen[True, False]) > ENOUGH, "the cases must exercise both outcomes"
