"""One connection from the agent: who made it, to where, and how long it may wait."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ebpf_egress.broker import limits
from ebpf_egress.model.reasons import Reason
from ebpf_egress.node.workers import API_ADDRESS, Flow

if TYPE_CHECKING:
    from ebpf_egress.broker.run import Run


class Caller:
    def __init__(self, run: Run, flow: Flow, abort: Callable[[], None]) -> None:
        self.run = run
        self.flow = flow
        self.abort = abort
        """Resets the connection. Whatever serves it at the moment sets this."""
        self.address = None if flow.address == API_ADDRESS else flow.address
        self.scheme = "http"
        self.server_name: str | None = None
        self.deadline = math.inf
        """The run's tick at which it is reset."""
        self.closing = False
        """It has had its last answer, and may take a moment to read it."""
        self.refused_at = -math.inf
        self.is_drained = False
        self.process = {"pid": flow.pid, "comm": flow.comm} if flow.pid else None
        run.callers.add(self)

    @property
    def authority(self) -> bytes:
        """For a request that need not name its host."""
        host = self.server_name or self.flow.address
        return (f"[{host}]" if ":" in host else host).encode()

    def allow(self, seconds: float) -> None:
        self.deadline = self.run.tick + seconds

    def dismiss(self) -> None:
        """Its run has ended. One that was just refused gets a moment to read why."""
        if self.closing or self.run.tick - self.refused_at <= 1:
            asyncio.get_running_loop().call_later(limits.LINGER_SECONDS, self.abort)
        else:
            self.abort()

    def drained(self) -> None:
        """Nothing that it sent is left in the broker, and it will send no more."""
        if not self.is_drained:
            self.is_drained = True
            self.run.journal.count_connections(closed=0, drained=1)

    def closed(self) -> None:
        if self in self.run.callers:
            self.run.callers.remove(self)
            self.run.journal.count_connections(closed=1, drained=-self.is_drained)
            self.is_drained = True

    def event(self, layer: str, host: str | None, port: int, address: str | None) -> dict[str, Any]:
        return {
            "event": "decision",
            "layer": layer,
            "protocol": "tcp",
            "destination": {"host": host, "ip": address, "port": port},
            "process": self.process,
        }

    def record_denial(self, layer: str, reason: Reason, fields: dict[str, Any] | None = None) -> None:
        """For a denial that has no request to name."""
        event = self.event(layer, self.server_name, self.flow.port, self.address)
        event.update(fields or {}, rule=None, decision="deny", reason=reason.slug)
        event.update(debit={"bytes_out": 0, "destinations": 0}, remaining=self.run.remaining())
        self.run.journal.add(event)
