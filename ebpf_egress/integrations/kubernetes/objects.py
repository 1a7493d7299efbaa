"""Makes EgressRun objects and Events from pods and from the daemon's statuses. Nothing here does I/O."""

import hashlib
import re
from datetime import UTC, datetime
from typing import NamedTuple, NotRequired, TypedDict, cast

from ebpf_egress import text
from ebpf_egress.audit.describe.status import amount
from ebpf_egress.integrations.kubernetes.api import Json
from ebpf_egress.integrations.kubernetes.pods import Pod
from ebpf_egress.model.control import RemoteAuthorization
from ebpf_egress.model.dimensions import DIMENSIONS, NAMES, Unit
from ebpf_egress.model.events import RunEnded
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.status import BudgetUsage, RunStatus, State

API_VERSION = "ebpf-egress.internal/v1alpha1"
NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
MAX_MESSAGE = 1000


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


# An EgressRun shows each dimension that has a flag. The CRD must list the same fields.
BUDGET_FIELDS = {_camel_case(name): dimension for name, dimension in DIMENSIONS.items() if dimension.flag}
REAUTHORIZE_FIELDS = {_camel_case(d.flag): d.flag for d in DIMENSIONS.values() if d.flag}


class RunProgress(NamedTuple):
    """This is what an EgressRun shows of a run, taken from its status or from its `run_ended` event."""

    state: State
    reason: str | None
    agent: str
    identity: str | None
    denials: int
    budget: BudgetUsage
    task: str | None = None  # This is the snapshot of a task's budget.


class EgressRunUsage(TypedDict):
    used: int
    limit: int | None
    display: str


class EgressRunStatus(TypedDict):
    """This is the `status` of an EgressRun object."""

    state: State
    reason: str | None
    agent: str
    identity: str | None
    denials: int
    budget: dict[str, EgressRunUsage]  # The keys are those of BUDGET_FIELDS.
    updatedAt: str
    task: NotRequired[str]


def runs_path(namespace: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/egressruns"


def path_of(run: Json) -> str:
    return f"{runs_path(run['metadata']['namespace'])}/{run['metadata']['name']}"


def first_name(pod: Pod) -> str:
    return _name(pod.name, pod.uid)


def next_name(earlier: Json) -> str:
    """Every node derives the same name, so creating it lets only one of them use a reauthorization."""
    metadata = earlier["metadata"]
    return _name(
        re.sub(r"-[0-9a-f]{10}$", "", metadata["name"]), f"{metadata['namespace']}/{metadata['name']}"
    )


def name_for_id(run_id: str) -> str:
    """`ebpf-egress reauthorize --id` on the node takes ids that Kubernetes does not take as names."""
    return run_id if NAME.fullmatch(run_id) else _name(run_id, run_id)


def new_run(name: str, pod: Pod, node: str, parent: str | None, budget: str | None = None) -> Json:
    metadata = {
        "name": name,
        "namespace": pod.namespace,
        "ownerReferences": [pod.run_owner] if pod.run_owner else [],
    }
    spec = {"node": node, "pod": {"name": pod.name, "uid": pod.uid}, "contract": pod.contract}
    spec |= {
        key: value for key, value in (("task", pod.task), ("parent", parent), ("budget", budget)) if value
    }
    return {"apiVersion": API_VERSION, "kind": "EgressRun", "metadata": metadata, "spec": spec}


def successor(earlier: Json, name: str) -> Json:
    """Make the run that follows `earlier`, an object of our own making, in the same pod."""
    parent = earlier["metadata"]["name"]
    return earlier | {
        "metadata": earlier["metadata"] | {"name": name},
        "spec": earlier["spec"] | {"parent": parent},
    }


def same_claim(one: Json, other: Json) -> bool:
    return all(one["spec"][key] == other["spec"][key] for key in ("node", "pod"))


def authorization(run: Json) -> RemoteAuthorization | None:
    """Give a person's reauthorization of `run` in the daemon's terms, if there is one."""
    if not (given := run["spec"].get("reauthorize")):
        return None
    budget = {flag: given[field] for field, flag in REAUTHORIZE_FIELDS.items() if field in given}
    return RemoteAuthorization(
        by=given["by"],
        ticket=given["ticket"],
        parent=run["metadata"]["name"],
        budget=cast(PolicyFlags, budget),
    )


def reauthorize_command(namespace: str, name: str) -> str:
    patch = '{"spec":{"reauthorize":{"by":"WHO","ticket":"TICKET"}}}'
    return f"kubectl -n {namespace} patch egressrun {name} --type merge -p '{patch}'"


def progress_of(run: RunStatus | RunEnded) -> RunProgress:
    if isinstance(run, RunEnded):
        return RunProgress(
            run.state, run.reason, run.agent, run.identity or None, run.denials, run.budget, run.task_snapshot
        )
    return RunProgress(
        run["state"],
        run["reason"],
        run["agent"],
        run["identity"],
        run["denials"],
        run["budget"],
        run.get("task_snapshot"),
    )


def status_of(run: RunProgress, now: float) -> EgressRunStatus:
    budget: dict[str, EgressRunUsage] = {}
    for field, dimension in BUDGET_FIELDS.items():
        used, limit = run.budget[dimension.name]["used"], run.budget[dimension.name]["limit"]
        budget[field] = {
            "used": round(used),
            "limit": None if limit is None else round(limit),
            "display": f"{amount(dimension.name, used)}/{amount(dimension.name, limit)}",
        }
    status: EgressRunStatus = {
        "state": run.state,
        "reason": run.reason,
        "agent": run.agent,
        "identity": run.identity,
        "denials": run.denials,
        "budget": budget,
        "updatedAt": _timestamp(now),
    }
    return status | {"task": run.task} if run.task else status


def ending(run: Json, status: EgressRunStatus) -> tuple[str, str]:
    """Give the reason and message of the Event for a run's end."""
    namespace, name = run["metadata"]["namespace"], run["metadata"]["name"]
    state = status["state"]
    cause = f" ({status['reason']})" if status["reason"] else ""
    spent = ", ".join(
        f"{dimension.label} {status['budget'][field]['display']}"
        for field, dimension in BUDGET_FIELDS.items()
        if dimension.unit is not Unit.SECONDS and dimension is not NAMES
    )
    message = f"Run {name} is {state}{cause}: {spent}, denials {status['denials']}."
    if state != "completed":
        message += f" To go on: {reauthorize_command(namespace, name)}"
    return "Egress" + state.title().replace("_", ""), message


def event(namespace: str, pod: Json, node: str, key: str, reason: str, message: str, now: float) -> Json:
    """Make an Event on a pod. Its name comes from `key`, so that a repeated write adds nothing."""
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": _name(pod["name"], f"{pod['uid']}/{key}"), "namespace": namespace},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, **pod},
        "type": "Normal" if reason == "EgressCompleted" else "Warning",
        "reason": reason,
        "message": text.printable(message)[:MAX_MESSAGE],
        "source": {"component": "ebpf-egress", "host": node},
        "count": 1,
        "firstTimestamp": _timestamp(now),
        "lastTimestamp": _timestamp(now),
    }


def _name(stem: str, key: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", stem.lower())[:52].strip("-") or "run"
    return f"{stem}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"


def _timestamp(now: float) -> str:
    return datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
