"""Holds what is known of one connection from the agent, whichever protocol it turns out to speak."""

import asyncio
import math
from collections.abc import Callable

from msgspec import UNSET

from ebpf_egress.audit.decisions import decision_event
from ebpf_egress.broker import limits
from ebpf_egress.broker.run import BrokerRun
from ebpf_egress.model.events import EventDestination
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import API_ADDRESS, OriginalDestination
from ebpf_egress.policy.decide.verdict import refused


class DownstreamConnection:
    def __init__(self, run: BrokerRun, destination: OriginalDestination, abort: Callable[[], None]) -> None:
        self.run = run
        self.destination = destination
        self.abort = abort
        """This resets the connection. Whatever serves the connection at the moment sets it."""
        self.address = None if destination.address == API_ADDRESS else destination.address
        """Events name this address. A call to the broker's own API has none."""
        self.scheme = "http"
        self.server_name: str | None = None
        self.deadline = math.inf
        """The connection is reset once the run's tick has passed this."""
        self.closing = False
        """The client has been sent its last response, and may take a moment to read it."""
        self.has_ended = False
        """The client has closed its side of an HTTP/1.1 connection."""
        self.on_end: Callable[[], None] | None = None
        self.refused_at = -math.inf
        self.is_drained = False
        run.connections.add(self)

    @property
    def authority(self) -> bytes:
        """This stands in for the Host header, which an HTTP/1.0 request need not have."""
        host = self.server_name or self.destination.address
        return (f"[{host}]" if ":" in host else host).encode()

    def set_timeout(self, seconds: float) -> None:
        self.deadline = self.run.tick + seconds

    def ended(self) -> None:
        self.has_ended = True
        if self.on_end:
            self.on_end()

    def run_ended(self) -> None:
        """Reset the connection. A client that was just refused first gets a moment to read why."""
        if self.closing or self.run.tick - self.refused_at <= 1:
            asyncio.get_running_loop().call_later(limits.LINGER_SECONDS, self.abort)
        else:
            self.abort()

    def drained(self) -> None:
        """Tell the daemon that the client will send no more, and that nothing it sent is left here."""
        if not self.is_drained:
            self.is_drained = True
            self.run.decisions.count_connections(closed=0, drained=1)

    def closed(self) -> None:
        if self in self.run.connections:
            self.run.connections.remove(self)
            self.run.decisions.count_connections(closed=1, drained=-self.is_drained)
            self.is_drained = True

    def record_denial(
        self, layer: str, reason: Reason, error: str | None = None, cause: str | None = None
    ) -> None:
        """Log a denial that has no request to name."""
        event = decision_event(
            refused(reason),
            layer=layer,
            protocol="tcp",
            destination=EventDestination(self.server_name, self.address, self.destination.port),
            process=self.destination.process,
            remaining=self.run.remaining(),
        )
        event.class_ = UNSET  # The policy was not consulted, so the class is absent rather than "unknown".
        event.error, event.cause = error, cause
        self.run.decisions.add(event)
