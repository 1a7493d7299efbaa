import base64
import gzip
import json
import struct
import zlib
from functools import partial
from itertools import product
from random import Random
from string import ascii_letters, digits, printable
from urllib.parse import quote

import brotli
import pytest
import zstandard

from ebpf_egress.broker.credentials.finder import finder_for
from ebpf_egress.broker.credentials.limits import CODED_TAIL_BYTES, MASK_TAIL_BYTES
from ebpf_egress.broker.credentials.masking import MaskedResponse, asking_for_readable
from ebpf_egress.broker.http.messages import Refused, RequestHead, ResponseHead
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.matchers.secrets import holds_secret

SECRET = b"k3y/Zq+81~~~???0pLm=9TtAa/e"
STARS = b"*" * len(SECRET)
FORMS = {
    "plain": lambda data: data,
    "hex": lambda data: data.hex().encode(),
    "HEX": lambda data: data.hex().upper().encode(),
    **{f"base64+{n}": lambda data, n=n: base64.b64encode(b"x" * n + data + b"y") for n in range(3)},
    "base64url": lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
}
ESCAPES = {
    "none": lambda data: data,
    "percent": lambda data: quote(data, safe="").encode(),
    "percent-all": lambda data: b"".join(b"%%%02x" % byte for byte in data),
    "json": lambda data: json.dumps(data.decode()).replace("/", "\\/").replace("+", "\\u002B").encode(),
    "json-all": lambda data: b"".join(b"\\u%04x" % byte for byte in data),
    "json-percent": lambda data: quote(data.replace(b"/", b"\\/"), safe="").encode(),
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "percent-utf-16": lambda data: quote(data, safe="").encode("utf-16-be"),
}
COMPRESSORS = {
    b"gzip": lambda data: gzip.compress(data[:9], 1) + gzip.compress(data[9:], 1),
    b"deflate": zlib.compress,
    b"Deflate": partial(zlib.compress, wbits=-15),
    b"br": partial(brotli.compress, quality=1),
    b"zstd": zstandard.compress,
    b"gzip, br": lambda data: brotli.compress(gzip.compress(data), quality=1),
}


class Relay:
    """This is both ends of one masked response, and its scheduler."""

    def __init__(self, *headers, status=200, secret=SECRET, asked=b"gzip, deflate, br, zstd"):
        self.head, self.trailers, self.refused, self.closed = None, None, None, False
        self.pieces, self.reports, self.jobs, self.paused = [], [], [], False
        request = RequestHead("https", 443, "GET", b"/", [(b"Accept-Encoding", asked)])
        finder = finder_for((("token", secret),))
        self.masked = MaskedResponse(self, request, finder, partial(finder.masked, self.reports.append), self)
        self.masked.side = self
        self.masked.response_head(ResponseHead(status, b"OK", list(headers)))

    def give(self, data, size=1 << 16, end=True):
        for at in range(0, len(data), size):
            if not self.refused:
                self.masked.response_body(data[at : at + size])
                self.work()
        if end and not self.refused:
            self.masked.response_end([])
            self.work()
        return b"".join(self.pieces)

    def work(self):
        while self.jobs:
            self.jobs.pop(0)()

    def add(self, job):
        self.jobs.append(job)

    def response_head(self, response):
        self.head = response

    def response_body(self, piece):
        self.pieces.append(piece)

    def response_end(self, trailers):
        self.trailers = trailers

    def upstream_closed(self, fault, **_):
        self.closed = True

    def refuse(self, reason):
        self.refused = reason
        self.masked.cancel()

    def set_paused(self, paused):
        self.paused = paused

    def cancel(self):
        pass


@pytest.mark.parametrize("escape", ESCAPES)
@pytest.mark.parametrize("form", FORMS)
def test_what_the_classifier_finds_is_masked_wherever_the_pieces_are_cut(form, escape):
    before, after = b"a%20b \\/ \0\0 before ", b" after %41"
    body = before + ESCAPES[escape](FORMS[form](SECRET)) + after
    assert holds_secret(body, [SECRET])
    results = set()
    for size in (1, 2, 7, 64, len(body)):
        relay = Relay()
        results.add(seen := relay.give(body, size))
        assert relay.reports == ["token"]
        assert len(seen) == len(body) and seen.startswith(before) and seen.endswith(after)
        assert not holds_secret(seen, [SECRET[:10], SECRET[-10:]])
    assert len(results) == 1


