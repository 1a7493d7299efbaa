"""Shows a pod's held denials on its EgressRun, and carries a person's `kubectl patch` back to the daemon."""

import json
import time

from ebpf_egress.client import calls
from ebpf_egress.errors import EgressError
from ebpf_egress.integrations.kubernetes import objects
from ebpf_egress.integrations.kubernetes.api import Api, Json
from ebpf_egress.integrations.kubernetes.journal import PodRun, PodRunJournal
from ebpf_egress.model.status import PendingDenial

POLLED_PER_PASS = 4


def approve_command(namespace: str) -> str:
    """Give what a notification tells a person to type, with {run} and {id} left for the daemon."""
    patch = '{"spec":{"decisions":{"{id}":{"decision":"approve","by":"WHO","ticket":"TICKET"}}}}'
    return f"kubectl -n {namespace} patch egressrun {{run}} --type merge -p '{patch}'"


class Approvals:
    """Only a run that has a hold costs the API server anything.

    A decision is carried out once. Which ones have been is kept in the object's status, so that an old
    `once` is not given again when a like request is held again.
    """

    def __init__(self, api: Api, journal: PodRunJournal) -> None:
        self._api, self._journal = api, journal
        self._polled: dict[str, float] = {}  # These runs' objects show a hold.

    def poll(self) -> None:
        held: dict[str, list[PendingDenial]] = {run: [] for run in self._polled}
        for denial in calls.pending():
            if self._journal.get(denial["run_id"]):
                held.setdefault(denial["run_id"], []).append(denial)
        for run_id in sorted(held, key=lambda run: self._polled.get(run, 0))[:POLLED_PER_PASS]:
            self._polled[run_id] = time.monotonic()
            entry = self._journal.get(run_id)
            if not entry or not self._settle(entry, held[run_id]):
                del self._polled[run_id]

    def _settle(self, entry: PodRun, held: list[PendingDenial]) -> bool:
        """Say whether the run may still have a hold."""
        path = objects.path_of(entry.run)
        if not (run := self._api.get(path)):
            return False
        status, decisions = run.get("status", {}), run["spec"].get("decisions", {})
        stated = {id_: json.dumps(decision, sort_keys=True) for id_, decision in decisions.items()}
        new = {id_: text for id_, text in stated.items() if status.get("decided", {}).get(id_) != text}
        shown = [_shown(denial) for denial in held]
        if new or shown != status.get("pending", []):
            # This is written first, so that a crash loses a decision and never repeats one.
            self._api.patch(f"{path}/status", {"status": {"pending": shown or None, "decided": new}})
        for denial_id in new:
            self._decide(entry, denial_id, decisions[denial_id], run["metadata"]["generation"])
        return bool(held)

    def _decide(self, entry: PodRun, denial_id: str, given: Json, generation: int) -> None:
        by, ticket = given["by"], given.get("ticket")
        try:
            # Whoever may patch this object must not decide for a run in another namespace.
            own = [row.get("id") for row in calls.run_status(entry.id)["denied"]]
            if denial_id not in (*own, *(denial["id"] for denial in calls.pending(entry.id))):
                raise EgressError(f"run {entry.id} has no such denial")
            if given["decision"] == "approve":
                once, duration = given.get("once", False), given.get("for")
                calls.approve(denial_id, by=by, ticket=ticket or "", once=once, duration=duration)
            else:
                calls.reject(denial_id, by=by, ticket=ticket)
        except EgressError as error:
            spec, message = entry.run["spec"], f"Cannot {given['decision']} {denial_id}: {error}"
            key = f"{entry.id}/{denial_id}/{generation}"
            event = objects.event(
                entry.namespace, spec["pod"], spec["node"], key, "EgressNotDecided", message, time.time()
            )
            self._api.create(f"/api/v1/namespaces/{entry.namespace}/events", event)


def _shown(denial: PendingDenial) -> Json:
    return {
        "id": denial["id"],
        "request": f"{denial['method'] or 'connect'} {denial['rule']['destination']}",
        "rule": json.dumps(denial["rule"]),
        "expiresAt": denial["expires_at"],
    }
