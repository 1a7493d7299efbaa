"""One run's decision events on their way to the daemon: batched, and bounded under a flood of denials."""

from typing import Any

from ebpf_egress.broker import limits
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.ipc.channel import Channel
from ebpf_egress.model.reasons import Reason

Event = dict[str, Any]


class Journal:
    def __init__(self, run: int, channel: Channel) -> None:
        self.turns = FairScheduler(self.send)
        self._run = run
        self._open = True
        self._channel = channel
        self._events: list[Event] = []
        self._closed = self._drained = 0
        self._denials_left = limits.DENIAL_BURST
        self._folded: dict[tuple[object, ...], Event] = {}

    @property
    def flooded(self) -> bool:
        return self._denials_left <= 0

    def add(self, event: Event) -> None:
        """The budget bounds the events that paid something. Denials and failures have an allowance."""
        if not event["debit"]["bytes_out"] and not event["debit"]["destinations"]:
            if self._denials_left <= 0:
                self._fold(event)
                return
            self._denials_left -= 1
        self._events.append(event)
        self.turns.wake()

    def _fold(self, event: Event) -> None:
        """Like events become one with a `count`."""
        key: tuple[object, ...] = (event["reason"], *event["destination"].values())
        if key not in self._folded and len(self._folded) >= limits.FOLDED_DENIALS:
            key = ()
            event = {name: event[name] for name in ("event", "layer", "protocol", "debit")}
            event.update(
                decision="deny",
                reason=Reason.RATE_LIMITED.slug,
                destination=dict.fromkeys(("host", "ip", "port")),
            )
        folded = self._folded.setdefault(key, event)
        folded["count"] = folded.get("count", 0) + 1

    def count_connections(self, *, closed: int, drained: int) -> None:
        self._closed += closed
        self._drained += drained
        self.turns.wake()

    def each_second(self) -> None:
        self._denials_left = min(limits.DENIAL_BURST, self._denials_left + limits.DENIALS_PER_SECOND)
        if self._folded:
            self._events += self._folded.values()
            self._folded.clear()
            self.turns.wake()

    def close(self) -> None:
        """The run's last event is its end, so refusals after that are not logged."""
        self.send()
        self._open = False

    def send(self) -> None:
        if not self._open:
            self._events.clear()
            return
        if self._events:
            events, self._events = self._events, []
            self._channel.send(["events", self._run, events])
        if self._closed or self._drained:
            self._channel.send(["connections", self._run, self._closed, self._drained])
            self._closed = self._drained = 0
