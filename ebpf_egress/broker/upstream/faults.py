"""Names the cause of an upstream connection's failure, for the log."""

import os
import ssl

from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.model.reasons import Reason

_HANDSHAKE_RECORD, _CERTIFICATE_REQUEST = 22, 13


def fault_of(transport: Transport, when: str) -> Refused:
    """Say why a transport has ended. `when` completes the sentence "the origin closed the connection"."""
    error = transport.error
    if isinstance(error, ssl.SSLCertVerificationError):
        return Refused(Reason.ORIGIN_UNVERIFIED, f"the origin's certificate: {error.verify_message}")
    if getattr(error, "reason", None) == "TLSV13_ALERT_CERTIFICATE_REQUIRED" or _asks_for_certificate(
        transport.unfinished_handshake
    ):
        return Refused(Reason.ORIGIN_WANTS_CERTIFICATE, "the origin requires a client certificate")
    if error:
        words = (error.reason or "unknown error").lower().replace("_", " ")
        if transport.unfinished_handshake.startswith(b"HTTP/"):
            words = "it answers in plain HTTP"
        return Refused(Reason.ORIGIN_TLS_FAILED, f"TLS with the origin failed: {words}")
    if transport.errno:
        return Refused(Reason.ORIGIN_UNREACHABLE, f"{os.strerror(transport.errno).lower()} {when}")
    return Refused(Reason.ORIGIN_UNREACHABLE, f"the origin closed the connection {when}")


def _asks_for_certificate(records: bytes) -> bool:
    """Look for a CertificateRequest. TLS 1.2 sends it in the clear, and has no alert for a missing answer."""
    messages, at = bytearray(), 0
    while at < len(records) and records[at] == _HANDSHAKE_RECORD:
        end = at + 5 + int.from_bytes(records[at + 3 : at + 5])
        messages += records[at + 5 : end]
        at = end
    at = 0
    while at < len(messages) and messages[at] != _CERTIFICATE_REQUEST:
        at += 4 + int.from_bytes(messages[at + 1 : at + 4])
    return at < len(messages)
