"""Reads when CA certificates are valid, and whether the node's CA can sign.

This uses `ssl`, which the daemon has loaded anyway, so that it never carries the X.509 library's memory.
"""

import os
import ssl
import stat
from collections.abc import Callable
from typing import NamedTuple, cast

from ebpf_egress.errors import EgressError
from ebpf_egress.pki.files import CERTIFICATE_FILE, KEY_FILE, FileVersion, file_version

_EC_PUBLIC_KEY = bytes.fromhex("06072a8648ce3d0201")  # This is the OID 1.2.840.10045.2.1 in DER.


class Validity(NamedTuple):
    subject: str
    not_before: float
    not_after: float


class ValidityCache:
    """Both methods raise EgressError, with a message that names the file and what is wrong with it."""

    def __init__(self) -> None:
        self._read: dict[tuple[str, ...], tuple[list[FileVersion], list[Validity]]] = {}

    def of_node_ca(self, folder: str) -> Validity | None:
        """Give None if the CA is yet to be made."""
        certificate, key = os.path.join(folder, CERTIFICATE_FILE), os.path.join(folder, KEY_FILE)
        return self._cached(_read_node_ca, certificate, key)[0] if os.path.exists(certificate) else None

    def of_bundle(self, path: str) -> list[Validity]:
        """Give the validity of each certificate that is marked as a CA's."""
        return self._cached(lambda bundle: _validities(_trusting(bundle)), path)

    def _cached(self, read: Callable[..., list[Validity]], *paths: str) -> list[Validity]:
        versions = [file_version(path) for path in paths]
        if paths not in self._read or self._read[paths][0] != versions:
            self._read[paths] = versions, read(*paths)
        return self._read[paths][1]


def _read_node_ca(certificate: str, key: str) -> list[Validity]:
    """Refuse what `CertificateAuthority` refuses, and a certificate that clients would not take as a CA's."""
    context = _trusting(certificate)
    if not (found := _validities(context)):
        raise EgressError(f"{certificate} is not the certificate of a CA")
    if _mode(key) & 0o077:
        raise EgressError(f"other users may read {key}, which must have mode 600")
    try:
        context.load_cert_chain(certificate, key, password="")  # With none, OpenSSL would prompt for one.
    except OSError:
        raise EgressError(f"{key} is damaged, or is not the key of {certificate}") from None
    if _EC_PUBLIC_KEY not in context.get_ca_certs(binary_form=True)[0]:
        raise EgressError(f"{key} is not an elliptic-curve key")
    return found


def _mode(path: str) -> int:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        raise EgressError(f"{path} is missing") from None
    except OSError as error:
        raise EgressError(f"{path} cannot be read ({error.strerror})") from None
    if not stat.S_ISREG(mode):
        raise EgressError(f"{path} is not a regular file")
    return mode


def _trusting(path: str) -> ssl.SSLContext:
    _mode(path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise EgressError(f"{path} is not a file of PEM certificates") from None
    except OSError as error:
        raise EgressError(f"{path} cannot be read ({error.strerror})") from None
    return context


def _validities(context: ssl.SSLContext) -> list[Validity]:
    found = []
    for fields in context.get_ca_certs():
        subject = cast(tuple[tuple[tuple[str, str], ...], ...], fields["subject"])
        dates = (ssl.cert_time_to_seconds(str(fields[name])) for name in ("notBefore", "notAfter"))
        found.append(Validity(", ".join(value for part in subject for _, value in part), *dates))
    return found
