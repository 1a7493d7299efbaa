"""Makes and opens the node's certificate authority, and signs leaf certificates with it."""

import datetime
import fcntl
import ipaddress
import os
import secrets

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ebpf_egress.errors import EgressError
from ebpf_egress.pki.files import CERTIFICATE_FILE, KEY_FILE

CA_LIFE = datetime.timedelta(days=3650)
LEAF_LIFE = datetime.timedelta(days=30)
CLOCK_SKEW = datetime.timedelta(days=2)
PEM = serialization.Encoding.PEM


def write_atomically(path: str, data: bytes, mode: int) -> None:
    draft = f"{path}.{os.getpid()}.new"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)


class CertificateAuthority:
    """This opens the CA in a folder, making it first if there is none."""

    def __init__(self, folder: str) -> None:
        key_path, certificate_path = os.path.join(folder, KEY_FILE), os.path.join(folder, CERTIFICATE_FILE)
        os.makedirs(folder, 0o755, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.path.exists(certificate_path):
                _create(key_path, certificate_path)
        finally:
            os.close(lock)
        remedy = f"remove {folder} to make a new CA, which sandboxes must then be given"
        try:
            with open(key_path, "rb") as key_file, open(certificate_path, "rb") as certificate_file:
                if os.fstat(key_file.fileno()).st_mode & 0o077:
                    raise EgressError(
                        f"{key_path}: other users may read the CA's key; chmod 600 it, or {remedy}"
                    )
                key = serialization.load_pem_private_key(key_file.read(), None)
                self.certificate = x509.load_pem_x509_certificate(certificate_file.read())
        except (FileNotFoundError, ValueError, TypeError) as error:
            raise EgressError(
                f"{folder}: the CA's key or certificate is missing or damaged; {remedy}"
            ) from error
        if (
            not isinstance(key, ec.EllipticCurvePrivateKey)
            or key.public_key() != self.certificate.public_key()
        ):
            raise EgressError(f"{key_path}: not the elliptic-curve key of {certificate_path}; {remedy}")
        self._key = key
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())

    def leaf_pem(self, host: str) -> bytes:
        """Give a key and a certificate for a name or an address, with all that strict X.509 checks need."""
        name: x509.GeneralName
        try:
            name = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        # A common name holds 64 characters at most, and clients match on the alternative name alone.
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, host[-64:])])
        certificate = (
            _draft(subject, self.certificate.subject, self._leaf_key, self._key, LEAF_LIFE)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return _key_pem(self._leaf_key) + certificate.public_bytes(PEM)


def _create(key_path: str, certificate_path: str) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    # Clients find an issuer by name, so two nodes' CAs must not share one.
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"ebpf-egress node CA {secrets.token_hex(4)}")])
    certificate = (
        _draft(name, name, key, key, CA_LIFE)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    write_atomically(key_path, _key_pem(key), 0o600)
    write_atomically(certificate_path, certificate.public_bytes(PEM), 0o644)


def _draft(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuer_key: ec.EllipticCurvePrivateKey,
    life: datetime.timedelta,
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False
        )
    )


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
