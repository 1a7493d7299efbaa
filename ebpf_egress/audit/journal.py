"""The daemon gives its events to the journal, which logs them and tells whoever must know."""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from ebpf_egress.audit.analysis.drift import DriftDetector
from ebpf_egress.audit.log import records
from ebpf_egress.audit.log.checkpoints import CheckpointSigner
from ebpf_egress.audit.log.keys import NodeKey
from ebpf_egress.audit.log.writer import AuditLog, LogUnwritable
from ebpf_egress.audit.notify.notices import notification
from ebpf_egress.audit.notify.outbox import Outbox
from ebpf_egress.audit.sinks.follower import Sink, SinkFollower
from ebpf_egress.audit.sinks.otlp import OtlpSink
from ebpf_egress.audit.sinks.stdout import StdoutSink
from ebpf_egress.config.settings import Settings
from ebpf_egress.model.events import Alert, BrokerEvent, DecisionEvent, Event, EventsLost, RunEnded, Summary

BACKLOG = 10_000
SIZE_ALERT_SECONDS = 24 * 3600


class UnloggedCount(Protocol):
    """Counts the events that wait in memory, in a place that outlives the daemon and needs no disk."""

    def get(self) -> int: ...

    def set(self, count: int, /) -> None: ...


def open_journal(
    settings: Settings, group: int | None, observe: Callable[[Event], None], unlogged: UnloggedCount
) -> "Journal":
    """Open the node's log for `group` to read. `observe` is called with each event once it is logged."""
    sinks: list[Sink] = [OtlpSink(collector, settings) for collector in dict.fromkeys(settings.export)]
    signer = CheckpointSigner(NodeKey(settings.state_dir))
    log = AuditLog(
        settings.audit_dir,
        settings.node_name,
        settings.retention,
        group,
        signer=signer,
        max_bytes=settings.log_max_size,
    )
    outbox = Outbox(
        os.path.join(settings.state_dir, "outbox"), settings.notify, settings.upstream_ca, settings.proxy
    )
    sinks += [StdoutSink()] if settings.audit_stdout else []
    return Journal(log, outbox, DriftDetector(settings.state_dir), sinks, observe, unlogged)


class Journal:
    """While the log cannot be written, events wait here. Past the limit, decisions are counted as lost."""

    def __init__(
        self,
        log: AuditLog,
        outbox: Outbox,
        drift: DriftDetector,
        sinks: Sequence[Sink],
        observe: Callable[[Event], None],
        unlogged: UnloggedCount,
    ) -> None:
        self.log, self.folder, self.outbox = log, log.folder, outbox
        self.events_lost = 0
        self.exports = [sink for sink in sinks if isinstance(sink, OtlpSink)]
        self._size_alert = 0, -math.inf  # It covered the records up to this one, and was raised at this time.
        self._drift, self._observe, self._unlogged = drift, observe, unlogged
        self._followers = [SinkFollower(sink, log.folder, log.opened_at, log.end) for sink in sinks]
        self._backlog = _losses(unlogged.get(), "daemon-stopped")
        self._overflow = 0
        self._when_flushed: list[Callable[[], None]] = []
        self._flush()

    @property
    def writable(self) -> bool:
        return self.log.writable and not self._backlog

    @property
    def export_lag(self) -> int:
        """The slowest collector has yet to take this many records."""
        return max((max(self.log.head.seq - export.delivered, 0) for export in self.exports), default=0)

    def require(self, event: Event) -> None:
        """Log something that must not go ahead unlogged, or raise LogUnwritable."""
        self._flush()
        self._publish(self.log.append(event))

    def emit(self, event: Event) -> None:
        """Log something that has happened. A notification of it does not wait for the log."""
        self.tell(self._write([event])[0])

    def emit_decisions(self, events: Sequence[BrokerEvent]) -> None:
        self._write(events)

    def emit_end(self, event: RunEnded, command: str | None, done: Callable[[], None]) -> None:
        """Log a run's end and tell of it, as `tell` does. `done` is called once it is logged."""
        self.tell(self._write([event])[0], command)
        if self._backlog:
            self._when_flushed.append(done)
        else:
            done()

    def tell(self, event: Event, command: str | None = None) -> None:
        """Notify operators, if the event calls for it. `command` replaces `ebpf-egress reauthorize`."""
        if payload := notification(self.folder, event, command):
            self.outbox.put(payload, "ended" if isinstance(event, RunEnded) else "alert")

    def maintain(self) -> None:
        self.log.maintain()
        self._flush()
        removed, (told, when) = self.log.removed_for_size, self._size_alert
        if removed > told and time.monotonic() - when > SIZE_ALERT_SECONDS:
            self._size_alert = removed, time.monotonic()
            message = f"log_max_size has removed the records up to {removed}, which were inside retention"
            self.emit(Alert(kind="log-size", message=message))

    def save(self) -> None:
        self._drift.save()

    def close(self) -> None:
        """Log what waits, save and close. Afterwards `writable` is False if any event is still unlogged."""
        self.maintain()
        self.save()
        self.log.close()
        for follower in self._followers:
            follower.close()

    def _write(self, events: Sequence[Event]) -> list[Event]:
        """Give the events as they were recorded, or as they now wait."""
        if self._backlog:
            return self._hold(events)
        try:
            logged = self.log.extend(events)
        except LogUnwritable:
            return self._hold(events)
        for event in logged:
            self._publish(event)
        return logged

    def _hold(self, events: Sequence[Event]) -> list[Event]:
        now = records.timestamp(time.time())
        held = [msgspec.structs.replace(event, ts=event.ts or now, node=self.log.node) for event in events]
        for event in held:
            if len(self._backlog) >= BACKLOG and _may_be_lost(event):
                self._overflow += 1
            else:
                self._backlog.append(event)
        self._unlogged.set(self._unlogged.get() + len(held))
        return held

    def _flush(self) -> None:
        if not self._backlog or not self.log.writable:
            return
        try:
            logged = self.log.extend(self._backlog + _losses(self._overflow, "log-unwritable"))
        except LogUnwritable:
            return
        self._backlog, self._overflow = [], 0
        self._unlogged.set(0)
        for event in logged:
            self._publish(event)
        while self._when_flushed:
            self._when_flushed.pop()()

    def _publish(self, event: Event) -> None:
        """Show an event that has been logged to the metrics and the drift detector."""
        if isinstance(event, EventsLost):
            self.events_lost += event.count
        self._observe(event)
        for alert in self._drift.observe(event):
            self.emit(alert)


def _may_be_lost(event: Event) -> bool:
    """A request that left is always kept. They are few, since no new one is let out meanwhile."""
    return isinstance(event, Summary) or (isinstance(event, DecisionEvent) and not event.flow)


def _losses(count: int, cause: str) -> list[Event]:
    return [EventsLost(count=count, cause=cause)] if count else []
