import subprocess
import sys

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from ebpf_egress.errors import EgressError
from ebpf_egress.node.health.certificates import CertificateChecks
from ebpf_egress.pki.authority import CertificateAuthority
from tests.support.authorities import certificate_pem, key_pem, new_key, write_ca

DAMAGE = {
    "ca-key.pem is missing": lambda ca: (ca / "ca-key.pem").unlink(),
    "is not the key of": lambda ca: (ca / "ca-key.pem").write_bytes(key_pem(new_key())),
    "ca-key.pem is damaged": lambda ca: (ca / "ca-key.pem").write_bytes(key_pem(new_key(), b"password")),
    "other users may read": lambda ca: (ca / "ca-key.pem").chmod(0o640),
    "ca.pem is not a file of PEM": lambda ca: (ca / "ca.pem").write_bytes(b"torn"),
    "not an elliptic-curve key": lambda ca: write_ca(ca, 100, key=rsa.generate_private_key(65537, 2048)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_what_the_broker_cannot_sign_with_fails_as_soon_as_it_changes(tmp_path, cause):
    checks = CertificateChecks(str(tmp_path), None)
    assert not list(checks.node_ca())
    CertificateAuthority(str(tmp_path))
    assert not list(checks.node_ca())
    DAMAGE[cause](tmp_path)
    (finding,) = checks.node_ca()
    assert finding.level == "fail" and cause in finding.cause
    with pytest.raises(EgressError):
        CertificateAuthority(str(tmp_path))


@pytest.mark.parametrize(
    ("options", "level", "cause"),
    [
        ({"days": 29}, "warn", "expires on"),
        ({"days": -1}, "fail", "expired on"),
        ({"days": 100, "since": 1}, "fail", "is not valid until"),
        ({"days": 100, "is_ca": False}, "fail", "is not the certificate of a CA"),
    ],
)
def test_what_clients_reject_or_soon_will_is_named(tmp_path, options, level, cause):
    checks = CertificateChecks(str(tmp_path), None)
    write_ca(tmp_path, **options)
    (finding,) = checks.node_ca()
    assert finding.level == level and cause in finding.cause and str(tmp_path) in finding.remedy
    write_ca(tmp_path, 31)
    assert not list(checks.node_ca())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lambda: certificate_pem(100), []),
        (lambda: certificate_pem(7, since=-1), []),
        (lambda: certificate_pem(100, is_ca=False), []),
        (lambda: certificate_pem(-1) + certificate_pem(100), []),
        (lambda: certificate_pem(7), [("warn", "expires on")]),
        (lambda: certificate_pem(-1, name="Old") + certificate_pem(100), [("warn", '"Old"')]),
        (lambda: certificate_pem(-1), [("fail", "expired on")]),
        (lambda: b"", [("fail", "is not a file of PEM certificates")]),
        (None, [("fail", "is missing")]),
    ],
    ids=["valid", "short-lived", "no CA", "renewed", "expiring", "one of two", "expired", "empty", "missing"],
)
def test_the_upstream_ca_file(tmp_path, content, expected):
    file = tmp_path / "upstream.pem"
    if content:
        file.write_bytes(content())
    found = list(CertificateChecks(str(tmp_path), str(file)).upstream_ca())
    for finding, (level, cause) in zip(found, expected, strict=True):
        assert finding.level == level and cause in finding.cause and str(file) in finding.cause


def test_the_daemon_checks_them_without_the_x509_library(tmp_path):
    write_ca(tmp_path, -1)
    script = """if True:
        import sys, ebpf_egress.node.process
        from ebpf_egress.node.health.certificates import CertificateChecks
        print(len(list(CertificateChecks(sys.argv[1], None).node_ca())), "cryptography" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "1 False\n"
