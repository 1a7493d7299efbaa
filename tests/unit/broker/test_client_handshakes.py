"""A failed handshake is blamed on trust only where that is the likely cause."""

import pytest

from ebpf_egress.broker.client_handshakes import ClientHandshakes
from ebpf_egress.model.events import Process

BROWSER, NODE = Process(1, "chromium"), Process(2, "node")


@pytest.mark.parametrize(
    ("process", "error", "reason"),
    [
        (BROWSER, "TLSV1_ALERT_UNKNOWN_CA", "certificate-rejected"),
        (BROWSER, "SSLV3_ALERT_CERTIFICATE_UNKNOWN", "certificate-rejected"),
        (BROWSER, "NO_SHARED_CIPHER", "malformed-request"),
        (BROWSER, None, None),
        (NODE, None, "certificate-rejected"),
    ],
)
def test_a_bare_close_counts_only_from_a_process_that_never_accepted_a_certificate(process, error, reason):
    handshakes = ClientHandshakes()
    handshakes.completed(BROWSER)
    failure = handshakes.failure(process, error)
    assert (failure and failure[0].slug) == reason
