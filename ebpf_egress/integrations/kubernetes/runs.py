"""Keeps the journal in step with the daemon. Only `claim` and `withdraw` need the API server."""

import time
from datetime import datetime

from ebpf_egress.client import calls
from ebpf_egress.errors import EgressError, UnknownRun
from ebpf_egress.integrations.kubernetes import objects
from ebpf_egress.integrations.kubernetes.api import Api, Json
from ebpf_egress.integrations.kubernetes.journal import PodRun, PodRunJournal
from ebpf_egress.integrations.kubernetes.objects import RunProgress
from ebpf_egress.model.events import RunEnded
from ebpf_egress.model.status import Labels, RunStatus


class RunTracker:
    def __init__(self, api: Api, journal: PodRunJournal) -> None:
        self._api, self._journal = api, journal

    def claim(self, run: Json, container: str, order: int) -> PodRun:
        """Create a run's object. That comes before the run starts, so other nodes never miss a run."""
        name = run["metadata"]["name"]
        with self._journal.changing:
            known = self._journal.get(name)
            if known and (known.started or not objects.same_claim(known.run, run)):
                raise EgressError(f"the run id {name} is used already")
            entry = self._journal.put(PodRun(name, run, container, order, time.time()))
        if not self._api.create(objects.runs_path(entry.namespace), run):
            holder = self._api.get(objects.path_of(run))
            if not holder or not objects.same_claim(holder, run) or "status" in holder:
                self._journal.drop(entry)
                raise EgressError(f"the run id {name} is used already")
        return entry

    def withdraw(self, entry: PodRun) -> None:
        """Delete a run's object, unless another pod has won that name, and forget the run."""
        path = objects.path_of(entry.run)
        if (holder := self._api.get(path)) and objects.same_claim(holder, entry.run):
            self._api.delete(path, holder["metadata"]["uid"])
        self._journal.drop(entry)

    def note(self, status: RunStatus) -> None:
        """Record a run's status, if it is the run of one of our pods."""
        progress, entry = objects.progress_of(status), self._journal.get(status["id"])
        if entry and "budget" in entry.run["spec"] and not progress.task:
            # Its end counts once it says what the task has left.
            progress = progress._replace(state="active")
        self._note(status["id"], status["sandbox"], progress, time.time())

    def note_end(self, event: RunEnded) -> None:
        """Record a run's end from the audit log, if it is the run of one of our pods."""
        ended_at = datetime.fromisoformat(event.ts).timestamp()
        self._note(event.run_id, event.sandbox, objects.progress_of(event), ended_at)

    def _note(self, run_id: str, sandbox: Labels | None, progress: RunProgress, now: float) -> None:
        pod_uid = (sandbox or {}).get("pod_uid")
        if not isinstance(pod_uid, str):
            return
        with self._journal.changing:
            entry = self._journal.get(run_id) or self._adopt(run_id, pod_uid)
            if not entry or entry.end or entry.pod_uid != pod_uid:
                return
            if progress.state != "active":
                self._journal.change(entry, started=True, end=objects.status_of(progress, now), ended_at=now)
            elif not entry.started:
                self._journal.change(entry, started=True)

    def refresh(self, run_id: str) -> RunStatus | None:
        """Note a run and its successors, and give the last one's status, or None if there is no such run."""
        try:
            status = calls.run_status(run_id)
        except UnknownRun:
            return None
        self.note(status)
        return self.refresh(status["successor"]) if status["successor"] else status

    def latest(self, pod_uid: str) -> PodRun | None:
        """Give a pod's last run, as it is now."""
        for entry in self._journal.entries():
            if entry.pod_uid == pod_uid:
                self.refresh(entry.id)
        return self._journal.latest(pod_uid)

    def _adopt(self, run_id: str, pod_uid: str) -> PodRun | None:
        """A run that we did not open was opened by `ebpf-egress reauthorize` on the node."""
        if not (earlier := self._journal.latest(pod_uid)):
            return None
        run = objects.successor(earlier.run, objects.name_for_id(run_id))
        return self._journal.put(PodRun(run_id, run, earlier.container, earlier.order + 1, time.time()))
