import base64
import json
from urllib.parse import quote

import pytest

from ebpf_egress.policy.matchers.secrets import holds_secret, redacted

INJECTED = b"s3cr3t/value+1"
# Put together here, so that no scanner takes this file for a leak.
SECRETS = {
    "private key": b"-----BEGIN " + b"OPENSSH PRIVATE KEY-----",
    "aws": b"AKIA" + b"Q" * 16 + b"," + b"aB3" * 13 + b"x",
    "labelled aws": b"aws_secret_access_key = " + b"aB3" * 13 + b"x",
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


@pytest.mark.parametrize("disguise", DISGUISES)
def test_secrets_are_found_in_disguise(disguise):
    missed = [
        name for name, secret in SECRETS.items() if not holds_secret(DISGUISES[disguise](secret), [INJECTED])
    ]
    assert missed == []


def test_ordinary_text_holds_no_secret():
    text = b"-----BEGIN PUBLIC KEY----- risk-" + b"a" * 40 + b" commit " + b"9f" * 20 + b" ASIAN task-list"
    assert not holds_secret(text, [INJECTED])


def test_an_identifier_or_a_published_example_is_no_secret():
    example = (
        b"AKIA" + b"IOSFODNN7EXAMPLE\naws_secret_access_key = wJalrXUtnFEMI/K7MDENG/bPxRfiCY" + b"EXAMPLEKEY"
    )
    jwt = b"eyJ" + b"hbGciOiJIUzI1NiJ9.eyJ" + b"zdWIiOiIxMjM0NTY3ODkwIiwibmFtZSI6IkpvaG4gRG9lIn0.sig"
    for text in (example, jwt, b"AKIA" + b"Q" * 16 + b" in commit " + b"9f" * 20):
        assert not holds_secret(text, [])


def test_a_logged_path_loses_its_secrets():
    assert redacted(b"/a/" + SECRETS["github"] + b"x/b", []) == b"/a/[secret]/b"
    assert redacted(b"/a/" + quote(INJECTED, safe="").encode(), [INJECTED]) == b"/a/[secret]"
    assert redacted(b"/a%20b/../c", [INJECTED]) == b"/a%20b/../c"
