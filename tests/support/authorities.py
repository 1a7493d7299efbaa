"""Writes a node's CA with chosen dates or a chosen key, as the years or an operator would leave it."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

PEM = serialization.Encoding.PEM


def key_pem(key, password=None):
    protection = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, protection)


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def certificate_pem(days, *, since=-3650, key=None, name="Test CA", is_ca=True):
    """Give a self-signed certificate that is valid from `since` days from now until `days` from now."""
    key, now = key or new_key(), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    start, end = (now + datetime.timedelta(days=offset) for offset in (since, days))
    builder = x509.CertificateBuilder(
        subject, subject, key.public_key(), x509.random_serial_number(), start, end
    )
    builder = builder.add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(PEM)


def write_ca(folder, days, *, key=None, **options):
    key = key or new_key()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ca-key.pem").touch(0o600)
    (folder / "ca-key.pem").write_bytes(key_pem(key))
    (folder / "ca.pem").write_bytes(certificate_pem(days, key=key, **options))
