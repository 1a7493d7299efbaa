"""Carries a person's `kubectl patch` to a pod that is still there, closed or frozen."""

import time

from ebpf_egress.client import calls
from ebpf_egress.errors import InvalidInput
from ebpf_egress.integrations.kubernetes import objects
from ebpf_egress.integrations.kubernetes.api import Api
from ebpf_egress.integrations.kubernetes.journal import PodRun, PodRunJournal
from ebpf_egress.integrations.kubernetes.runs import RunTracker
from ebpf_egress.model.control import RemoteAuthorization


class Reauthorizer:
    """Each pass polls one run. A watch would have the API server weigh every write against every node."""

    def __init__(self, api: Api, journal: PodRunJournal, runs: RunTracker) -> None:
        self._api, self._journal, self._runs = api, journal, runs
        self._polled: dict[str, float] = {}
        self._settled: set[str] = set()  # These runs have lost their sandbox, or have a successor.
        # For each run, this is the generation of the object whose reauthorization was invalid.
        self._rejected: dict[str, int] = {}

    def poll(self) -> None:
        ended = {e.id: e for e in self._journal.entries() if e.end and e.end["state"] != "completed"}
        self._settled &= ended.keys()
        self._rejected = {run: generation for run, generation in self._rejected.items() if run in ended}
        self._polled = {run: self._polled.get(run, 0) for run in ended.keys() - self._settled}
        for run_id in sorted(self._polled, key=self._polled.__getitem__):
            entry, status = ended[run_id], self._runs.refresh(run_id)
            if not status or status["id"] != run_id or not status["attached"]:
                self._settled.add(run_id)
                continue
            self._polled[run_id] = time.monotonic()
            run = self._api.get(objects.path_of(entry.run))
            authorization = objects.authorization(run) if run else None
            if run and authorization and run["metadata"]["generation"] != self._rejected.get(run_id):
                discard = run["spec"]["reauthorize"].get("discard", False)
                self._reopen(entry, authorization, discard, run["metadata"]["generation"])
            return

    def _reopen(
        self, entry: PodRun, authorization: RemoteAuthorization, discard: bool, generation: int
    ) -> None:
        name = objects.next_name(entry.run)
        with self._journal.holding(entry.pod_uid):
            holder = self._api.get(f"{objects.runs_path(entry.namespace)}/{name}")
            if holder and not objects.same_claim(holder, entry.run):
                self._settled.add(entry.id)  # Another pod of the task has used the reauthorization.
                return
            claim = self._runs.claim(objects.successor(entry.run, name), entry.container, entry.order + 1)
            by, ticket, limits = (
                authorization.by or "",
                authorization.ticket or "",
                authorization.budget or {},
            )
            try:
                self._runs.note(
                    calls.reauthorize(entry.id, {**limits, "id": name}, by=by, ticket=ticket, discard=discard)
                )
            except InvalidInput as error:
                self._runs.withdraw(claim)
                self._warn(entry, f"Cannot reauthorize run {entry.id}: {error}", generation)
                self._rejected[entry.id] = generation

    def _warn(self, entry: PodRun, message: str, generation: int) -> None:
        spec, key = entry.run["spec"], f"{entry.id}/{generation}"
        event = objects.event(
            entry.namespace, spec["pod"], spec["node"], key, "EgressNotReauthorized", message, time.time()
        )
        self._api.create(f"/api/v1/namespaces/{entry.namespace}/events", event)
