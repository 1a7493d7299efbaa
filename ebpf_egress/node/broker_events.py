"""Logs the events of the broker's workers, and those that a worker which died left on record."""

from collections.abc import Sequence

from ebpf_egress.audit import in_flight
from ebpf_egress.audit.journal import Journal
from ebpf_egress.model.events import BrokerEvent, DecisionEvent, EventsLost
from ebpf_egress.runs.decisions import true_destination
from ebpf_egress.runs.table import RunTable


def log_left_requests(folder: str, runs: RunTable, journal: Journal) -> None:
    """Log the requests that may have left through a dead worker. While the log is unwritable, they wait."""

    def log(events: Sequence[BrokerEvent], unreadable: int) -> bool:
        for event in events:
            if run := runs.get(event.run_id):
                run.own(event).destination = true_destination(run, event.destination)
                if isinstance(event, DecisionEvent):
                    run.credential_use.count(event)
        if events:
            journal.emit_decisions(events)
        if unreadable:
            journal.emit(EventsLost(count=unreadable, cause="record-damaged"))
        return journal.writable

    if journal.writable:
        in_flight.recover(folder, journal.folder, log)
