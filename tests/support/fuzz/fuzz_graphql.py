"""The GraphQL matcher. What it reads as queries alone is no mutation to graphql-core's own executor."""

import json
from urllib.parse import urlencode

from graphql import OperationType, get_operation_ast, parse

from ebpf_egress.policy.matchers.graphql import GraphqlAccess
from ebpf_egress.policy.matchers.operations import loggable, read
from ebpf_egress.policy.request import RequestFacts

QUERIES = GraphqlAccess(("query",))
DOCUMENT = (
    'query A($v: Int = 1) { x: a(s: """b""") ...F } # c\nmutation B { b } fragment F on Q { ... @skip { c } }'
)
CALL = {"query": DOCUMENT, "operationName": "A"}
SEEDS = [b"\0" + json.dumps([CALL]).encode(), b"\1" + urlencode(CALL).encode(), b"\2" + DOCUMENT.encode()]
POST = RequestFacts("https", "a.test", 443, "POST", "/graphql", content_type="application/json")


def check(data):
    form, text = sum(data[:1]) % 3, data[1:]
    request, body = POST, text
    if form == 1:
        request, body = POST._replace(method="GET", query=text.decode("ascii", "surrogateescape")), b""
    elif form == 2:
        body = json.dumps({"query": text.decode(errors="replace"), "operationName": "A"}).encode()
    found = read(QUERIES, request, body)
    assert found
    json.dumps(loggable(found), ensure_ascii=False).encode()
    if form != 1 and all(map(QUERIES.need, found)):
        calls = json.loads(body)
        for call in calls if isinstance(calls, list) else [calls]:
            chosen = get_operation_ast(parse(call["query"]), call.get("operationName") or None)
            assert chosen.operation is OperationType.QUERY
