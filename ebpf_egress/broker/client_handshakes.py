"""Tells a client that does not trust the node's CA from one that broke off its TLS handshake otherwise."""

from collections import OrderedDict

from ebpf_egress.model.events import Process
from ebpf_egress.model.reasons import Reason

REMEMBERED_PROCESSES = 256
# These end OpenSSL's names for the alerts with which a client refuses a certificate (RFC 8446, section 6.2).
_CERTIFICATE_ALERTS = (
    "ALERT_UNKNOWN_CA",
    "ALERT_BAD_CERTIFICATE",
    "ALERT_UNSUPPORTED_CERTIFICATE",
    "ALERT_CERTIFICATE_UNKNOWN",
    "ALERT_CERTIFICATE_EXPIRED",
    "ALERT_CERTIFICATE_REVOKED",
)


class ClientHandshakes:
    """This remembers which of a run's processes have accepted our certificate."""

    def __init__(self) -> None:
        self._trusting: OrderedDict[Process | None, None] = OrderedDict()

    def completed(self, process: Process | None) -> None:
        self._trusting[process] = None
        self._trusting.move_to_end(process)
        if len(self._trusting) > REMEMBERED_PROCESSES:
            self._trusting.popitem(last=False)

    def failure(self, process: Process | None, error: str | None) -> tuple[Reason, str] | None:
        """Give the reason and cause for a handshake that ended with OpenSSL's `error`, or with just a close.

        Node and gRPC refuse a certificate by closing. So does a browser that no longer needs a connection,
        but that one has usually completed another.
        """
        if error:
            if error.endswith(_CERTIFICATE_ALERTS):
                return Reason.CERTIFICATE_REJECTED, f"the client refused the broker's certificate: {error}"
            return Reason.MALFORMED_REQUEST, f"the client's TLS handshake failed: {error}"
        if process in self._trusting:
            return None
        return (
            Reason.CERTIFICATE_REJECTED,
            "the client closed the connection on getting the broker's certificate",
        )
