"""One run's decision events on their way to the daemon: batched, and bounded under a flood of denials."""

from typing import Any

from ebpf_egress.broker import limits
from ebpf_egress.broker.channel import Channel
from ebpf_egress.broker.turns import Turns
from ebpf_egress.policy.reasons import Reason

Event = dict[str, Any]


class Journal:
    def __init__(self, run: int, channel: Channel) -> None:
        self.turns = Turns(self.send)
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
        self._events.append(event)
        self.turns.wake()

    def deny(self, event: Event) -> None:
        """Past the run's allowance, like denials become one event with a `count`."""
        if self._denials_left > 0 or any(event["debit"].values()):
            self._denials_left -= 1
            self.add(event)
            return
        key: tuple[object, ...] = (event["reason"], *event["destination"].values())
        if key not in self._folded and len(self._folded) >= limits.FOLDED_DENIALS:
            key = ()
            event = {name: event[name] for name in ("event", "decision", "layer", "protocol", "debit")}
            event.update(reason=Reason.RATE_LIMITED.slug, destination=dict.fromkeys(("host", "ip", "port")))
        folded = self._folded.setdefault(key, event)
        folded["count"] = folded.get("count", 0) + 1

    def count_connections(self, *, closed: int, drained: int) -> None:
        self._closed += closed
        self._drained += drained
        self.turns.wake()

    def each_second(self) -> None:
        self._denials_left = min(limits.DENIAL_BURST, max(0, self._denials_left) + limits.DENIALS_PER_SECOND)
        while self._folded:
            self.add(self._folded.popitem()[1])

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
