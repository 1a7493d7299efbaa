"""The lab's origin servers get their certificates from this certificate authority."""

import datetime
import ipaddress
import itertools
import ssl
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PEM = serialization.Encoding.PEM


class IssuedCertificate(NamedTuple):
    """These are paths to PEM files. `both` is the certificate followed by its key, as HAProxy wants."""

    certificate: Path
    key: Path
    both: Path


class Authority:
    """This CA's certificates pass strict X.509 checks. `path` is its own certificate."""

    def __init__(self, folder: Path, name: str = "Lab CA") -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._serials = itertools.count(1)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        certificate = self._builder(self._name, self._key, days=7, is_ca=True).sign(
            self._key, hashes.SHA256()
        )
        self.path = folder / "ca.pem"
        self.path.write_bytes(certificate.public_bytes(PEM))

    def issue(self, *hosts: str, days: float = 7) -> IssuedCertificate:
        """Issue a certificate for names, wildcards or addresses. With negative `days` it has expired."""
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Lab origin")])
        certificate = (
            self._builder(subject, key, days, is_ca=False)
            .add_extension(x509.SubjectAlternativeName([_general_name(host) for host in hosts]), False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(PEM)
        )
        secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        serial = next(self._serials)
        issued = IssuedCertificate(*(self._folder / f"{serial}.{kind}" for kind in ("crt", "key", "pem")))
        for path, content in zip(issued, (certificate, secret, certificate + secret), strict=True):
            path.write_bytes(content)
        return issued

    def server_context(self, *hosts: str, days: float = 7) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.issue(*hosts, days=days).both)
        return context

    def _builder(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: float, is_ca: bool
    ) -> x509.CertificateBuilder:
        now = datetime.datetime.now(datetime.UTC)
        usage = x509.KeyUsage(
            digital_signature=True,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=is_ca,
            crl_sign=is_ca,
            encipher_only=False,
            decipher_only=False,
        )
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now + datetime.timedelta(days=min(days, 0) - 1))
            .not_valid_after(now + datetime.timedelta(days=days))
            .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), True)
            .add_extension(usage, True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
