"""Gives the files, variables and mounts, private to a sandbox, that make its clients trust the node's CA."""

import glob
import os
import subprocess
import sys
from typing import NamedTuple

from ebpf_egress.config.roots import SYSTEM_BUNDLES
from ebpf_egress.errors import CannotEnforce, EgressError
from ebpf_egress.pki.files import CERTIFICATE_FILE

JAVA_STORES = (
    "/usr/lib/jvm/*/lib/security/cacerts",
    "/usr/lib/jvm/*/jre/lib/security/cacerts",
    "/opt/*/lib/security/cacerts",
    "/opt/java/*/lib/security/cacerts",
)
BROWSER_FOLDERS = ("/etc/chromium", "/etc/chromium-browser", "/etc/opt/chrome")
# On Fedora and its kin, NSS and GnuTLS take roots from p11-kit, which reads this folder and no bundle.
ANCHORS_FOLDER = "/etc/pki/ca-trust/source/anchors"
LIBRARY_FOLDER = f"/usr/lib/{os.uname().machine}-linux-gnu"
PYTHON_HOOK = os.path.join(os.path.dirname(__file__), "sitecustomize.py.in")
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
        bundles = _existing(SYSTEM_BUNDLES)
        bundle, copied = bundles[0] if bundles else "", _existing((*BROWSER_FOLDERS, ANCHORS_FOLDER))
        folder = os.path.join(self._ca_dir, "stores")
        if _read(os.path.join(folder, "stamp")) != stamp(self._ca_dir, bundle, self._upstream_ca, copied):
            self._write_stores(bundle, copied)
        files = {"ca.pem": os.path.join(self._ca_dir, CERTIFICATE_FILE)}
        for name in ("bundle.pem", "cacerts", "anchors.crt", "sitecustomize.py"):
            files[name] = os.path.join(folder, name)
        mounts = [(files["bundle.pem"], bundle) for bundle in bundles]
        mounts += [(files["cacerts"], store) for store in _existing(self._java_stores)]
        mounts += [(os.path.join(folder, os.path.basename(original)), original) for original in copied]
        return TrustFiles(files, dict.fromkeys(BUNDLE_VARIABLES, "{dir}/bundle.pem"), mounts + _nss_mounts())

    def _write_stores(self, bundle: str, copied: list[str]) -> None:
        # A child does this, so that the daemon never carries the X.509 library's memory.
        command = [sys.executable, "-P", "-m", "ebpf_egress.pki.stores"]
        command += [self._ca_dir, bundle, self._upstream_ca or "", *copied]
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


def stamp(ca_dir: str, bundle: str, upstream_ca: str | None, copied: list[str]) -> bytes:
    """Give a value that changes when anything that the stores are made from does."""
    paths = [os.path.join(ca_dir, CERTIFICATE_FILE), PYTHON_HOOK, *filter(None, (bundle, upstream_ca))]
    paths += [path for folder in copied for path in (folder, os.path.join(folder, "policies", "managed"))]
    lines = [f"{path} {os.stat(path).st_mtime_ns if os.path.exists(path) else None}" for path in paths]
    return os.fsencode("\n".join(["version 2", *lines]))


def _nss_mounts() -> list[tuple[str, str]]:
    """Chromium's headless shell takes roots from NSS alone, and Debian compiles those into a library.

    p11-kit's module is made to take that library's place, and reads the system's bundle.
    """
    modules = _existing([f"{LIBRARY_FOLDER}/pkcs11/p11-kit-trust.so"])
    built_in = _existing([f"{LIBRARY_FOLDER}/libnssckbi.so", f"{LIBRARY_FOLDER}/nss/libnssckbi.so"])
    return [(module, library) for module in modules for library in built_in if library != module]


def _existing(paths: tuple[str, ...] | list[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.exists(path)))


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None
