import base64
import gzip
import json
from urllib.parse import parse_qs, urlencode

import pytest

from ebpf_egress.policy.matchers.masking import masked
from tests.support.operations import inspect
from tests.support.policies import error, policy

TOKEN = "ghp_" + "a1" * 18
LINES = ["-----BEGIN " + "RSA PRIVATE KEY-----", *["Ab/+" * 16] * 9, "Ab==", "-----END RSA PRIVATE KEY-----"]
RULE = "destination: a.test/v1, methods: [POST], payload_class: prompt, justification: T"
RULES = policy(RULE, top="payload_classes: {prompt: {redact: [secrets], json_schema: {type: object}}}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"a\n{TOKEN}\nKEY={TOKEN}.", "a\nREDACTED\nKEY=REDACTED."),
        ("x sk-" + "ant-" + "a-" * 50 + " y", "x REDACTED y"),
        ("\n".join(["a", *LINES, "b"]), "a\nREDACTED\nb"),
        ("\n".join(f"{n:6}\u2192{line}" for n, line in enumerate(LINES)), "     0\u2192REDACTED"),
        (f'if "{LINES[0]}" in text:', 'if "REDACTED" in text:'),
        ("AWS_SECRET_ACCESS_KEY=" + "aB3" * 13 + "x\n", "AWS_SECRET_ACCESS_KEY=REDACTED\n"),
        ("a " + base64.b64encode(f"user:{TOKEN}".encode()).decode() + " b", "a REDACTED b"),
        ("a injected b", "a REDACTED b"),
    ],
)
def test_a_secret_is_masked_whole_and_its_neighbours_stay(text, expected):
    assert masked(text.encode(), [b"injected"])[0].decode() == expected
    assert json.loads(masked(json.dumps([text, "z" * 30]).encode(), [b"injected"])[0]) == [expected, "z" * 30]


def test_a_form_stays_a_form():
    form = urlencode({"a": TOKEN, "b": "kept"}).encode()
    assert parse_qs(masked(form, [])[0].decode()) == {"a": ["REDACTED"], "b": ["kept"]}


def test_the_query_the_headers_and_a_compressed_body_are_masked():
    body = gzip.compress(json.dumps({"a": TOKEN}).encode())
    verdict, _ = inspect(
        RULES, f"POST /v1?k={TOKEN}", body, headers={"Content-Encoding": "gzip", "X-Note": TOKEN}
    )
    headers = [(b"X-Note", b"REDACTED"), (b"Content-Type", b"application/json")]
    assert verdict.redaction == (b"/v1?k=REDACTED", headers, b'{"a": "REDACTED"}', 3)


@pytest.mark.parametrize(
    ("path", "body"), [(f"/v1/{TOKEN}", b"{}"), ("/v1", json.dumps({"a": TOKEN}).encode("utf-16"))]
)
def test_what_cannot_be_masked_is_refused(path, body):
    assert inspect(RULES, f"POST {path}", body)[0].decision.reason.slug == "secret-in-payload"


def test_forbid_and_redact_exclude_each_other():
    top = "payload_classes: {prompt: {redact: secrets, forbid: secrets}}"
    assert "keep forbid or redact" in error(policy, RULE, top=top)
