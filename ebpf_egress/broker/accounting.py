"""Debits the bytes of one request or tunnel, and logs its decision event."""

from ebpf_egress.audit.decisions import decision_event
from ebpf_egress.broker import limits
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.http.messages import RequestHead
from ebpf_egress.broker.upstream.destination import LedgerDestination
from ebpf_egress.model.events import Charge, EventDestination, Remaining
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.decide.verdict import Decision, refused
from ebpf_egress.policy.matchers.secrets import redacted

# More of the path is searched than is logged, so that a secret which straddles the cut is still redacted.
_SEARCHED_PATH_BYTES = 2 * limits.LOGGED_PATH_BYTES
_UNJUDGED = refused(Reason.MALFORMED_REQUEST)


class FlowAccounting:
    decision = _UNJUDGED
    destination: LedgerDestination
    """This must be set before the first debit."""
    # The flow sets these as it learns them, and its event has the fields of the same names.
    status: int | None = None
    response_capability: str | None = None
    credential: str | None = None
    error: str | None = None

    _path: str | None = None
    _remaining: Remaining | None = None
    _bytes_out = _destinations = 0
    _logged = False

    def __init__(
        self,
        connection: DownstreamConnection,
        layer: str,
        host: str | None,
        port: int,
        request: RequestHead | None,
    ) -> None:
        run = self._run = connection.run
        self.address = connection.address
        """The event names this address: the original destination, until an upstream one is known."""
        self._process = connection.destination.process
        self._layer = layer
        self._host = host
        self._port = port
        self._request = request
        if request:
            path = redacted(
                request.target.partition(b"?")[0][:_SEARCHED_PATH_BYTES], run.credentials.values()
            )
            self._path = path[: limits.LOGGED_PATH_BYTES].decode("ascii", "backslashreplace")

    def debit(self, size: int) -> Reason:
        """Debit the kernel's ledger. Unless this returns ALLOWED, the bytes must not leave."""
        run, rule, destination = self._run, self.decision.rule, self.destination
        reason, bytes_out, destinations, self._remaining = run.context.ledger.debit(
            run.view.number,
            name=destination.name_number,
            address=destination.address,
            port=destination.port,
            rule=run.view.budgeted_rules.get(rule.id, 0) if rule else 0,
            bytes_out=size,
        )
        self._bytes_out += bytes_out
        self._destinations += destinations
        self.address = destination.address
        return reason

    def log(self) -> None:
        """Log the flow's decision with what has been debited so far, unless it has been logged."""
        if not self._logged:
            decision = self.decision
            self._record(decision, not decision.allowed and self._run.judge.passes(decision))

    def deny(self, reason: Reason) -> None:
        """Log a denial. A flow that is stopped after it was logged gets this as a second event."""
        decision = self.decision
        if reason is Reason.ORIGIN_UNREACHABLE:
            # The contract allowed the flow, so this is a failure and no sign of drift.
            self.error = reason.slug
            self.log()
            return
        if reason is not decision.reason:
            decision = refused(reason, decision.rule or decision.nearest_rule, decision.capability)
        self._record(decision, False)

    def _record(self, decision: Decision, allowed_in_observe_mode: bool) -> None:
        event = decision_event(
            decision,
            layer=self._layer,
            protocol="tcp",
            destination=EventDestination(self._host, self.address, self._port),
            process=self._process,
            debit=Charge(self._bytes_out, self._destinations),
            remaining=self._remaining or self._run.remaining(),
            allowed_in_observe_mode=allowed_in_observe_mode,
        )
        event.error = self.error
        if request := self._request:
            event.scheme, event.method, event.path = request.scheme, request.method, self._path
            event.status, event.response_capability = self.status, self.response_capability
            event.credential = self.credential
        self._logged = True
        self._bytes_out = self._destinations = 0
        self._run.decisions.add(event)
