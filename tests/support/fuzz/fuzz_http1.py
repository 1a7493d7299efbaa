"""Fuzzes the HTTP/1.1 readers. What the broker would write must mean the same to h11, another parser."""

import h11

from ebpf_egress.broker.http import http1
from ebpf_egress.broker.http.messages import Refused, check_trailers
from tests.support.transcripts import read_requests, read_responses

SEEDS = [
    b"GET /? HTTP/1.1\r\nHost: a\r\nConnection: x, Upgrade\r\nUpgrade: websocket\r\nTE: trailers\r\n\r\n",
    b"FROB http://a:80/ HTTP/1.0\r\nHost: a\r\nContent-Length: 2\r\n\r\nabOPTIONS * HTTP/1.1\r\n\r\n",
    b"PUT / HTTP/1.1\r\nHost: [::1]\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nab\r\n0\r\nA: b\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 1\r\nConnection: close\r\n\r\na",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
]


def check(data):
    found, refused = read_requests(data)
    in_pieces, refused_in_pieces = read_requests(data, 1 + len(data) % 5)
    if not refused and not refused_in_pieces:
        assert [(r.target, r.headers, *rest) for r, *rest in found] == [
            (r.target, r.headers, *rest) for r, *rest in in_pieces
        ]
    for request, body, trailers in found:
        check_rewritten(request, body, trailers)
    for response, _, _ in read_responses(data)[0]:
        head = http1.response_head(response)
        assert head.count(b"\n") == head.count(b"\r") == len(response.headers) + 2


def check_rewritten(request, body, trailers):
    try:
        request.settle_host(None)
    except Refused:
        return
    # h11 takes only ASCII in a target. Some clients send UTF-8 as it is, and the broker lets them.
    if not check_trailers(trailers) or not request.target.isascii():
        return
    written = http1.request_head(request)
    if request.length is None:
        written += (http1.chunk(body) if body else b"") + http1.last_chunk(trailers)
    else:
        written += body
    origin = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 20)
    origin.receive_data(written)
    head, seen = origin.next_event(), b""
    assert (head.method.decode(), head.target) == (request.method, request.target)
    assert dict(head.headers)[b"host"] == request.authority
    while isinstance(event := origin.next_event(), h11.Data):
        seen += event.data
    assert isinstance(event, h11.EndOfMessage)
    assert (seen, origin.trailing_data[0]) == (body, b"")
