import pytest

from ebpf_egress.broker.http.http1 import ResponseReader
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.model.reasons import Reason
from tests.support.odd_responses import ACCEPTED, AMBIGUOUS, CHUNKED, OK
from tests.support.transcripts import read_responses


@pytest.mark.parametrize("step", [1, None])
@pytest.mark.parametrize("case", ACCEPTED)
def test_an_odd_response_is_read_with_clean_framing(case, step):
    [(response, body, _)], refused = read_responses(ACCEPTED[case], step)
    assert (response.status, body, refused) == (200, b"hello", False)
    lengths = [value.strip() for name, value in response.headers if name.lower() == b"content-length"]
    assert lengths in ([], [b"5"])
    assert response.fields.get(b"x-note", b"a b") == b"a b"


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_ambiguous_response_is_refused_with_its_cause(case):
    reader = ResponseReader()
    reader.buffer, cause = AMBIGUOUS[case]
    with pytest.raises(Refused) as refusal:
        reader.read_head("GET")
    assert refusal.value.reason is Reason.MALFORMED_RESPONSE and cause in refusal.value.cause


def test_a_bare_carriage_return_starts_no_header():
    [(response, _, _)], _ = read_responses(
        b"HTTP/1.1 200 OK\r\nX: a\rSet-Cookie: b\r\nContent-Length: 0\r\n\r\n"
    )
    assert response.headers == [(b"X", b"a Set-Cookie: b"), (b"Content-Length", b"0")]


@pytest.mark.parametrize("step", [4096, None])
@pytest.mark.parametrize(
    "chunks", [b"-1\r\n", b"1\r\nab\r\n", b"1;" + b"a" * 80_000, b"0\r\n" + b"X: a\r\n" * 20_000], ids=len
)
def test_chunks_that_cannot_be_read_are_refused(chunks, step):
    assert read_responses(OK + CHUNKED + b"\r\n" + chunks, step) == ([], True)
