import json

import pytest

from ebpf_egress.broker.http.messages import ResponseHead
from ebpf_egress.broker.inspect.listings import ListingFilter
from ebpf_egress.policy.matchers.mcp import McpAccess

ALL = json.dumps({"id": 1, "result": {"tools": [{"name": "rm"}, {"name": "ls"}], "nextCursor": "c"}}).encode()
SHOWN = b'{"id":1,"result":{"tools":[{"name":"ls"}],"nextCursor":"c"}}'


def filter_for(kind, *more):
    listing = ListingFilter([McpAccess(("ls",))])
    return listing if listing.head(ResponseHead(200, b"OK", [(b"Content-Type", kind), *more])) else None


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_an_event_is_sent_as_soon_as_it_is_whole(end):
    stream = (b": ping\n\nid: 7\ndata: " + ALL.replace(b" [", b"\ndata:[") + b"\n\n").replace(b"\n", end)
    listing = filter_for(b"text/event-stream")
    assert (
        b"".join(listing.feed(bytes([byte])) for byte in stream)
        == b": ping\n\nid: 7\ndata: " + SHOWN + b"\n\n"
    )


def test_a_document_is_sent_at_its_end():
    listing = filter_for(b"application/json")
    assert (listing.feed(ALL), listing.end()) == (b"", SHOWN)


def test_what_cannot_be_read_is_not_sent():
    assert filter_for(b"application/json", (b"Content-Encoding", b"gzip")) is None
    assert filter_for(b"text/event-stream").feed(b"data: " + ALL[:-1] + b"\n\n") is None
