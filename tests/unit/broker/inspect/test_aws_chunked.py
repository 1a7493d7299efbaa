import gzip
import io

import pytest
from botocore.httpchecksum import AwsChunkedWrapper, Crc32Checksum

from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.inspect.codings import decoded
from ebpf_egress.model.reasons import Reason

SIGNED = b";chunk-signature=" + b"a" * 64 + b"\r\n"


def by_botocore(data):
    return AwsChunkedWrapper(io.BytesIO(data), Crc32Checksum, "x-amz-checksum-crc32", chunk_size=3).read()


@pytest.mark.parametrize("data", [b"", b"hello", b"0\r\n\r\n" * 9])
def test_what_botocore_frames_is_read(data):
    assert decoded(by_botocore(data), b"aws-chunked", 1000) == data
    assert decoded(by_botocore(gzip.compress(data)), b"gzip,aws-chunked", 1000) == data


def test_signed_chunks_are_read():
    assert decoded(b"5" + SIGNED + b"hello\r\n0" + SIGNED + b"\r\n", b"aws-chunked", 1000) == b"hello"


@pytest.mark.parametrize(
    "body",
    [
        b"5\r\nhello\r\n",
        b"4\r\nhello\r\n0\r\n\r\n",
        b"5;note=hidden\r\nhello\r\n0\r\n\r\n",
        b"0\r\nx-note:hidden\r\n\r\n",
        b"0\r\n\r\nhidden",
    ],
)
def test_bytes_outside_the_data_are_refused(body):
    with pytest.raises(Refused) as refusal:
        decoded(body, b"aws-chunked", 1000)
    assert refusal.value.reason is Reason.PAYLOAD_UNREADABLE
