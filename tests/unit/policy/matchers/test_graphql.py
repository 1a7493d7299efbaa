import gzip
import json
from urllib.parse import urlencode

import pytest

from tests.support.operations import allows, inspect
from tests.support.policies import policy, reason

RULES = policy("destination: a.test/graphql, graphql: [query, mutation.open], justification: T")
BOTH = "query A { a } mutation B { merge }"


@pytest.mark.parametrize(
    ("call", "allowed"),
    [
        ({"query": '{ a(s: "mutation { merge }") } # mutation'}, True),
        ({"query": "mutation { merge: open { merge } __typename }", "variables": {"query": 1}}, True),
        ({"query": BOTH, "operationName": "A"}, True),
        ([{"query": "{ a }"}, {"query": "mutation { open }"}], True),
        ({"query": "mutation { open: merge }"}, False),
        ({"query": "mutation { open ...F } fragment F on M { ... { ...F merge @skip(if: true) } }"}, False),
        ({"query": "mutation { ...F } fragment F on M { merge } fragment F on M { open }"}, False),
        ({"query": BOTH, "operationName": "B"}, False),
        ({"query": BOTH}, False),
        ({"query": "mutation A { merge } query A { a }", "operationName": "A"}, False),
        ({"query": "subscription { a }"}, False),
        ({"query": "mutation { open #\u2028 merge\n}"}, False),
        ({"query": "{ a }", "Query": "mutation { merge }"}, False),
        ({"query": "{ a }", "documentId": "7"}, False),
        ({"query": "{ a }", "extensions": {"persistedQuery": {"sha256Hash": "7"}}}, False),
        ({"query": "{ a " * 5000 + "}" * 5000}, False),
        ([{"query": "{ a }"}, {"query": "mutation { merge }"}], False),
        ([], False),
    ],
)
def test_documents(call, allowed):
    body = json.dumps(call).encode()
    assert allows(RULES, "POST /graphql", body) == allowed
    assert (
        allows(RULES, "POST /graphql", gzip.compress(body), headers={"Content-Encoding": "gzip"}) == allowed
    )
    if isinstance(call, dict):
        query = urlencode({key: json.dumps(v) if isinstance(v, dict) else v for key, v in call.items()})
        assert allows(RULES, f"GET /graphql?{query}") == allowed
        assert (reason(RULES, f"a.test/graphql?{query}") == "allowed") == allowed


@pytest.mark.parametrize(
    ("line", "body", "kind", "headers"),
    [
        ("POST /graphql", b'{"query": "mutation { merge }", "query": "{ a }"}', "application/json", {}),
        ("POST /graphql?query=mutation{merge}", b'{"query": "{ a }"}', "application/json", {}),
        ("POST /graphql", b'{"query": "{ a }"}', "application/json; charset=utf-7", {}),
        ("POST /graphql", b'{"query": "{ a }"}', "application/x-www-form-urlencoded", {}),
        ("POST /graphql", b"mutation { merge }", "application/graphql", {}),
        ("GET /graphql?query={a}&query=mutation{merge}", b"", None, {}),
        ("GET /graphql?query={a}", b'{"query": "mutation { merge }"}', "application/json", {}),
        ("GET /graphql?query={a}", b"", None, {"X-HTTP-Method-Override": "POST"}),
        ("GET /graphql", b"", None, {}),
    ],
)
def test_other_ways_to_send_a_document(line, body, kind, headers):
    assert not allows(RULES, line, body, kind, headers=headers)


def test_the_verdict_has_the_root_fields_and_their_capability():
    verdict, _ = inspect(RULES, "POST /graphql", b"{ x: a b }", "application/graphql")
    assert (verdict.facts.operations, verdict.decision.capability) == (
        ("query.a", "query.b"),
        "read-only-fetch",
    )


def test_dropping_writes_leaves_queries():
    narrowed = RULES.narrowed(["r1:authenticated-write"])
    bodies = (b"{ a }", b"mutation { open }")
    verdicts = [inspect(narrowed, "POST /graphql", body, "application/graphql")[0] for body in bodies]
    assert [verdict.decision.reason.slug for verdict in verdicts] == ["allowed", "capability-not-allowed"]


def test_each_mutation_falls_to_the_rule_that_lists_it():
    rule = "destination: a.test/graphql, justification: T, graphql: "
    rules = policy(rule + "query", rule + "mutation.open")
    assert (
        inspect(rules, "POST /graphql", b"mutation { open }", "application/graphql")[0].decision.rule.id
        == "r2"
    )
