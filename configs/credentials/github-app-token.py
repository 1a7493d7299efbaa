#!/usr/bin/env python3
"""Prints an installation token of a GitHub App, for an `exec` source. It needs only `cryptography`."""

import argparse
import base64
import json
import time
import urllib.request
from pathlib import Path

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def app_jwt(app, key_file):
    now = int(time.time())
    # GitHub allows ten minutes, and its clock may be behind ours.
    parts = {"alg": "RS256", "typ": "JWT"}, {"iat": now - 60, "exp": now + 300, "iss": app}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
    key = serialization.load_pem_private_key(key_file.read_bytes(), None)
    return (signed + b"." + encoded(key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))).decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--app", required=True, help="the app's id or client id")
    parser.add_argument("--installation", required=True, type=int)
    parser.add_argument("--key", required=True, type=Path, help="the app's private key")
    parser.add_argument("--repository", action="append", help="limit the token to this repository")
    parser.add_argument("--api", default="https://api.github.com")
    args = parser.parse_args()
    request = urllib.request.Request(
        f"{args.api}/app/installations/{args.installation}/access_tokens",
        json.dumps({"repositories": args.repository} if args.repository else {}).encode(),
        {"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
    )
    request.add_unredirected_header("Authorization", f"Bearer {app_jwt(args.app, args.key)}")
    with urllib.request.urlopen(request, timeout=15) as response:
        answer = json.load(response)
    print(json.dumps({key: answer[key] for key in ("token", "expires_at")}))


if __name__ == "__main__":
    main()
