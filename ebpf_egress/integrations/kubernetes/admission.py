"""Starting and ending a pod's run, as the runtime sets up and tears down its network."""

import time
from dataclasses import dataclass, replace
from urllib.parse import quote

from ebpf_egress.client.transport import call
from ebpf_egress.config.files import read_sources
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.integrations import annotations
from ebpf_egress.integrations.kubernetes import objects, sandboxes, tasks
from ebpf_egress.integrations.kubernetes.api import Api, Json
from ebpf_egress.integrations.kubernetes.cni import Request
from ebpf_egress.integrations.kubernetes.journal import Entry, Journal
from ebpf_egress.integrations.kubernetes.pods import Pod, check_namespace
from ebpf_egress.integrations.kubernetes.runs import Runs
from ebpf_egress.policy.effective import Budget
from ebpf_egress.policy.load.assemble import assemble, budget_from


@dataclass(frozen=True)
class Admission:
    api: Api
    journal: Journal
    runs: Runs
    node: str
    contracts_dir: str
    pods_dir: str
    cgroup_root: str

    def handle(self, request: Request) -> None:
        with self.journal.holding(request.pod_uid):
            earlier = self.runs.latest(request.pod_uid)
            is_current = bool(earlier and earlier.container == request.container)
            if earlier and not earlier.end and is_current == (request.command == "DEL"):
                # This sandbox is going, or a new one has taken its place with no DEL in between.
                call("finish", run=earlier.id)
                earlier = self.runs.latest(request.pod_uid)
            if request.command == "ADD" and not (earlier and not earlier.end and is_current):
                self._add(request, earlier)

    def _add(self, request: Request, earlier: Entry | None) -> None:
        pod = self._pod(request)
        if not annotations.opts_in(pod.annotations):
            return
        flags = annotations.attach_flags(pod.annotations, self.contracts_dir)
        flags.pop("task", None)  # the cluster keeps tasks; the daemon's own record would never be cleared
        namespace = self.api.get(f"/api/v1/namespaces/{pod.namespace}", metadata_only=True)
        check_namespace(pod, namespace["metadata"].get("annotations", {}) if namespace else {})
        budget = assemble(flags, read_sources, time.time()).budget

        parent = None
        if earlier and earlier.end and _may_continue(earlier.end):
            flags |= _remainder(earlier.end, budget)
        else:
            parent = self._reauthorized(earlier) if earlier else tasks.clearance(self.api, pod)
        authorization = objects.authorization(parent) if parent else None
        if authorization:
            budget_from(budget, authorization["budget"])  # a bad limit must not use up the reauthorization
        before = parent or (earlier.run if earlier else None)
        name = objects.next_name(before) if before else flags.get("id", objects.first_name(pod))
        if not objects.NAME.fullmatch(name):
            raise InvalidInput(
                f'the run id "{name}" must be at most 63 lower-case letters, digits and hyphens'
            )

        interface = sandboxes.host_interface(request.interfaces)
        only_isolates = flags.get("on_terminal", "isolate") == "isolate"
        processes = None if only_isolates else sandboxes.cgroup_of(pod, self.cgroup_root)
        sandboxes.share_trust(pod, self.pods_dir, call("trust"), name)
        run = objects.new_run(name, pod, self.node, parent["metadata"]["name"] if parent else None)
        self.runs.claim(run, request.container, earlier.order + 1 if earlier else 0)
        status = call(
            "attach",
            flags=flags | {"id": name},
            interface=interface,
            processes=processes,
            sandbox={"namespace": pod.namespace, "pod": pod.name, "pod_uid": pod.uid},
            reauthorize_command=objects.reauthorize_command(pod.namespace, "{run}"),
            authorization=authorization,
        )
        self.runs.note(name, status)

    def _pod(self, request: Request) -> Pod:
        path = f"/api/v1/namespaces/{quote(request.namespace, '')}/pods/{quote(request.pod, '')}"
        if not (found := self.api.get(path, metadata_only=True)):
            raise EgressError(f"the API server has no pod {request.namespace}/{request.pod}")
        pod = Pod.from_metadata(found["metadata"])
        if request.annotations is not None:
            pod = replace(pod, annotations=request.annotations)
        if pod.uid != request.pod_uid and annotations.opts_in(pod.annotations):
            raise EgressError(f"pod {pod.namespace}/{pod.name} has been replaced, or is a static pod")
        return pod

    def _reauthorized(self, earlier: Entry) -> Json:
        if not (run := self.api.get(objects.path_of(earlier.run))):
            raise EgressError(
                f"this pod's run {earlier.id} has ended, and its EgressRun is gone; delete the pod"
            )
        tasks.require_reauthorization(run)
        return run


def _may_continue(end: Json) -> bool:
    return bool(end["state"] == "completed" or end["reason"] == "interrupted")


def _remainder(end: Json, budget: Budget) -> Json:
    """A pod's new sandbox, as after a reboot, gets only what its last one left."""
    dimensions = {
        "bytesOut": ("max_bytes", budget.bytes_out),
        "destinations": ("max_destinations", budget.destinations),
        "window": ("window", budget.window),
    }
    flags = {}
    for field, (flag, ceiling) in dimensions.items():
        used, limit = end["budget"][field]["used"], end["budget"][field]["limit"]
        if limit is not None:
            left = max(limit - used, 1 if field == "window" else 0)
            flags[flag] = left if ceiling is None else min(left, int(ceiling))
    return flags
