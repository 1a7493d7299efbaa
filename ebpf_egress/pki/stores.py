"""Writes the trust stores that `trust` gives to sandboxes: a PEM bundle, Java's store, Chromium's policy."""

import base64
import hashlib
import json
import os
import shutil
import struct
import sys
import warnings
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from ebpf_egress.errors import EgressError
from ebpf_egress.pki.authority import CertificateAuthority, write_atomically
from ebpf_egress.pki.trust import ANCHORS_FOLDER, PYTHON_HOOK, stamp

JKS_TRUSTED = 2


def write_stores(ca_dir: str, system_bundle: str, upstream_ca: str, copied: list[str]) -> None:
    """`copied` are the node's folders that a sandbox sees with a file of ours added."""
    added = [CertificateAuthority(ca_dir).certificate, *_certificates(upstream_ca)]
    everything = added + _certificates(system_bundle)
    folder = Path(ca_dir, "stores")
    folder.mkdir(exist_ok=True)
    write_atomically(str(folder / "bundle.pem"), _bundle(everything), 0o644)
    write_atomically(str(folder / "anchors.crt"), _bundle(added), 0o644)
    write_atomically(str(folder / "cacerts"), _java_store(everything), 0o644)
    write_atomically(str(folder / "sitecustomize.py"), Path(PYTHON_HOOK).read_bytes(), 0o644)

    # Chromium reads no variable and no system bundle, but it takes roots from a managed policy.
    policy = {
        "CACertificates": [base64.b64encode(root.public_bytes(Encoding.DER)).decode() for root in added]
    }
    for original in copied:
        copy = folder / os.path.basename(original)
        if copy.name == os.path.basename(ANCHORS_FOLDER):
            _copy_and_add(original, copy, copy / "ebpf-egress.crt", _bundle(added))
        else:
            _copy_and_add(
                original, copy, copy / "policies/managed/ebpf-egress.json", json.dumps(policy).encode()
            )
    write_atomically(str(folder / "stamp"), stamp(ca_dir, system_bundle, upstream_ca, copied), 0o644)


def _copy_and_add(original: str, copy: Path, ours: Path, content: bytes) -> None:
    """The copy is changed in place, because sandboxes have it mounted."""
    for stale in ours.parent.glob("*"):
        if stale != ours and stale.is_file():
            stale.unlink()
    shutil.copytree(original, copy, dirs_exist_ok=True, ignore_dangling_symlinks=True)
    ours.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(str(ours), content, 0o644)


def _bundle(roots: list[x509.Certificate]) -> bytes:
    return b"".join(root.public_bytes(Encoding.PEM) for root in roots)


def _java_store(roots: list[x509.Certificate]) -> bytes:
    """Build a JKS file. Unlike PKCS #12, it opens both with no password and with the customary one."""
    store = struct.pack(">III", 0xFEEDFEED, 2, len(roots))
    for number, root in enumerate(roots):
        der = root.public_bytes(Encoding.DER)
        store += (
            struct.pack(">IH9sQH5sI", JKS_TRUSTED, 9, b"root-%04d" % number, 0, 5, b"X.509", len(der)) + der
        )
    return store + hashlib.sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store).digest()


def _certificates(path: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(Path(path).read_bytes()) if path else []
    except ValueError as error:
        raise EgressError(f"{path}: not a file of PEM certificates") from error


def main() -> None:
    os.umask(0o022)
    warnings.simplefilter("ignore")  # Old public roots break rules of today, such as that on serial numbers.
    try:
        write_stores(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4:])
    except (EgressError, OSError) as error:
        sys.exit(f"cannot prepare the sandbox's trust stores: {error}")


if __name__ == "__main__":
    main()
