import pytest

from ebpf_egress.policy.capabilities import needed_by_request, needed_by_response


@pytest.mark.parametrize(
    ("method", "facts", "needed"),
    [
        ("POST", {"content_type": "multipart/form-data; boundary=x"}, "form-submission"),
        ("POST", {"content_type": "multipart/form-data", "has_file": True}, "file-transfer-outbound"),
        ("PUT", {"content_type": "image/png"}, "file-transfer-outbound"),
        ("PUT", {"content_type": "text/plain", "has_file": True}, "file-transfer-outbound"),
        ("POST", {"content_type": "application/grpc"}, "authenticated-write"),
        ("POST", {}, "authenticated-write"),
    ],
)
def test_what_a_body_needs(method, facts, needed):
    assert needed_by_request(method, has_body=True, **facts) == {needed}


def test_what_a_response_needs():
    files = [
        ("application/octet-stream",),
        ("Application/ZIP; x=y",),
        ("text/csv", 'Attachment; filename="a"'),
    ]
    pages = [("text/html",), ("image/png", "inline"), ("font/woff2",), (None,), ("application/json",)]
    assert {needed_by_response(*response) for response in files} == {frozenset({"file-transfer-inbound"})}
    assert not any(needed_by_response(*response) for response in pages)
