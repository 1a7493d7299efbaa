"""Debits the bytes of one request or tunnel, and logs its events."""

from time import time
from typing import Final

from ebpf_egress.audit.decisions import FREE, decision_event
from ebpf_egress.audit.log.records import timestamp
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.http.messages import Refused, RequestHead
from ebpf_egress.broker.upstream.destination import LedgerDestination
from ebpf_egress.model.events import (
    BrokerEvent,
    Charge,
    DecisionEvent,
    EventDestination,
    FlowAtEnd,
    FlowSent,
    Remaining,
)
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.remedies import FAILURES, REMEDIES
from ebpf_egress.model.worker import LOGGED_PATH_BYTES, FlowCut
from ebpf_egress.policy.decide.verdict import Decision, refused
from ebpf_egress.policy.matchers.secrets import redacted

# More of the path is searched than is logged, so that a secret which straddles the cut is still redacted.
_SEARCHED_PATH_BYTES = 2 * LOGGED_PATH_BYTES
# A request that is logged later than this after it left is given that time, and not the time of logging.
_PROMPT_SECONDS = 0.05
_UNJUDGED: Final = refused(Reason.MALFORMED_REQUEST)


class FlowAccounting:
    decision = _UNJUDGED
    destination: LedgerDestination
    """This must be set before the first debit."""
    # The flow sets these as it learns them, and its event has the fields of the same names.
    status: int | None = None
    response_capability: str | None = None
    credential: str | None = None
    operation: tuple[str, ...] | None = None
    redacted: int | None = None
    cookies_stripped = False
    credential_owners: dict[str, str] | None = None
    error: str | None = None
    cause: str | None = None
    remedy: str | None = None
    held: str | None = None

    path: str | None = None
    _remaining: Remaining | None = None
    _bytes_out = 0  # These have been debited since the flow's last event.
    _destinations = 0
    _slot = 0  # This in-flight record holds them until the next event is in the log.
    _recorded: DecisionEvent | None = None
    _recorded_decision: Decision | None = None
    _flow = 0
    _part = 0
    _total = 0
    _began = 0.0
    _logged = False
    _counted = False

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
            self.path = path[:LOGGED_PATH_BYTES].decode("ascii", "backslashreplace")

    def debit(self, size: int) -> Reason:
        """Record the bytes and debit the kernel's ledger. Unless this returns ALLOWED, they must not leave.

        The record comes first, so a worker that is killed between the two overstates and never understates.
        """
        run, rule, destination = self._run, self.decision.rule, self.destination
        self.address = destination.address
        # The kernel's total stands for the rest of a tunnel, as it does for one that is not spliced.
        if (self._request or not self._logged) and not self._put_on_record(size):
            return Reason.LOG_UNWRITABLE
        starts_request = size > 0 and not self._counted and self._request is not None
        reason, bytes_out, destinations, self._remaining = run.context.ledger.debit(
            run.view.number,
            name=destination.name_number,
            address=destination.address,
            port=destination.port,
            rule=run.view.budgeted_rules.get(rule.id, 0) if rule else 0,
            bytes_out=size,
            requests=starts_request,
        )
        if starts_request and not reason:
            self._counted = True
        self._bytes_out += bytes_out
        self._total += bytes_out
        self._destinations += destinations
        if (reason or destinations) and self._slot:
            run.context.in_flight.set_debit(self._slot, self._bytes_out, self._destinations)
        return reason

    def cost_before_dialling(self, size: int) -> int:
        """Give `size` if it cannot fit, so that the run ends before anything is dialled, and otherwise 0."""
        rule, room = self.decision.rule, self._run.remaining()["bytes_out"]
        if rule and rule.separate:
            room = rule.bytes_out
        return size if room is not None and size > room else 0

    def log(self) -> None:
        """Log the flow's decision with what has been debited so far, unless it has been logged."""
        if not self._logged:
            decision = self.decision
            unchanged = self._recorded and self._recorded_decision is decision
            self._record(self._recorded if self._recorded and unchanged else self._passing(decision))

    def fail(self, fault: Refused) -> None:
        """Note why an allowed request broke off. If we ended it after it was logged, log a second event."""
        self.error, self.cause, self.remedy = fault.reason.slug, fault.cause, REMEDIES.get(fault.reason)
        if self._logged and fault.reason is not Reason.ORIGIN_UNREACHABLE:  # Alone, it might have gone on.
            self._record(self._passing(self.decision))

    def deny(self, reason: Reason) -> None:
        """Log a denial. If the flow has been sent, that stands as allowed, and this is a second event."""
        decision = self.decision
        if reason in FAILURES:
            # The contract allowed the flow, so this is a failure and no sign of drift.
            self.error, self.remedy = reason.slug, REMEDIES.get(reason)
            self.log()
            return
        if reason is not decision.reason:
            decision = refused(reason, decision.rule or decision.nearest_rule, decision.capability)
        denial = self._event(decision, False)
        if self._request and self._total:
            needed = self.response_capability
            denial.stopped = "response" if needed and not self.decision.allowed else "request"
            if self._recorded and not self._logged:
                self.response_capability = None  # The rule that allowed the request did not grant this.
                self._record(self._recorded)
                self.response_capability = needed
        else:
            self.credential = self.credential_owners = None
        self._record(denial)

    def close(self, complete: bool) -> None:
        """Log what has been debited since the last event. A flow that is not `complete` may have been cut."""
        if self._slot:
            if self._logged:
                self._queue(self._continuation())
            else:
                self.error = "abandoned"
                self.log()
        if not complete and self._total:
            self._report_if_cut()

    def pause(self, reason: Reason, under_way: bool) -> None:
        """Close the flow's account with a run that has ended. One that is `under_way` stands as allowed."""
        if under_way:
            self.log()
        else:
            self.held = "run-paused"
            self.deny(reason)
        self.close(complete=False)

    def reopen(self, under_way: bool) -> None:
        """Account for the rest as a new flow of the next run. A request that has left is counted once."""
        self._recorded = self._recorded_decision = self._remaining = self.held = self.cause = None
        self._flow = self._part = self._total = self._bytes_out = self._destinations = 0
        self._logged, self._counted = False, under_way

    def _put_on_record(self, size: int) -> bool:
        in_flight = self._run.context.in_flight
        if self._slot and self._bytes_out:
            in_flight.set_debit(self._slot, self._bytes_out + size, self._destinations)
            return True
        if not self._flow:
            self._flow, self._began = next(in_flight.flow_numbers), time()
        event: BrokerEvent
        if self._logged:
            event = self._continuation()
        else:
            event = self._recorded = self._passing(self.decision)
            self._recorded_decision = self.decision
            event.flow, event.credential = self._flow, self.credential
            event.credential_owners = self.credential_owners
        event.run_id = self._run.view.id
        if not (slot := in_flight.put(event, size, self._destinations)):
            return False
        if self._slot:  # That was made before the upstream connection and the credential were known.
            in_flight.release([self._slot])
        self._slot = slot
        return True

    def _passing(self, decision: Decision) -> DecisionEvent:
        return self._event(decision, not decision.allowed and self._run.judge.passes(decision))

    def _event(self, decision: Decision, allowed_in_observe_mode: bool) -> DecisionEvent:
        """Build the flow's event from what is known before it is sent. `_record` adds the outcome."""
        event = decision_event(
            decision,
            layer=self._layer,
            protocol="tcp",
            destination=EventDestination(self._host, self.address, self._port),
            process=self._process,
            allowed_in_observe_mode=allowed_in_observe_mode,
        )
        if request := self._request:
            event.scheme, event.method, event.path = request.scheme, request.method, self.path
            event.operation, event.redacted = self.operation, self.redacted
            event.cookies_stripped = self.cookies_stripped
        return event

    def _continuation(self) -> FlowSent:
        return FlowSent(
            flow=self._flow,
            part=self._part,
            started_at=timestamp(self._began),
            destination=EventDestination(self._host, self.address, self._port),
            path=self.path,
            rule=(self._recorded and self._recorded.rule) or None,
            debit=FREE,
        )

    def _record(self, event: DecisionEvent) -> None:
        event.destination.ip = self.address
        event.remaining = self._remaining or self._run.remaining()
        if self._request and b"upgrade" in self._request.fields:
            self._note_upgrade(event, self._request)
        if self.error or self.cause:
            event.error, event.cause, event.remedy = self.error, self.cause, self.remedy or event.remedy
        event.held = self.held
        if self._request:
            event.status, event.response_capability = self.status, self.response_capability
            event.credential = self.credential
            event.credential_owners = None if self._logged else self.credential_owners
        if self._total and not self._logged and time() - self._began > _PROMPT_SECONDS:
            event.ts = timestamp(self._began)
        self._logged = True
        self._queue(event)

    def _note_upgrade(self, event: DecisionEvent, request: RequestHead) -> None:
        """Clients offer h2c in case it is supported. Any other upgrade is likely what the request is for."""
        event.declined_upgrade = name = request.declined_upgrade
        if name and name != "h2c" and event.decision == "allow":
            event.error, event.remedy = Reason.UPGRADE_DECLINED.slug, REMEDIES[Reason.UPGRADE_DECLINED]
            event.cause = f"the request went without its Upgrade to {name}"

    def _queue(self, event: BrokerEvent) -> None:
        run, slot = self._run, self._slot
        debited = self._bytes_out or self._destinations
        event.debit = Charge(self._bytes_out, self._destinations)
        if self._total or debited:
            event.flow, event.part = self._flow, self._part
            self._part += 1
        self._slot = self._bytes_out = self._destinations = 0
        if slot and debited:
            run.decisions.add_recorded(event, slot)
            return
        if slot:
            run.context.in_flight.release([slot])
        if isinstance(event, DecisionEvent):
            run.decisions.add(event)

    def _report_if_cut(self) -> None:
        """The kernel may have ended the run, and its sandbox be killed, before this worker is told."""
        run, total, self._total = self._run, self._total, 0
        entry = None if run.ended else run.context.ledger.read(run.view.number)
        if entry is None or entry.state != "active":
            flow = FlowAtEnd(
                destination=EventDestination(self._host, self.address, self._port),
                started_at=timestamp(self._began),
                bytes_out=total,
                rule=(self._recorded and self._recorded.rule) or None,
                flow=self._flow,
                method=self._request.method if self._request else None,
                path=self.path,
            )
            run.context.channel.send(FlowCut(run.view.number, flow))
