"""`redact`. A JSON string that is masked is still one JSON string, and a plain token is gone from it."""

import base64
import json

from ebpf_egress.policy.matchers.masking import masked

TOKEN = "ghp_" + "a1" * 18
KEY = "-----BEGIN " + "RSA PRIVATE KEY-----\n" + "Ab/3" * 16 + "\nAb==\n-----END RSA PRIVATE KEY-----"
AWS = 'aws_secret_access_key = "' + "aB3" * 13 + 'x"'
SEEDS = [text.encode() for text in (f"a\n{TOKEN}", KEY, AWS, base64.b64encode(TOKEN.encode()).decode())]


def check(data):
    masked(data, [b"injected-value"])
    body = json.dumps([f"{data.decode(errors='replace')}\0", "kept", f"\n{TOKEN}"]).encode()
    _, kept, last = json.loads(masked(body, [b"injected-value"])[0])
    assert (kept, last) == ("kept", "\nREDACTED")
