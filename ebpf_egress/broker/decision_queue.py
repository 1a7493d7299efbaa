"""Sends one run's decision events to the daemon in batches, and bounds them under a flood of denials."""

from msgspec import UNSET

from ebpf_egress.audit.decisions import decision_event
from ebpf_egress.broker import limits
from ebpf_egress.broker.in_flight import InFlightRecords
from ebpf_egress.broker.questions import DaemonChannel
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.model.events import BrokerEvent, DecisionEvent, EventDestination
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import ConnectionCounts, RecordDecisions
from ebpf_egress.policy.decide.verdict import refused


class DecisionQueue:
    def __init__(
        self, run: int, channel: DaemonChannel, scheduler: FairScheduler, in_flight: InFlightRecords
    ) -> None:
        """The scheduler must call `send` at the end of each time slice."""
        self._run = run
        self._open = True
        self._channel = channel
        self._scheduler = scheduler
        self._in_flight = in_flight
        self._events: list[BrokerEvent] = []
        self._slots: list[int] = []
        self._closed = self._drained = 0
        self._denials_left = limits.DENIAL_BURST
        self._folded: dict[tuple[object, ...], DecisionEvent] = {}

    @property
    def flooded(self) -> bool:
        return self._denials_left <= 0

    def add(self, event: DecisionEvent) -> None:
        """Queue an event. The budget bounds those that debited something, and a token bucket the rest."""
        if not event.debit.bytes_out and not event.debit.destinations:
            if self._denials_left <= 0:
                self._fold(event)
                return
            self._denials_left -= 1
        self._events.append(event)
        self._scheduler.wake()

    def add_recorded(self, event: BrokerEvent, slot: int) -> None:
        """Queue an event that debited something. Its in-flight record is freed once it is in the log."""
        self._events.append(event)
        self._slots.append(slot)
        self._scheduler.wake()

    def count_connections(self, *, closed: int, drained: int) -> None:
        """Add to the `ConnectionCounts` that follow the queued events."""
        self._closed += closed
        self._drained += drained
        self._scheduler.wake()

    def each_second(self) -> None:
        self._denials_left = min(limits.DENIAL_BURST, self._denials_left + limits.DENIALS_PER_SECOND)
        if self._folded:
            self.flush()

    def flush(self) -> None:
        """Send what is queued, and the denials that have been merged so far."""
        self._events += self._folded.values()
        self._folded.clear()
        self.send()

    def carry_on(self, run: int) -> None:
        """Send what the last run has left, and from then on speak for this one."""
        self.flush()
        self._run = run

    def close(self) -> None:
        """Send everything, and nothing later: the end of a run must be its last event."""
        self.flush()
        self._open = False

    def send(self) -> None:
        if not self._open:
            self._events.clear()
            return
        if self._events:
            events, self._events = self._events, []
            self._channel.send(RecordDecisions(self._run, events))
        if self._slots:
            slots, self._slots = self._slots, []
            self._in_flight.sent(slots)
        if self._closed or self._drained:
            self._channel.send(ConnectionCounts(self._run, self._closed, self._drained))
            self._closed = self._drained = 0

    def _fold(self, event: DecisionEvent) -> None:
        """Merge events of one reason and destination into one with a `count`.

        Past FOLDED_DENIALS such groups, all the others are counted in one `rate-limited` denial.
        """
        to = event.destination
        key: tuple[object, ...] = (event.reason, to.host, to.ip, to.port)
        if key not in self._folded and len(self._folded) >= limits.FOLDED_DENIALS:
            key = ()
            event = decision_event(
                refused(Reason.RATE_LIMITED),
                layer=event.layer,
                protocol=event.protocol,
                destination=EventDestination(),
            )
            event.class_ = UNSET  # It stands for destinations of any class.
        folded = self._folded.setdefault(key, event)
        folded.count = (folded.count or 0) + 1
