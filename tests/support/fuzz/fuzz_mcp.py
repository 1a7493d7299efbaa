"""The MCP matcher, and the filter of a server's listings. The first byte picks which."""

import json

from ebpf_egress.broker.http.messages import ResponseHead
from ebpf_egress.broker.inspect.listings import ListingFilter
from ebpf_egress.policy.matchers.mcp import McpAccess
from ebpf_egress.policy.matchers.operations import loggable, read
from ebpf_egress.policy.request import RequestFacts

ACCESS = McpAccess(("get_*",), ("file:///docs/*",))
CALLS = [
    {"id": 1, "method": "tools/call", "params": {"name": "get_a"}},
    {"id": 2, "method": "resources/read", "params": {"uri": "file:///docs/%41"}},
    {"method": "completion/complete", "params": {"ref": {"name": "a"}}},
    {"method": "subscriptions/listen", "params": {"notifications": {"resourceSubscriptions": ["a"]}}},
    {"id": 3, "result": {}},
]
LISTING = json.dumps({"result": {"tools": [{"name": "get_a"}, {"name": "rm"}]}}).encode()
SEEDS = [
    *(b"\0" + json.dumps(call).encode() for call in (CALLS, *CALLS)),
    b"\1event: endpoint\r\ndata: /a\r\n\r\nid: 1\ndata: " + LISTING + b"\n\n",
]
POST = RequestFacts("https", "a.test", 443, "POST", "/mcp", content_type="application/json")


def filtered(pieces):
    listing = ListingFilter([ACCESS])
    listing.head(ResponseHead(200, b"OK", [(b"content-type", b"text/event-stream")]))
    sent = [*map(listing.feed, pieces), listing.end()]
    return None if None in sent else b"".join(sent)


def check(data):
    body = data[1:]
    if sum(data[:1]) % 2:
        whole, cut = filtered([body]), filtered([body[at : at + 3] for at in range(0, len(body), 3)])
        assert (whole is None) == (cut is None)
        assert whole is None or whole.split() == cut.split()
        return
    found = read(ACCESS, POST, body)
    assert found
    json.dumps(loggable(found), ensure_ascii=False).encode()
    if all(map(ACCESS.need, found)):
        calls = json.loads(body)
        for call in calls if isinstance(calls, list) else [calls]:
            assert call.get("method") != "tools/call" or call["params"]["name"].startswith("get_")