@pytest.mark.parametrize("seed", range(20))
def test_any_secret_is_masked_under_any_mixture_of_escapes(seed):
    random = Random(seed)
    alphabet = random.choice([ascii_letters + digits, ascii_letters + "/+=-_.", printable[:95]])
    secret = "".join(random.choices(alphabet, k=random.choice([6, 9, 20, 200]))).encode()
    for form, share in product(FORMS.values(), (0.03, 0.5)):
        escaped = b"".join(
            random.choice([b"%%%02X", b"\\u%04x"]) % byte
            if byte in b"%\\" or random.random() < share
            else bytes([byte])
            for byte in form(secret)
        )
        relay = Relay(secret=secret)
        seen = relay.give(b"a " + escaped + b" b", random.choice([61, 10_000]))
        assert relay.reports == ["token"] and not holds_secret(seen, [secret])


@pytest.mark.parametrize("filler", [b"a", b"%41", b"\0", b"ab cd\n"])
def test_a_long_body_changes_only_where_the_secret_was(filler):
    body = (filler * 30_000 + SECRET) * 3
    assert Relay().give(body, 10_007) == body.replace(SECRET, STARS)


def test_heads_and_trailers_are_masked():
    relay = Relay((b"Location", b"https://b.test/?k=" + quote(SECRET, safe="").encode()), status=302)
    relay.masked.response_end([(b"X-Echo", b"Bearer " + SECRET)])
    assert relay.head.headers[0][1].rstrip(b"*") == b"https://b.test/?k="
    assert relay.trailers == [(b"X-Echo", b"Bearer " + STARS)]


def test_what_is_held_back_is_the_same_whether_or_not_a_guess_is_right():
    guess = b"data: " + SECRET[:-1]
    for stream in (guess, guess + b"\n\n", b"x" * (MASK_TAIL_BYTES + 50) + SECRET[:9]):
        right, wrong = Relay(), Relay(secret=b"another-and-much-longer-secret-0123456789")
        assert right.give(stream, 5000, end=False) == wrong.give(stream, 5000, end=False)
        assert right.pieces == wrong.pieces and right.reports == []
    assert len(b"".join(right.pieces)) == len(stream) - MASK_TAIL_BYTES


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (b"text/event-stream", b"data: word\n\n"),
        (b"application/json", b'{"a":1}'),
        (b"application/grpc", b"\0\0\0\0\4word"),
        (b"application/vnd.amazon.eventstream", b"\0\0\0\x08word"),
    ],
)
@pytest.mark.parametrize("size", [1, 100])
def test_each_event_or_message_is_sent_as_soon_as_it_is_whole(kind, message, size):
    relay = Relay((b"Content-Type", kind))
    for count in (1, 2, 3):
        assert relay.give(message, size, end=False) == message * count


def test_a_secret_with_spaces_is_held_until_its_line_ends():
    secret = b'correct "horse", battery'
    assert Relay(secret=secret).give(b"<" + secret + b">\n", 1, end=False) == b"<" + b"*" * 24 + b">\n"


def test_the_start_of_a_secret_is_dropped_when_the_origin_breaks_off():
    relay = Relay()
    relay.give(b"key " + SECRET[:-1], end=False)
    relay.masked.upstream_closed(Refused())
    assert (relay.pieces, relay.closed) == ([b"key "], True)


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("coding", COMPRESSORS)
def test_a_compressed_secret_is_sent_decoded_and_masked(coding, size, has_length):
    coded = COMPRESSORS[coding](b"the key is " + SECRET + b".")
    relay = Relay((b"Content-Encoding", coding), *[(b"Content-Length", b"%d" % len(coded))] * has_length)
    assert relay.give(coded, size) == b"the key is " + STARS + b"."
    assert (relay.head.headers, relay.trailers) == ([], [])
    assert b"content-length" not in relay.head.fields


