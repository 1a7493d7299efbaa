"""Tells the API server how runs stand. Ends go through the journal, so an outage only delays them."""

import logging
import time

from ebpf_egress.audit.log import query
from ebpf_egress.client import calls
from ebpf_egress.integrations.kubernetes import objects
from ebpf_egress.integrations.kubernetes.api import Api, ApiRefusal
from ebpf_egress.integrations.kubernetes.journal import PodRun, PodRunJournal
from ebpf_egress.integrations.kubernetes.objects import EgressRunStatus
from ebpf_egress.integrations.kubernetes.runs import RunTracker
from ebpf_egress.model.dimensions import Unit
from ebpf_egress.model.events import RunEnded
from ebpf_egress.model.status import RunStatus

CHANGES_PER_PASS = 5  # A pass takes half a second at least.
PASSES_PER_RUN = 6  # This many passes of `report_use` separate two writes for one run.
RETRY_SECONDS = 30
CLAIM_SECONDS = 60

log = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self, api: Api, journal: PodRunJournal, runs: RunTracker, audit_dir: str, use_interval: float
    ) -> None:
        self._api, self._journal, self._runs = api, journal, runs
        self._audit_dir, self._use_interval = audit_dir, use_interval
        # For each active run, this has when its use was last written, and what that use was.
        self._written: dict[str, tuple[float, object]] = {}
        self._refused: dict[str, float] = {}

    def collect_ends(self) -> None:
        """Note the ends in the audit log. This needs neither the daemon nor the API server."""
        seq = self._journal.cursor
        for event in query.events(self._audit_dir, event="run_ended", after_seq=seq):
            if isinstance(event, RunEnded):
                self._runs.note_end(event)
            seq = event.seq
        if seq != self._journal.cursor:
            self._journal.advance(seq)

    def report_changes(self) -> None:
        """Write the ends and then the starts that are owed, exhaustions first."""
        now = time.monotonic()
        self._refused = {run: at for run, at in self._refused.items() if now - at < RETRY_SECONDS}
        owed = [entry for entry in self._journal.entries() if self._is_owed(entry)]
        owed.sort(key=lambda e: (not e.end, bool(e.end and e.end["state"] == "completed"), e.ended_at))
        for entry in owed[:CHANGES_PER_PASS]:
            try:
                if entry.end:
                    self._report_end(entry, entry.end)
                else:
                    self._report_active(entry, calls.run_status(entry.id))
            except ApiRefusal as refusal:
                if refusal.namespace_gone and entry.end:
                    self._journal.change(entry, reported=True)
                else:
                    # A quota or a policy in one namespace must not hold up the others.
                    self._refused[entry.id] = now
                    log.warning("cannot report run %s yet: %s", entry.id, refusal)

    def report_use(self) -> None:
        """Write at most one active run's use: the stalest of those that have changed."""
        active = {
            status["id"]: status for status in calls.node_status()["runs"] if status["state"] == "active"
        }
        for status in active.values():
            self._runs.note(status)
        for entry in self._journal.entries():
            if not entry.end and entry.id not in active:
                self._account_for(entry)
        self._written = {run: written for run, written in self._written.items() if run in active}
        due = time.monotonic() - PASSES_PER_RUN * self._use_interval
        changed = [
            (at, run) for run, (at, use) in self._written.items() if at <= due and use != _use(active[run])
        ]
        if changed and (stalest := self._journal.get(min(changed)[1])) and not stalest.end:
            self._written[stalest.id] = time.monotonic(), None  # A refusal must not starve the rest.
            self._report_active(stalest, active[stalest.id])

    def _is_owed(self, entry: PodRun) -> bool:
        if entry.id in self._refused or not entry.started:
            return False
        return not entry.reported if entry.end else entry.id not in self._written

    def _report_active(self, entry: PodRun, status: RunStatus) -> None:
        if status["state"] != "active":
            self._runs.note(status)
            return
        self._write(entry, objects.status_of(objects.progress_of(status), time.time()))
        self._written[entry.id] = time.monotonic(), _use(status)

    def _report_end(self, entry: PodRun, end: EgressRunStatus) -> None:
        self._write(entry, end)
        spec, (reason, message) = entry.run["spec"], objects.ending(entry.run, end)
        event = objects.event(
            entry.namespace, spec["pod"], spec["node"], entry.id, reason, message, entry.ended_at
        )
        self._api.create(f"/api/v1/namespaces/{entry.namespace}/events", event)
        self._journal.change(entry, reported=True)

    def _write(self, entry: PodRun, status: EgressRunStatus) -> None:
        """An object that was deleted under its run is made again, or deleting it would hide an exhaustion."""
        path, body = f"{objects.path_of(entry.run)}/status", {"status": status}
        if not self._api.patch(path, body) and (
            status["state"] != "completed" or entry.run["spec"].keys() & {"parent", "budget"}
        ):
            self._api.create(objects.runs_path(entry.namespace), entry.run)
            self._api.patch(path, body)

    def _account_for(self, entry: PodRun) -> None:
        """Settle a run whose end missed the audit log, or that was claimed and never started."""
        if time.time() - entry.made_at < CLAIM_SECONDS and not entry.started:
            return
        with self._journal.holding(entry.pod_uid):
            if self._journal.get(entry.id) is entry and not self._runs.refresh(entry.id):
                self._runs.withdraw(entry)


def _use(status: RunStatus) -> object:
    """Give the figures whose change is worth a write. The time that has passed is not one of them."""
    spent = [status["budget"][d.name] for d in objects.BUDGET_FIELDS.values() if d.unit is not Unit.SECONDS]
    return spent, status["denials"]
