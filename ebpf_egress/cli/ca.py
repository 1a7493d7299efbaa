"""The `ca` command prints the node's CA certificate, for sandboxes that something else starts."""

import argparse
import hashlib
import json
import ssl

from ebpf_egress.config import settings
from ebpf_egress.pki.trust import certificate_pem


def configure_ca(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print it with its SHA-256 fingerprint, as JSON")


def ca_command(args: argparse.Namespace) -> int:
    pem = certificate_pem(settings.load().ca_dir).decode()
    if args.json:
        fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).hexdigest()
        print(json.dumps({"certificate": pem, "sha256": fingerprint}))
    else:
        print(pem, end="")
    return 0
