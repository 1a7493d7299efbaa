"""A malformed HTTP/2 request gets a stream error and no more (RFC 9113, 8.1.1). Its connection goes on."""

import h2.events
import pytest
from hyperframe.frame import DataFrame, HeadersFrame

from tests.system.broker.helpers import WRITES, Client, Http2

HOST, TINY = "strict.example.test", "tiny.example.test"
PROTOCOL_ERROR = 1
METHOD, SCHEME, AUTHORITY, PATH = HEAD = [
    (":method", "POST"),
    (":scheme", "https"),
    (":authority", HOST),
    (":path", "/echo"),
]

# Each case is a list of frames: a list is HEADERS, and bytes are DATA. The last frame ends the stream.
CASES = {
    "an upper-case name": [[*HEAD, ("X-Test", "a")]],
    "an empty name": [[*HEAD, ("", "a")]],
    "a line break in a value": [[*HEAD, ("x", "a\r\n\r\nGET /private HTTP/1.1")]],
    "a space before a value": [[*HEAD, ("x", " a")]],
    "a line break in the path": [
        [METHOD, SCHEME, AUTHORITY, (":path", "/ HTTP/1.1\r\nHost: a\r\n\r\nGET /")]
    ],
    "an unknown pseudo-header": [[*HEAD, (":test", "a")]],
    "a response's pseudo-header": [[*HEAD, (":status", "200")]],
    "an interim response's pseudo-header": [[(":status", "100"), *HEAD]],
    "a pseudo-header after a header": [[("x", "a"), *HEAD]],
    "a pseudo-header after a cookie": [[("cookie", "a=b"), *HEAD]],
    "a pseudo-header in the trailers": [HEAD, b"a", [METHOD]],
    "trailers that do not end the stream": [HEAD, b"a", [("x", "a")], b""],
    "Connection": [[*HEAD, ("connection", "keep-alive")]],
    "Transfer-Encoding": [[*HEAD, ("transfer-encoding", "chunked")]],
    "TE with more than trailers": [[*HEAD, ("te", "trailers, deflate")]],
    "an empty path": [[METHOD, SCHEME, AUTHORITY, (":path", "")]],
    **{f"no {left[0]}": [[field for field in HEAD if field != left]] for left in HEAD},
    **{f"{field[0]} twice": [[*HEAD, field]] for field in HEAD},
    "a length that is no number": [[*HEAD, ("content-length", "x")], b"a"],
    "a length and no body": [[*HEAD, ("content-length", "1")]],
    "a body and a length of 0": [[*HEAD, ("content-length", "0")], b"test"],
    "a frame over the length": [[*HEAD, ("content-length", "1")], b"test"],
    "two frames over the length": [[*HEAD, ("content-length", "5")], b"test", b"test"],
    "a body under the length": [[*HEAD, ("content-length", "5")], b"test"],
}


@pytest.fixture(scope="module")
def origin(site):
    return site.world.https(HOST)


@pytest.fixture(scope="module")
def agent(site, origin):
    agent = Client(site, [{"destination": [f"https://{HOST}", f"https://{TINY}"], **WRITES}])
    yield agent
    agent.close()


@pytest.mark.parametrize("case", CASES)
def test_a_malformed_request_gets_a_stream_error(agent, origin, case):
    client = Http2(agent.tls(HOST, alpn="h2"))
    logged = len(agent.decisions(0, reason="malformed-request"))
    # h2 would not send these frames, so it is only made to think that it has opened the stream.
    client.flush()
    client.h2.send_headers(1, [METHOD, SCHEME])
    client.h2.data_to_send()
    frames = [
        DataFrame(1, part)
        if isinstance(part, bytes)
        else HeadersFrame(1, client.h2.encoder.encode(part), flags=["END_HEADERS"])
        for part in CASES[case]
    ]
    frames[-1].flags.add("END_STREAM")
    client.sock.sendall(b"".join(frame.serialize() for frame in frames))
    first = client.wait(1, h2.events.StreamReset)[0]
    assert (type(first), first.error_code) == (h2.events.StreamReset, PROTOCOL_ERROR)
    assert client.answer(client.send("POST", f"https://{HOST}/echo", b"next")).body == b"next"
    assert {request.body for request in origin.requests} <= {b"next", b""}
    agent.decisions(logged + 1, reason="malformed-request")


def test_a_body_in_thousands_of_tiny_frames_is_well_formed(agent, site):
    origin, body = site.world.https(TINY), bytes(range(250)) * 20
    client = Http2(agent.tls(TINY, alpn="h2"))
    stream = client.send("POST", f"https://{TINY}/echo", end=False)
    for byte in body:
        client.h2.send_data(stream, bytes([byte]))
    client.h2.end_stream(stream)
    client.flush()
    assert client.answer(stream).body == origin.requests[0].body == body