def test_a_compressed_event_is_not_delayed():
    relay, stream = Relay((b"Content-Encoding", b"gzip")), zlib.compressobj(wbits=31)
    event = b"data: one\n\n"
    assert relay.give(stream.compress(event) + stream.flush(zlib.Z_SYNC_FLUSH), end=False) == event


@pytest.mark.parametrize("holds", [b"", SECRET])
def test_a_stored_compressed_object_arrives_unchanged_or_is_cut_before_its_secret(holds):
    coded = gzip.compress(Random(1).randbytes(2 * CODED_TAIL_BYTES) + holds + b"end" * 50, 1)
    headers = [(b"Content-Encoding", b"gzip"), (b"Content-Length", b"%d" % len(coded))]
    relay = Relay(*headers, asked=b"identity")
    seen = relay.give(coded)
    assert relay.head.headers == headers
    if holds:
        assert relay.refused is Reason.RESPONSE_UNREADABLE and 0 < len(seen) <= CODED_TAIL_BYTES + 1000
    else:
        assert seen == coded


@pytest.mark.parametrize("coding", [b"gzip", b"br", b"zstd"])
def test_a_body_that_expands_greatly_waits_for_its_reader(coding):
    relay, size = Relay((b"Content-Encoding", coding)), 8 << 20
    relay.masked.response_body(COMPRESSORS[coding](b"\n" * size))
    for _ in range(3):
        relay.jobs.pop()()
    relay.masked.set_paused(True)
    relay.masked.response_end([])
    relay.work()
    assert relay.paused and sum(map(len, relay.pieces)) < size // 2 and relay.trailers is None
    relay.masked.set_paused(False)
    relay.work()
    assert sum(map(len, relay.pieces)) == size and relay.trailers == []


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ((b"Content-Encoding", b"compress"), b"x"),
        ((b"Content-Encoding", b"gzip"), gzip.compress(b"words" * 9)[:-9]),
        ((b"Content-Encoding", b"br"), b"not brotli at all"),
        ((b"Content-Type", b"application/grpc"), b"\1\0\0\0\1x"),
    ],
    ids=["unknown", "cut", "damaged", "grpc"],
)
def test_what_cannot_be_decoded_is_refused(header, body):
    relay = Relay(header)
    relay.give(body)
    assert (relay.refused, relay.trailers) == (Reason.RESPONSE_UNREADABLE, None)


@pytest.mark.parametrize(("asked", "told"), [(b"gzip", False), (b"identity", True)])
def test_a_head_request_cannot_measure_a_compressed_echo(asked, told):
    relay = Relay(asked=asked)
    response = ResponseHead(200, b"OK", [(b"Content-Encoding", b"gzip"), (b"Content-Length", b"77")])
    response.bodyless = True
    relay.masked.response_head(response)
    assert ((b"Content-Length", b"77") in relay.head.headers) == told


def test_an_empty_last_frame_is_not_taken_for_excess():
    relay = Relay((b"Content-Length", b"4"))
    relay.give(b"word", 2, end=False)
    relay.masked.response_body(b"")
    assert (relay.give(b""), relay.refused) == (b"word", None)


def test_the_origin_is_asked_only_for_what_can_be_decoded():
    sent = [(b"Accept-Encoding", b"dcb, gzip;q=0.5, *"), (b"Sec-WebSocket-Extensions", b"permessage-deflate")]
    request = RequestHead("https", 443, "GET", b"/", sent)
    assert asking_for_readable(request).headers == [(b"Accept-Encoding", b"gzip;q=0.5")]
    assert request.headers == sent


def frame(first, payload):
    length = struct.pack("!BH", 126, len(payload)) if len(payload) > 125 else bytes([len(payload)])
    return bytes([first]) + length + payload


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_websocket_messages_are_masked_across_fragments_and_sent_when_whole(size):
    whole = frame(0x82, b"x" * 200 + SECRET) + frame(0x81, b"") + frame(0x88, b"\x03\xe8" + SECRET)
    assert Relay(status=101).give(whole, size, end=False) == whole.replace(SECRET, STARS)
    fragments = frame(0x01, SECRET[:9]) + frame(0x89, b"ping") + frame(0x00, b"") + frame(0x80, SECRET[9:])
    assert Relay(status=101).give(fragments, size, end=False) == frame(0x89, b"ping") + frame(0x81, STARS)
