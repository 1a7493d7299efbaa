"""Makes and caches a worker's TLS contexts, for both downstream and upstream connections."""

import contextlib
import os
import ssl
import time
from collections import OrderedDict

from ebpf_egress.broker import limits
from ebpf_egress.config.roots import system_context
from ebpf_egress.config.secret_formats import load_certificate
from ebpf_egress.errors import EgressError
from ebpf_egress.pki.authority import CertificateAuthority
from ebpf_egress.pki.files import CERTIFICATE_FILE, FileVersion, file_version

RENEW_SECONDS = 24 * 3600
CLIENT_CONTEXTS = 64


class TlsContexts:
    """A CA or an `upstream_ca` file that is replaced is used from the next connection on."""

    def __init__(self, ca_dir: str, upstream_ca: str | None) -> None:
        self._ca_dir = ca_dir
        self._upstream_ca = upstream_ca
        self._certificate = os.path.join(ca_dir, CERTIFICATE_FILE)
        self._ca_version: FileVersion = None
        self._upstream_ca_version: FileVersion = None
        self._authority: CertificateAuthority | None = None
        self._leaves: OrderedDict[str, tuple[float, ssl.SSLContext]] = OrderedDict()
        self._verifying: dict[tuple[bool, bytes | None], ssl.SSLContext] = {}

    def warm_up(self) -> None:
        """Read the roots and the CA before the first connection needs them. That one reports any fault."""
        with contextlib.suppress(OSError, EgressError):
            for http2 in (False, True):
                self.client_context(http2)
            if os.path.exists(self._certificate):
                self.server_context("localhost")

    def server_context(self, host: str) -> ssl.SSLContext:
        """Return a context that presents a certificate for `host`, signed by the node's CA."""
        if (version := file_version(self._certificate)) != self._ca_version:
            self._ca_version, self._authority = version, None
            self._leaves.clear()
        made, context = self._leaves.pop(host, (0.0, None))
        if context is None or abs(time.time() - made) > RENEW_SECONDS:
            made, context = time.time(), self._leaf_context(host)
        self._leaves[host] = made, context
        if len(self._leaves) > limits.LEAF_CERTIFICATES:
            self._leaves.popitem(last=False)
        return context

    def client_context(self, http2: bool, certificate: bytes | None = None) -> ssl.SSLContext:
        """Return a context that verifies the origin, and offers HTTP/2 by ALPN if `http2` is set."""
        version = file_version(self._upstream_ca) if self._upstream_ca else None
        if version and version != self._upstream_ca_version:
            self._upstream_ca_version = version
            self._verifying.clear()
        key = http2, certificate
        if key not in self._verifying:
            if len(self._verifying) >= CLIENT_CONTEXTS:
                self._verifying.clear()
            context = system_context()
            # Accept what curl does. Python has fewer ciphers, and from 3.13 refuses many private CAs.
            context.set_ciphers("DEFAULT:@SECLEVEL=2")
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.keylog_filename = None  # type: ignore[assignment]
            if self._upstream_ca:
                context.load_verify_locations(self._upstream_ca)
            context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
            if certificate:
                load_certificate(context, certificate)
                context.post_handshake_auth = not http2  # HTTP/2 forbids asking for it later.
            self._verifying[key] = context
        return self._verifying[key]

    def _leaf_context(self, host: str) -> ssl.SSLContext:
        self._authority = self._authority or CertificateAuthority(self._ca_dir)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 1
        context.set_alpn_protocols(["h2", "http/1.1"])
        # `ssl` loads keys only by path. This one names memory, so the key never touches a disk.
        with open(os.memfd_create("leaf"), "wb", buffering=0) as file:
            file.write(self._authority.leaf_pem(host))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
