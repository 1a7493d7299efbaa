"""What one request or tunnel has paid, and its one decision event."""

from ebpf_egress.broker import limits
from ebpf_egress.broker.downstream.connection import Caller
from ebpf_egress.broker.http.messages import Request
from ebpf_egress.broker.upstream.dial import Place
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.decide.verdict import refused
from ebpf_egress.policy.matchers.secrets import redacted

# Enough more than is logged that a secret across the cut is still recognised.
_READ_PATH_BYTES = 2 * limits.LOGGED_PATH_BYTES
_UNJUDGED = refused(Reason.MALFORMED_REQUEST)


class FlowAccounting:
    decision = _UNJUDGED
    place: Place
    _remaining: dict[str, int | None] | None = None
    _bytes_out = _destinations = 0
    _logged = False

    def __init__(
        self, caller: Caller, layer: str, host: str | None, port: int, request: Request | None
    ) -> None:
        run = self._run = caller.run
        self.event = caller.event(layer, host, port, caller.address)
        if request:
            path = redacted(request.target.partition(b"?")[0][:_READ_PATH_BYTES], run.credentials.values())
            self.event["scheme"] = request.scheme
            self.event["method"] = request.method
            self.event["path"] = path[: limits.LOGGED_PATH_BYTES].decode("ascii", "backslashreplace")

    def debit(self, size: int) -> Reason:
        """Pay in the kernel's ledger. Unless this gives ALLOWED, the bytes must not leave."""
        run, rule, place = self._run, self.decision.rule, self.place
        reason, bytes_out, destinations, self._remaining = run.node.ledger.debit(
            run.view.number,
            name=place.name,
            address=place.address,
            port=place.port,
            rule=run.view.shares.get(rule.id, 0) if rule else 0,
            bytes_out=size,
        )
        self._bytes_out += bytes_out
        self._destinations += destinations
        self.event["destination"]["ip"] = place.address
        return reason

    def log(self) -> None:
        """Log the flow as allowed, with what it has paid so far, unless it has been logged."""
        if not self._logged:
            self._run.journal.add(self._completed(self._run.judge.fields(self.decision)))

    def deny(self, reason: Reason) -> None:
        """A flow that is stopped after it was logged gets a second event."""
        decision = self.decision
        if reason is Reason.ORIGIN_UNREACHABLE:
            # The contract allowed it, and it is no sign of drift.
            self.event["error"] = reason.slug
            self.log()
            return
        if reason is not decision.reason:
            decision = refused(reason, decision.rule or decision.nearest_rule, decision.capability)
        self._run.journal.add(self._completed(decision.fields()))

    def _completed(self, fields: dict[str, object]) -> dict[str, object]:
        fields.update(self.event)
        fields["debit"] = {"bytes_out": self._bytes_out, "destinations": self._destinations}
        fields["remaining"] = self._remaining or self._run.remaining()
        self._logged = True
        self._bytes_out = self._destinations = 0
        return fields
