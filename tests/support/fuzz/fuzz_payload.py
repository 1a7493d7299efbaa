"""Decompression and the classifiers. The first byte picks the coding."""

import gzip
import zlib

import brotli
import zstandard

from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.inspect.codings import decoded
from ebpf_egress.policy.matchers.files import holds_file
from ebpf_egress.policy.matchers.protocol import RequestContent
from ebpf_egress.policy.matchers.secrets import holds_secret, redacted
from ebpf_egress.policy.payloads import PayloadClass
from ebpf_egress.policy.request import RequestFacts

CODINGS = [b"", b"gzip", b"deflate", b"br", b"zstd"]
BODY = b'{"id": 7, "note": "a%41\\u0041 c2VjcmV0LXZhbHVl", "list": [1e9, {}]}'
SEEDS = [
    bytes([number]) + pack(BODY)
    for number, pack in enumerate([bytes, gzip.compress, zlib.compress, brotli.compress, zstandard.compress])
]
SCHEMA = {"properties": {"id": {"multipleOf": 0.5}, "list": {"uniqueItems": True}}}
VALUE = b"injected-value"
CEILING = 8192


def check(data):
    try:
        body = decoded(data[1:], CODINGS[sum(data[:1]) % len(CODINGS)], CEILING)
    except Refused:
        return
    assert len(body) <= max(CEILING, len(data))
    holds_file(body, multipart=True)
    content = RequestContent(RequestFacts("https", "a.test", 443, "POST"), body, b"", [VALUE])
    PayloadClass("c", None, None, SCHEMA, ("secrets",)).content_refusal(content)
    half = len(body) // 2
    assert holds_secret(body[:half] + VALUE + body[half:], [VALUE])
    assert VALUE not in redacted(body[:half] + VALUE + body[half:], [VALUE])
