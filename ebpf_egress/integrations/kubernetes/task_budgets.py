"""Passes a task's budget from node to node, so that only one node at a time holds its ledger.

Each run of the task ends with a snapshot of the budget in its EgressRun. A pod starts from the latest
snapshot, and only while no other node has a run of the task whose end is unreported.
"""

import hashlib
import time
from typing import NamedTuple

import msgspec

from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.integrations.annotations import PREFIX
from ebpf_egress.integrations.kubernetes import objects, tasks
from ebpf_egress.integrations.kubernetes.api import Api, Json, selector
from ebpf_egress.integrations.kubernetes.journal import PodRunJournal
from ebpf_egress.integrations.kubernetes.pods import Pod
from ebpf_egress.model.tasks import ClusterTask, TaskSnapshot
from ebpf_egress.policy.effective import Policy


class Turn(NamedTuple):
    """This says what a pod's run starts from."""

    task: ClusterTask
    reauthorized: Json | None = None  # A person has started the task again, on this run.


def budget_key(pod: Pod, policy: Policy) -> str:
    """Name the budget of a pod's task within its namespace."""
    if not pod.task:
        raise InvalidInput(
            f'this budget is per task, so the pod needs a Job, "{PREFIX}task" or "{PREFIX}within"'
        )
    return hashlib.sha256(msgspec.json.encode([policy.agent, policy.identity, pod.task])).hexdigest()[:32]


def next_turn(api: Api, journal: PodRunJournal, node: str, pod: Pod, key: str) -> Turn:
    """Give what the pod may start from, or refuse it. Two nodes may both get an answer, so ask again once the
    pod's run is claimed: then at least one of them sees the other.
    """
    runs = [run for run in _runs_of(api, pod.namespace, key) if not _is_own_claim(run, pod, journal)]
    unfinished = [run for run in runs if tasks.state_of(run) == "active"]
    for run in unfinished:
        name, entry = run["metadata"]["name"], journal.get(run["metadata"]["name"])
        if run["spec"]["node"] != node or not (entry and entry.started):
            raise EgressError(
                f"run {name} on node {run['spec']['node']} has this task's budget; "
                "this pod waits until that node reports the run's end"
            )
    if unfinished:
        return Turn(ClusterTask(continues=True))
    succeeded = {run["spec"].get("parent") for run in runs}
    last = [run for run in runs if run["metadata"]["name"] not in succeeded]
    latest = max(filter(_snapshot, runs), key=_order, default=None)
    snapshot, text = latest and _snapshot(latest), latest and latest["status"]["task"]
    if uncounted := [run for run in last if not _snapshot(run)]:
        held = uncounted
    elif latest and snapshot and snapshot.is_held(time.time()):
        held = [latest, *(run for run in last if _order(run)[0] == snapshot.turn)]
    else:
        return Turn(ClusterTask(text or None))
    given = next((run for run in held if run in last and objects.authorization(run)), None)
    tasks.require_reauthorization(given or held[0])
    return Turn(ClusterTask(text or None), given or held[0])


def is_superseded(api: Api, run: Json) -> bool:
    """Say whether a later run of the task has reported, so that this one's object is no longer needed."""
    runs = _runs_of(api, run["metadata"]["namespace"], run["spec"]["budget"])
    own = next((other for other in runs if other["metadata"]["name"] == run["metadata"]["name"]), None)
    return own is None or (bool(_snapshot(own)) and any(_order(other)[0] > _order(own)[0] for other in runs))


def _runs_of(api: Api, namespace: str, key: str) -> list[Json]:
    return api.list(objects.runs_path(namespace), fieldSelector=selector({"spec.budget": key}))


def _is_own_claim(run: Json, pod: Pod, journal: PodRunJournal) -> bool:
    entry = journal.get(run["metadata"]["name"])
    return (
        run["spec"]["pod"]["uid"] == pod.uid
        and "status" not in run
        and entry is not None
        and not entry.started
    )


def _snapshot(run: Json) -> TaskSnapshot | None:
    try:
        return msgspec.json.decode(run.get("status", {}).get("task", ""), type=TaskSnapshot)
    except msgspec.DecodeError:
        return None


def _order(run: Json) -> tuple[int, float]:
    snapshot = _snapshot(run)
    return (snapshot.turn, snapshot.at) if snapshot else (0, 0)
