"""Gives the files, variables and mounts, private to a sandbox, that make its clients trust the node's CA."""

import glob
import os
import subprocess
import sys
from typing import NamedTuple

from ebpf_egress.errors import CannotEnforce, EgressError
from ebpf_egress.pki.files import CERTIFICATE_FILE

SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
JAVA_STORES = (
    "/usr/lib/jvm/*/lib/security/cacerts",
    "/usr/lib/jvm/*/jre/lib/security/cacerts",
    "/opt/*/lib/security/cacerts",
    "/opt/java/*/lib/security/cacerts",
)
BROWSER_FOLDERS = ("/etc/chromium", "/etc/chromium-browser", "/etc/opt/chrome")
BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
)
WRITE_SECONDS = 60


class TrustFiles(NamedTuple):
    files: dict[str, str]
    env: dict[str, str]
    mounts: list[tuple[str, str]]


class Trust:
    def __init__(self, ca_dir: str, upstream_ca: str | None = None) -> None:
        """`upstream_ca` goes in the sandbox's stores too: in a tunnel its clients meet the origin itself."""
        self._ca_dir = ca_dir
        self._upstream_ca = upstream_ca
        self._java_stores = _existing([path for pattern in JAVA_STORES for path in glob.glob(pattern)])

    def prepare(self) -> TrustFiles:
        """Make the CA and the stores if they are missing, or older than what they were made from."""
        bundles, browsers = _existing(SYSTEM_BUNDLES), _existing(BROWSER_FOLDERS)
        roots = [*bundles[:1], *([self._upstream_ca] if self._upstream_ca else [])]
        certificate = os.path.join(self._ca_dir, CERTIFICATE_FILE)
        policies = [os.path.join(folder, "policies", "managed") for folder in browsers]
        folder = os.path.join(self._ca_dir, "stores")
        if _read(os.path.join(folder, "stamp")) != stamp([certificate, *roots, *policies]):
            self._write_stores(bundles[0] if bundles else "", browsers)
        files = {
            "ca.pem": certificate,
            "bundle.pem": os.path.join(folder, "bundle.pem"),
            "cacerts": os.path.join(folder, "cacerts"),
        }
        mounts = [(files["bundle.pem"], bundle) for bundle in bundles]
        mounts += [(files["cacerts"], store) for store in _existing(self._java_stores)]
        mounts += [(os.path.join(folder, os.path.basename(browser)), browser) for browser in browsers]
        return TrustFiles(files, dict.fromkeys(BUNDLE_VARIABLES, "{dir}/bundle.pem"), mounts)

    def _write_stores(self, bundle: str, browsers: list[str]) -> None:
        # A child does this, so that the daemon never carries the X.509 library's memory.
        command = [sys.executable, "-P", "-m", "ebpf_egress.pki.stores"]
        command += [self._ca_dir, bundle, self._upstream_ca or "", *browsers]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=WRITE_SECONDS
        )
        if done.returncode:
            raise CannotEnforce(done.stderr.strip())


def certificate_pem(ca_dir: str) -> bytes:
    """Give the CA's certificate, making the CA first if this node has none yet."""
    path = os.path.join(ca_dir, CERTIFICATE_FILE)
    try:
        if not os.path.exists(path):
            from ebpf_egress.pki.authority import CertificateAuthority

            CertificateAuthority(ca_dir)
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise EgressError(
            f"{error.filename}: {error.strerror}; the node's CA is made and read by root"
        ) from error


def stamp(paths: list[str]) -> bytes:
    """Give a value that changes when one of the files does."""
    lines = [f"{path} {os.stat(path).st_mtime_ns if os.path.exists(path) else None}" for path in paths]
    return os.fsencode("\n".join(["version 1", *lines]))


def _existing(paths: tuple[str, ...] | list[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.exists(path)))


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None
