"""The way from a run to the audit log, and from there to whoever must be told."""

import time
from collections.abc import Callable, Sequence

from ebpf_egress.audit.analysis.drift import Drift
from ebpf_egress.audit.log import records
from ebpf_egress.audit.log.writer import AuditLog, LogUnwritable
from ebpf_egress.audit.notify.notices import notification
from ebpf_egress.audit.notify.outbox import Outbox
from ebpf_egress.kernel.events import Unlogged
from ebpf_egress.runs.records import Json

BACKLOG = 10_000
_EXPENDABLE = ("decision", "summary")


class Journal:
    """While the log cannot be written, events wait here. Past the limit, decisions are counted as lost."""

    def __init__(
        self,
        log: AuditLog,
        folder: str,
        node: str,
        outbox: Outbox,
        drift: Drift,
        observe: Callable[[Json], None],
        unlogged: Unlogged,
    ) -> None:
        self.log, self.folder, self.outbox = log, folder, outbox
        self.events_lost = 0
        self._node, self._drift, self._observe = node, drift, observe
        self._backlog: list[Json] = []
        self._overflow = 0
        self._when_flushed: list[Callable[[], None]] = []
        self._unlogged = unlogged
        if lost := unlogged.get():
            self._backlog.append({"event": "events_lost", "count": lost, "cause": "daemon-stopped"})
            self._flush()

    @property
    def writable(self) -> bool:
        return self.log.writable and not self._backlog

    def require(self, event: Json) -> None:
        """Log something that must not go ahead unlogged. Raises LogUnwritable."""
        self._flush()
        self._spread(self.log.append(event))

    def emit(self, event: Json) -> None:
        """Log something that has happened. A notification of it does not wait for the log."""
        self.tell(self._write([event])[0])

    def emit_decisions(self, events: Sequence[Json]) -> None:
        self._write(events)

    def emit_end(self, event: Json, command: str | None, done: Callable[[], None]) -> None:
        """`command` is how to reauthorize the run, if not by our CLI. `done` is called once it is logged."""
        self.tell(self._write([event])[0], command)
        if self._backlog:
            self._when_flushed.append(done)
        else:
            done()

    def tell(self, record: Json, command: str | None = None) -> None:
        payload = notification(self.folder, record)
        if payload and command:
            payload["text"] = payload["text"].replace(payload["reauthorize"], command)
            payload["reauthorize"] = command
        if payload:
            self.outbox.put(payload)

    def maintain(self) -> None:
        self.log.maintain()
        self._flush()

    def save(self) -> None:
        self._drift.save()

    def _write(self, events: Sequence[Json]) -> list[Json]:
        """The events as they were recorded, or as they now wait."""
        try:
            if self._backlog:
                raise LogUnwritable
            done = self.log.extend(events)
        except LogUnwritable:
            stamp = {"ts": records.timestamp(time.time()), "node": self._node}
            done = [stamp | event for event in events]
            for event in done:
                if len(self._backlog) >= BACKLOG and event["event"] in _EXPENDABLE:
                    self._overflow += 1
                else:
                    self._backlog.append(event)
            self._unlogged.set(self._unlogged.get() + len(done))
            return done
        for record in done:
            self._spread(record)
        return done

    def _flush(self) -> None:
        if not self._backlog or not self.log.writable:
            return
        lost = [{"event": "events_lost", "count": self._overflow, "cause": "log-unwritable"}]
        try:
            done = self.log.extend(self._backlog + lost[: self._overflow])
        except LogUnwritable:
            return
        self._backlog, self._overflow = [], 0
        self._unlogged.set(0)
        for record in done:
            self._spread(record)
        while self._when_flushed:
            self._when_flushed.pop()()

    def _spread(self, record: Json) -> None:
        if record["event"] == "events_lost":
            self.events_lost += record["count"]
        self._observe(record)
        for alert in self._drift.observe(record):
            self.emit(alert)
