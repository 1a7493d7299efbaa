"""Holds a task across the fleet: once one of its runs is exhausted, the next needs a reauthorization."""

from ebpf_egress.errors import EgressError
from ebpf_egress.integrations.kubernetes import objects
from ebpf_egress.integrations.kubernetes.api import Api, Json, selector
from ebpf_egress.integrations.kubernetes.pods import JOB_LABEL, UNFINISHED, Pod


def check_task(api: Api, pod: Pod) -> Json | None:
    """Refuse the pod, or give the reauthorized run that it is to succeed, if any."""
    if not pod.task:
        return None
    fields = selector({"spec.task": pod.task, "spec.contract": pod.contract}, "status.state!=completed")
    runs = api.list(objects.runs_path(pod.namespace), fieldSelector=fields)
    others = [run for run in runs if run["spec"]["pod"]["uid"] != pod.uid]
    _check_reported(api, pod, [run for run in others if state_of(run) == "active"])
    by_name = {run["metadata"]["name"]: run for run in runs}
    held = [run for run in others if _holds_task(run, by_name) and not _has_successor(api, run, pod)]
    for run in held:
        require_reauthorization(run)
    return held[0] if held else None


def require_reauthorization(run: Json) -> None:
    if not objects.authorization(run):
        namespace, name = run["metadata"]["namespace"], run["metadata"]["name"]
        raise EgressError(
            f"run {name} has ended, and a person must reauthorize it before this pod starts: "
            + objects.reauthorize_command(namespace, name)
        )


def _holds_task(run: Json, by_name: dict[str, Json]) -> bool:
    """A reauthorization that is revoked gives the hold back, however many of them there have been."""
    for _ in by_name:  # A chain of parents is no longer than this, unless somebody has made it a circle.
        if state_of(run) != "revoked" or run["spec"].get("parent") not in by_name:
            break
        run = by_name[run["spec"]["parent"]]
    return state_of(run) == "budget_exhausted"


def _check_reported(api: Api, pod: Pod, active: list[Json]) -> None:
    """A retry can outrun the news of an exhaustion: that node's agent may be down, or cut off."""
    if not active:
        return
    query = {"fieldSelector": UNFINISHED}
    if pod.job and pod.has_job_label and not pod.named_task:
        query["labelSelector"] = f"{JOB_LABEL}={pod.job['uid']}"
    pods = api.list(f"/api/v1/namespaces/{pod.namespace}/pods", metadata_only=True, **query)
    unfinished = {found["metadata"]["uid"] for found in pods}
    for run in active:
        node = run["spec"]["node"]
        if run["spec"]["pod"]["uid"] not in unfinished and api.get(
            f"/api/v1/nodes/{node}", metadata_only=True
        ):
            raise EgressError(
                f"node {node} has not yet reported how run {run['metadata']['name']} ended; "
                "if it never will, delete that Node or that EgressRun"
            )


def _has_successor(api: Api, run: Json, pod: Pod) -> bool:
    """A successor that this very pod claimed, and then failed to start, does not count."""
    fields = selector({"spec.parent": run["metadata"]["name"]})
    found = api.list(objects.runs_path(pod.namespace), fieldSelector=fields)
    return any(successor["spec"]["pod"]["uid"] != pod.uid for successor in found)


def state_of(run: Json) -> str:
    return str(run.get("status", {}).get("state", "active"))
