import base64
import gzip
import json
import zlib
from urllib.parse import quote

import brotli
import pytest
import zstandard

from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.inspect.codings import decoded
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.effective import PayloadClass
from ebpf_egress.policy.matchers.payload import holds_file, objection
from ebpf_egress.policy.matchers.secrets import holds_secret, redacted

INJECTED = b"s3cr3t/value+1"
# Put together here, so that no scanner takes this file for a leak.
SECRETS = {
    "private key": b"-----BEGIN " + b"OPENSSH PRIVATE KEY-----",
    "aws": b"AKIA" + b"Q" * 16,
    "github": b"ghp_" + b"a1" * 18,
    "slack": b"xoxb-" + b"123456-" + b"a" * 20,
    "model": b"sk-" + b"ant-" + b"a" * 40,
    "jwt": b"eyJ" + b"hbGciOiJI.eyJ" + b"zdWIiOiIx.sig",
    "injected": INJECTED,
}
DISGUISES = {
    "plain": lambda secret: b"note: " + secret + b".",
    "form": lambda secret: b"a=" + "".join(f"%{byte:02x}" for byte in secret).encode(),
    "json": lambda secret: b'"' + "".join(f"\\u{byte:04x}" for byte in secret).encode() + b'"',
    "utf-16": lambda secret: secret.decode().encode("utf-16"),
    "base64 lines": lambda secret: json.dumps(
        base64.encodebytes(b" " * 50 + secret + b" " * 9).decode()
    ).encode(),
    "base64 in a path": lambda secret: b"/files/" + base64.urlsafe_b64encode(secret),
    "across windows": lambda secret: b" " * (64 * 1024 - 5) + secret,
}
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


@pytest.mark.parametrize("disguise", DISGUISES)
def test_secrets_are_found_in_disguise(disguise):
    missed = [
        name for name, secret in SECRETS.items() if not holds_secret(DISGUISES[disguise](secret), [INJECTED])
    ]
    assert missed == []


def test_ordinary_text_holds_no_secret():
    text = b"-----BEGIN PUBLIC KEY----- risk-" + b"a" * 40 + b" commit " + b"9f" * 20 + b" ASIAN task-list"
    assert not holds_secret(text, [INJECTED])


def test_a_logged_path_loses_its_secrets():
    assert redacted(b"/a/" + SECRETS["github"] + b"x/b", []) == b"/a/[secret]/b"
    assert redacted(b"/a/" + quote(INJECTED, safe="").encode(), [INJECTED]) == b"/a/[secret]"
    assert redacted(b"/a%20b/../c", [INJECTED]) == b"/a%20b/../c"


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
    assert objection(PayloadClass("small", 5000, None, schema, ("secrets",)), body, b"", []) is reason


@pytest.mark.parametrize(
    ("part", "is_file"),
    [
        (b'name="a"', False),
        (b'name="a"; filename=""', False),
        (b'name="a"; filename="a.txt"', True),
        (b"name=a;\r\n FileName*=utf-8''a", True),
    ],
)
def test_a_multipart_body_holds_a_file_if_a_part_names_one(part, is_file):
    body = b"--b\r\nContent-Disposition: form-data; " + part + b"\r\n\r\ntext\r\n--b--\r\n"
    assert holds_file(body, multipart=True) is is_file
