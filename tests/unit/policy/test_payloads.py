import gzip

import pytest

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.matchers.protocol import RequestContent
from ebpf_egress.policy.payloads import PayloadClass
from ebpf_egress.policy.request import RequestFacts


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b'{"id": 7}', None),
        (b'\xef\xbb\xbf{"id": 7}', None),
        (b'{"id": "7"}', Reason.SCHEMA_MISMATCH),
        (b'{"id": "hidden", "id": 7}', Reason.SCHEMA_MISMATCH),
        (b'{"id": NaN}', Reason.SCHEMA_MISMATCH),
        (b'{"id": 7} hidden', Reason.SCHEMA_MISMATCH),
        (b"[" * 5000, Reason.SCHEMA_MISMATCH),
        (gzip.compress(b'{"id": 7}', mtime=0), Reason.PAYLOAD_UNREADABLE),
        (b" " * 6000, Reason.PAYLOAD_TOO_LARGE),
    ],
    ids=range(9),
)
def test_a_class_judges_the_body(body, reason):
    schema = {"type": "object", "properties": {"id": {"type": "number"}}}
    content = RequestContent(RequestFacts("https", "a.test", 443, "POST"), body)
    assert PayloadClass("small", 5000, None, schema, ("secrets",)).content_refusal(content) is reason
