import itertools

import pytest

from tests.support.transcripts import read_requests, read_responses

POST = b"POST / HTTP/1.1\r\nHost: a.test\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
NEXT = b"GET /next HTTP/1.1\r\nHost: a.test\r\n\r\n"
STEPS = pytest.mark.parametrize("step", [1, 2, 3, 7, None])

CORRECT = {
    "a length": (POST + b"Content-Length: 4\r\n\r\n\r\n\r\n", "POST", b"\r\n\r\n", []),
    "chunks": (CHUNKED + b"2;x=y\r\nab\r\n4\r\n\r\n\r\n\r\n0\r\n\r\n", "POST", b"ab\r\n\r\n", []),
    "trailers": (CHUNKED + b"1\r\na\r\n0\r\nDigest: d\r\n\r\n", "POST", b"a", [(b"Digest", b"d")]),
    "a method of its own": (
        b"FROB / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 1\r\n\r\nx",
        "FROB",
        b"x",
        [],
    ),
    "a blank line first": (b"\r\n" + POST + b"\r\n", "POST", b"", []),
    "h2c with a body": (
        POST + b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\nx",
        "POST",
        b"x",
        [],
    ),
}
AMBIGUOUS = {
    "length and chunks": POST + b"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "chunks and length": POST + b"Transfer-Encoding: chunked\r\nContent-Length: 4\r\n\r\n0\r\n\r\n",
    "two lengths": POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
    "a list of lengths": POST + b"Content-Length: 1, 1\r\n\r\na",
    "a signed length": POST + b"Content-Length: +1\r\n\r\na",
    "another coding": POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    "an unknown coding": POST + b"Transfer-Encoding: xchunked\r\n\r\n0\r\n\r\n",
    "chunks in 1.0": b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "a space before the colon": POST + b"Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
    "a folded line": POST + b"X: a\r\n b\r\n\r\n",
    "a bare line feed": POST + b"X: a\nY: b\r\n\r\n",
    "only line feeds": b"GET / HTTP/1.1\nHost: a.test\n\n",
    "a bare return": POST + b"X: a\rY: b\r\n\r\n",
    "two hosts": POST + b"Host: b.test\r\n\r\n",
    "two types": POST + b"Content-Type: a/b\r\nContent-Type: c/d\r\n\r\n",
    "a chunk too long": CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
    "a line feed in a chunk's line": CHUNKED + b"1;x\na\r\n0\r\n\r\n",
    "no version": b"GET /\r\n\r\n",
    "not http": b"\x00\x01\x02",
}


@STEPS
@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_request_ends_where_the_next_begins(case, step):
    stream, *expected = CORRECT[case]
    found, refused = read_requests(stream + NEXT, step)
    assert not refused
    assert [[request.method, *rest] for request, *rest in found] == [expected, ["GET", b"", []]]
    assert found[1][0].target == b"/next"


@pytest.mark.parametrize("step", [1, None])
@pytest.mark.parametrize("case", AMBIGUOUS)
def test_ambiguous_framing_is_refused(case, step):
    assert read_requests(AMBIGUOUS[case], step) == ([], True)


@pytest.mark.parametrize("start", [POST + b"X: ", CHUNKED + b"0\r\nX: ", CHUNKED + b"1;"])
def test_a_head_or_trailer_without_end_is_refused(start):
    assert read_requests(start + b"a" * 60_000, 4096) == ([], False)
    assert read_requests(start + b"a" * 80_000, 4096) == ([], True)


def test_hop_by_hop_headers_stay_behind():
    [(request, _, _)], _ = read_requests(
        POST + b"Connection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: 5\r\nX-End: 2\r\n\r\n"
    )
    assert request.headers == [(b"X-End", b"2")]


@STEPS
def test_responses_are_framed_by_status_method_and_headers(step):
    stream = (
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
        b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n"
        b"HTTP/1.1 200\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
        b"HTTP/1.0 404 Gone\r\nContent-Length: 2\r\n\r\nno"
    )
    found, refused = read_responses(stream, step)
    assert [(r.status, body) for r, body, _ in found] == [(103, b""), (304, b""), (200, b"a"), (404, b"no")]
    assert not refused
    [(_, body, _)], _ = read_responses(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", step, "HEAD")
    assert body == b""


def test_a_request_is_read_the_same_whatever_came_before_it():
    def seen(found):
        return [(head.method, head.target, head.headers, head.fields, body) for head, body, _ in found]

    requests = [
        NEXT,
        NEXT.replace(b"GET /next", b"DELETE /other"),
        POST + b"Connection: X-Hop\r\nX-Hop: 1\r\nAuthorization: a\r\n\r\n",
        POST + b"Connection: X-Hop\r\nX-Hop: 1\r\nAuthorization: b\r\n\r\n",
        *(stream for stream, *_ in CORRECT.values()),
    ]
    for first, second in itertools.product(requests, repeat=2):
        order = [first, first, second, second, first]
        together, refused = read_requests(b"".join(order))
        assert not refused
        assert seen(together) == [seen(read_requests(one)[0])[0] for one in order]


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_ambiguous_framing_is_refused_after_repeated_heads(case):
    found, refused = read_requests((POST + b"\r\n") * 2 + AMBIGUOUS[case])
    assert (len(found), refused) == (2, True)
