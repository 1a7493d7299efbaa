"""Keeps the journal in step with the daemon. Only `claim` and `withdraw` need the API server."""

import time
from datetime import datetime

from ebpf_egress.client.transport import call
from ebpf_egress.errors import EgressError, UnknownRun
from ebpf_egress.integrations.kubernetes import objects
from ebpf_egress.integrations.kubernetes.api import Api, Json
from ebpf_egress.integrations.kubernetes.journal import Entry, Journal


class Runs:
    def __init__(self, api: Api, journal: Journal) -> None:
        self._api, self._journal = api, journal

    def claim(self, run: Json, container: str, order: int) -> Entry:
        """Create a run's object. That comes before the run starts, so other nodes never miss a run."""
        name = run["metadata"]["name"]
        with self._journal.changing:
            known = self._journal.get(name)
            if known and (known.started or not objects.same_claim(known.run, run)):
                raise EgressError(f"the run id {name} is used already")
            entry = self._journal.put(Entry(name, run, container, order, time.time()))
        if not self._api.create(objects.runs_path(entry.namespace), run):
            holder = self._api.get(objects.path_of(run))
            if not holder or not objects.same_claim(holder, run) or "status" in holder:
                self._journal.drop(entry)
                raise EgressError(f"the run id {name} is used already")
        return entry

    def withdraw(self, entry: Entry) -> None:
        """Delete a run's object, unless another pod has won that name, and forget the run."""
        path = objects.path_of(entry.run)
        if (holder := self._api.get(path)) and objects.same_claim(holder, entry.run):
            self._api.delete(path, holder["metadata"]["uid"])
        self._journal.drop(entry)

    def note(self, run_id: str, status: Json) -> Entry | None:
        """Record a status or a `run_ended` event, if it is of one of our pods."""
        pod_uid = (status.get("sandbox") or {}).get("pod_uid")
        if not pod_uid:
            return None
        with self._journal.changing:
            entry = self._journal.get(run_id) or self._adopt(run_id, pod_uid)
            if not entry or entry.end or entry.pod_uid != pod_uid:
                return entry
            if status["state"] == "active":
                return entry if entry.started else self._journal.change(entry, started=True)
            now = datetime.fromisoformat(status["ts"]).timestamp() if "ts" in status else time.time()
            return self._journal.change(entry, started=True, end=objects.status_of(status, now), ended_at=now)

    def refresh(self, run_id: str) -> Json | None:
        """Note a run and its successors, and give the last one's status. None if there is no such run."""
        try:
            status: Json = call("status", run=run_id)["runs"][0]
        except UnknownRun:
            return None
        self.note(run_id, status)
        return self.refresh(status["successor"]) if status.get("successor") else status

    def latest(self, pod_uid: str) -> Entry | None:
        """A pod's last run, as it is now."""
        for entry in self._journal.entries():
            if entry.pod_uid == pod_uid:
                self.refresh(entry.id)
        return self._journal.latest(pod_uid)

    def _adopt(self, run_id: str, pod_uid: str) -> Entry | None:
        """A run that we did not open was opened by `ebpf-egress reauthorize` on the node."""
        if not (earlier := self._journal.latest(pod_uid)):
            return None
        run = objects.successor(earlier.run, objects.name_for_id(run_id))
        return self._journal.put(Entry(run_id, run, earlier.container, earlier.order + 1, time.time()))
