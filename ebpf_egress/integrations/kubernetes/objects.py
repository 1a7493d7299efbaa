"""EgressRun objects and Events, made from pods and from the daemon's statuses. Pure."""

import hashlib
import re
from datetime import UTC, datetime

from ebpf_egress import text
from ebpf_egress.integrations.kubernetes.api import Json
from ebpf_egress.integrations.kubernetes.pods import Pod

API_VERSION = "ebpf-egress.internal/v1alpha1"
NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
MAX_MESSAGE = 1000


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


def new_run(name: str, pod: Pod, node: str, parent: str | None) -> Json:
    metadata = {
        "name": name,
        "namespace": pod.namespace,
        "ownerReferences": [pod.run_owner] if pod.run_owner else [],
    }
    spec = {"node": node, "pod": {"name": pod.name, "uid": pod.uid}, "contract": pod.contract}
    spec |= {key: value for key, value in (("task", pod.task), ("parent", parent)) if value}
    return {"apiVersion": API_VERSION, "kind": "EgressRun", "metadata": metadata, "spec": spec}


def successor(earlier: Json, name: str) -> Json:
    """The run that follows `earlier`, an object of our own making, in the same pod."""
    parent = earlier["metadata"]["name"]
    return earlier | {
        "metadata": earlier["metadata"] | {"name": name},
        "spec": earlier["spec"] | {"parent": parent},
    }


def same_claim(one: Json, other: Json) -> bool:
    return all(one["spec"][key] == other["spec"][key] for key in ("node", "pod"))


def authorization(run: Json) -> Json | None:
    """A person's reauthorization of `run`, in the daemon's terms."""
    if not (given := run["spec"].get("reauthorize")):
        return None
    flags = {"maxBytes": "max_bytes", "maxDestinations": "max_destinations", "window": "window"}
    budget = {flag: given[field] for field, flag in flags.items() if field in given}
    return {"parent": run["metadata"]["name"], "by": given["by"], "ticket": given["ticket"], "budget": budget}


def reauthorize_command(namespace: str, name: str) -> str:
    patch = '{"spec":{"reauthorize":{"by":"WHO","ticket":"TICKET"}}}'
    return f"kubectl -n {namespace} patch egressrun {name} --type merge -p '{patch}'"


def status_of(status: Json, now: float) -> Json:
    """`status` is the daemon's status of a run, or its `run_ended` event."""
    dimensions = (("bytesOut", "bytes_out", text.size), ("destinations", "destinations", str))
    budget = {}
    for field, name, shown in (*dimensions, ("window", "window", text.duration)):
        used, limit = status["budget"][name]["used"], status["budget"][name]["limit"]
        budget[field] = {
            "used": round(used),
            "limit": None if limit is None else round(limit),
            "display": f"{shown(used)}/{'unlimited' if limit is None else shown(limit)}",
        }
    copied = {key: status.get(key) for key in ("state", "reason", "agent", "identity", "denials")}
    return copied | {"budget": budget, "updatedAt": _timestamp(now)}


def ending(run: Json, status: Json) -> tuple[str, str]:
    """The reason and message of the Event for a run's end."""
    namespace, name = run["metadata"]["namespace"], run["metadata"]["name"]
    state, budget = status["state"], status["budget"]
    cause = f" ({status['reason']})" if status["reason"] else ""
    message = (
        f"Run {name} is {state}{cause}: bytes out {budget['bytesOut']['display']}, "
        f"destinations {budget['destinations']['display']}, denials {status['denials']}."
    )
    if state != "completed":
        message += f" To go on: {reauthorize_command(namespace, name)}"
    return "Egress" + state.title().replace("_", ""), message


def event(namespace: str, pod: Json, node: str, key: str, reason: str, message: str, now: float) -> Json:
    """An Event on a pod. Its name comes from `key`, so that a repeated write adds nothing."""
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
