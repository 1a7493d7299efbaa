"""Requests that llhttp never sees: HTTP/2's header lists, and calls to /v1/fetch. Each is then judged."""

import orjson

from ebpf_egress.broker.downstream.api import InvalidApiCall, read_fetch
from ebpf_egress.broker.downstream.http2 import read_request
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.inspect.judge import Judge
from ebpf_egress.policy.load.assemble import assemble
from tests.support.fuzz.fuzz_http1 import check_rewritten

SEEDS = [
    b":method|GET|:scheme|https|:authority|a.test|:path|/pub/a?b|te|trailers|cookie|a=b",
    b":method|POST|:scheme|https|:path|/pub/%2e|host|a.test:443|content-length|2|x-http-method-override|GET",
    b'{"agent":"a","run_id":"r","method":"GET","url":"https://a.test/pub/x#y","payload_class":"none"}',
    b'{"agent":"a","run_id":"r","method":"PUT","url":"http://\xc3\xa9.test:81","headers":{"A":"b"},"body":"x"}',
]
JUDGE = Judge(assemble({"allow": ["https://a.test/pub"]}, None, 0), observe=False)


def check(data):
    try:
        request, body = _fetch(data) if data.startswith(b"{") else _http2(data)
        request.settle_host(None)
    except (Refused, InvalidApiCall, orjson.JSONDecodeError):
        return
    check_rewritten(request, body, [])
    verdict = JUDGE.whole(request, JUDGE.head(request, [], 0), body, [], [], 0)
    if verdict.decision.allowed:
        assert (request.host, request.method in ("GET", "HEAD"), body) == ("a.test", True, b"")


def _fetch(data):
    return read_fetch(orjson.loads(data))


def _http2(data):
    words = data.split(b"|")
    request = read_request("https", 443, list(zip(words[::2], words[1::2], strict=False)), len(data) % 2 == 0)
    if (request.length or 0) > 1000:
        raise Refused
    return request, bytes(request.length or 0)
