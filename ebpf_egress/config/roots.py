"""Says where each distribution keeps its bundle of root certificates, and reads such a bundle."""

from __future__ import annotations

import os
import stat

TYPE_CHECKING = False  # `run` starts too often to import `typing`.
if TYPE_CHECKING:
    import ssl

SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
BUNDLE_BYTES = 4 << 20
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"


def system_context() -> ssl.SSLContext:
    """Give a client's context with the node's roots, which OpenSSL may look for in another place."""
    import ssl

    context = ssl.create_default_context()
    if not ssl.get_default_verify_paths().cafile and (
        bundle := next(filter(os.path.exists, SYSTEM_BUNDLES), None)
    ):
        context.load_verify_locations(bundle)
    return context


def read_roots(path: str) -> list[bytes]:
    """Give the PEM certificates in a file and nothing else of it. This raises OSError or ValueError."""
    # Opening a device can have effects, and opening a pipe can wait for ever.
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError("not a regular file")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        text = file.read(BUNDLE_BYTES + 1)
    if len(text) > BUNDLE_BYTES:
        raise ValueError(f"larger than {BUNDLE_BYTES >> 20} MiB")
    blocks = [part.partition(_END) for part in text.split(_BEGIN)[1:]]
    roots = [_pem(b"".join(body.split())) for body, end, _ in blocks if end]
    if not roots:
        raise ValueError("no PEM certificate in it")
    return roots


def merged_roots(ours: list[bytes], theirs: list[bytes]) -> bytes | None:
    """Give a bundle of both, or None if theirs adds nothing."""
    return None if set(theirs) <= set(ours) else b"".join(dict.fromkeys(ours + theirs))


def _pem(body: bytes) -> bytes:
    return b"\n".join([_BEGIN, *(body[at : at + 64] for at in range(0, len(body), 64)), _END, b""])
