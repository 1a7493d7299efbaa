import gzip
import zlib

import brotli
import pytest
import zstandard

from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.inspect.codings import decoded
from ebpf_egress.model.reasons import Reason

PACKERS = {
    b"gzip": gzip.compress,
    b"deflate": zlib.compress,
    b"br": lambda data: brotli.compress(data, quality=1),
    b"zstd": zstandard.compress,
}


def reason_for(*arguments):
    with pytest.raises(Refused) as caught:
        decoded(*arguments)
    return caught.value.reason


@pytest.mark.parametrize("coding", PACKERS)
def test_a_coding_is_undone_in_full_and_within_the_ceiling(coding):
    pack = PACKERS[coding]
    assert decoded(pack(b"x" * 1000), coding, 1000) == b"x" * 1000
    assert reason_for(pack(b"x" * 1001), coding, 1000) is Reason.PAYLOAD_TOO_LARGE
    assert reason_for(pack(bytes(20 << 20)), coding, 1000) is Reason.PAYLOAD_TOO_LARGE
    assert reason_for(pack(b"x" * 100) + b"hidden", coding, 1000) is Reason.PAYLOAD_UNREADABLE
    assert reason_for(pack(b"x" * 100)[:-1], coding, 1000) is Reason.PAYLOAD_UNREADABLE


def test_layers_and_members_are_all_read():
    assert decoded(brotli.compress(gzip.compress(b"a") + gzip.compress(b"b")), b"gzip, BR", 99) == b"ab"
    assert decoded(zstandard.compress(b"a") + zstandard.compress(b"b"), b"zstd", 99) == b"ab"
    assert reason_for(b"a", b"compress", 99) is Reason.PAYLOAD_UNREADABLE
