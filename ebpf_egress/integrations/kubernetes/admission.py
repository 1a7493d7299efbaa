"""Starts and ends a pod's run, when its gate or the CNI plugin asks."""

import time
from dataclasses import dataclass, replace
from typing import cast

from ebpf_egress.client import calls
from ebpf_egress.config.files import read_sources
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.integrations import annotations
from ebpf_egress.integrations.kubernetes import datapaths, objects, sandboxes, task_budgets, tasks
from ebpf_egress.integrations.kubernetes.api import Api, Json
from ebpf_egress.integrations.kubernetes.approvals import approve_command
from ebpf_egress.integrations.kubernetes.cluster import Cluster
from ebpf_egress.integrations.kubernetes.cni import CniRequest
from ebpf_egress.integrations.kubernetes.journal import PodRun, PodRunJournal
from ebpf_egress.integrations.kubernetes.objects import EgressRunStatus
from ebpf_egress.integrations.kubernetes.pods import Pod, check_namespace
from ebpf_egress.integrations.kubernetes.runs import RunTracker
from ebpf_egress.integrations.kubernetes.sandboxes import SandboxRequest
from ebpf_egress.integrations.placeholders import with_placeholders
from ebpf_egress.model.dimensions import Unit
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.replies import NetworkReply
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.assemble import assemble, budget_from
from ebpf_egress.policy.rules import Budget


@dataclass(frozen=True)
class Admission:
    api: Api
    journal: PodRunJournal
    runs: RunTracker
    cluster: Cluster
    node: str
    contracts_dir: str
    pods_dir: str
    cgroup_root: str

    def handle(self, call: CniRequest) -> None:
        command, request = call
        with self.journal.holding(request.pod_uid):
            earlier = self.runs.latest(request.pod_uid)
            is_current = bool(earlier and earlier.container == request.container)
            if is_current == (command == "DEL"):
                # This sandbox is going, or a new one has taken its place with no DEL in between.
                earlier = self._finish(earlier)
            if command == "ADD" and not (earlier and not earlier.end and is_current):
                pod = self._pod(request)
                if annotations.opts_in(pod.annotations):
                    self._add(request, pod, earlier, None)

    def admit_gate(self, request: SandboxRequest) -> None:
        """Return only if the gate's sandbox is enforced, or its pod has no contract."""
        pod = self._pod(request)
        if not annotations.opts_in(pod.annotations):
            return
        with self.journal.holding(request.pod_uid):
            network, earlier = calls.network(request.pid), self.runs.latest(request.pod_uid)
            # The plugin may have been here first, and the kubelet may run a gate again in the same sandbox.
            if not (earlier and earlier.id == network["run"]):
                self._add(request, pod, self._finish(earlier), network)

    def _finish(self, earlier: PodRun | None) -> PodRun | None:
        if not earlier or earlier.end:
            return earlier
        calls.finish(earlier.id)
        return self.runs.latest(earlier.pod_uid)

    def _add(
        self, request: SandboxRequest, pod: Pod, earlier: PodRun | None, network: NetworkReply | None
    ) -> None:
        """Only a gate gives `network`. The plugin's role has no right to read the CNI's configuration."""
        flags = annotations.attach_flags(pod.annotations, self.contracts_dir)
        if annotations.CONTRACT not in pod.annotations:
            raise InvalidInput(
                f'a pod names its contract with "{annotations.CONTRACT}", even within another run'
            )
        flags.pop("task", None)  # The cluster keeps tasks. The daemon's own record would never be cleared.
        namespace = self.api.get(f"/api/v1/namespaces/{pod.namespace}", metadata_only=True)
        check_namespace(pod, namespace["metadata"].get("annotations", {}) if namespace else {})
        policy = assemble(flags, read_sources, time.time())
        if network is None:
            calls.network(request.pid)  # This refuses a layout with no veth, before a name is claimed.
        else:
            self.cluster.datapath().check_pod(network, policy.rules)
            if network["switch"]:
                datapaths.check_switch(network, self._spec(request))
        has_task = policy.budget.per == "task" and not flags.get("within")
        key = task_budgets.budget_key(pod, policy) if has_task else None
        with self.journal.holding_task(key):
            self._start(request, pod, flags, policy, earlier, key)

    def _start(
        self,
        request: SandboxRequest,
        pod: Pod,
        flags: PolicyFlags,
        policy: Policy,
        earlier: PodRun | None,
        key: str | None,
    ) -> None:
        """With `key`, the run draws on the budget of its task."""
        budget = policy.budget
        hosts = _host_aliases(self._spec(request)) if any(rule.networks for rule in policy.rules) else None
        parent = turn = None
        if key:
            turn = task_budgets.next_turn(self.api, self.journal, self.node, pod, key)
            flags, parent = flags | {"task": f"{pod.namespace}/{pod.task}"}, turn.reauthorized
        elif earlier and earlier.end and _may_continue(earlier.end):
            flags |= _remainder(earlier.end, budget)
        else:
            parent = self._reauthorized(earlier) if earlier else tasks.check_task(self.api, pod)
        authorization = objects.authorization(parent) if parent else None
        if authorization:
            # A bad limit must not use up the reauthorization.
            budget_from(budget, authorization.budget or {})
        before = parent or (earlier.run if earlier else None)
        name = objects.next_name(before) if before else flags.get("id") or objects.first_name(pod)
        if not objects.NAME.fullmatch(name):
            raise InvalidInput(
                f'the run id "{name}" must be at most 63 lower-case letters, digits and hyphens'
            )

        only_isolates = flags.get("on_terminal", "isolate") == "isolate" and "kill_after" not in flags
        processes = None if only_isolates else sandboxes.cgroup_of(pod, self.cgroup_root)
        sandboxes.share_trust(pod, self.pods_dir, with_placeholders(calls.trust(), flags), name)
        run = objects.new_run(name, pod, self.node, parent["metadata"]["name"] if parent else None, key)
        claim = self.runs.claim(run, request.container, earlier.order + 1 if earlier else 0)
        if key:
            try:
                if task_budgets.next_turn(self.api, self.journal, self.node, pod, key) != turn:
                    raise EgressError("another run of this task has started or ended meanwhile; try again")
            except EgressError:
                self.runs.withdraw(claim)
                raise
        status = calls.attach(
            flags | {"id": name},
            network_of=request.pid,
            processes=processes,
            sandbox={"namespace": pod.namespace, "pod": pod.name, "pod_uid": pod.uid},
            reauthorize_command=objects.reauthorize_command(pod.namespace, "{run}"),
            approve_command=approve_command(pod.namespace),
            authorization=authorization,
            hosts=hosts,
            cluster_task=turn.task if turn else None,
        )
        self.runs.note(status)

    def _pod(self, request: SandboxRequest) -> Pod:
        if not (found := self.api.get(sandboxes.pod_path(request), metadata_only=True)):
            raise EgressError(f"the API server has no pod {request.namespace}/{request.pod}")
        pod = Pod.from_metadata(found["metadata"])
        if request.annotations is not None:
            pod = replace(pod, annotations=request.annotations)
        # A gate's pod chooses the name that it gives, so it must not pass as one that has no contract.
        if pod.uid != request.pod_uid and (not request.container or annotations.opts_in(pod.annotations)):
            raise EgressError(f"pod {pod.namespace}/{pod.name} has been replaced, or is a static pod")
        return pod

    def _spec(self, request: SandboxRequest) -> Json:
        """Few pods need this, so the others are read without it."""
        if not (found := self.api.get(sandboxes.pod_path(request))):
            raise EgressError(f"pod {request.namespace}/{request.pod} has been deleted")
        return dict(found["spec"])

    def _reauthorized(self, earlier: PodRun) -> Json:
        if not (run := self.api.get(objects.path_of(earlier.run))):
            raise EgressError(
                f"this pod's run {earlier.id} has ended, and its EgressRun is gone; delete the pod"
            )
        tasks.require_reauthorization(run)
        return run


def _host_aliases(spec: Json) -> str | None:
    """Give the lines that the kubelet adds to the pod's hosts file."""
    aliases = spec.get("hostAliases", [])
    return "\n".join(" ".join([alias["ip"], *alias.get("hostnames", [])]) for alias in aliases) or None


def _may_continue(end: EgressRunStatus) -> bool:
    return end["state"] == "completed" or end["reason"] == "interrupted"


def _remainder(end: EgressRunStatus, budget: Budget) -> PolicyFlags:
    """A pod's new sandbox, as after a reboot, gets only what its last one left."""
    flags = {}
    for field, dimension in objects.BUDGET_FIELDS.items():
        if field not in end["budget"]:  # The first release did not report names.
            continue
        used, limit = end["budget"][field]["used"], end["budget"][field]["limit"]
        if limit is not None:
            left = max(limit - used, 1 if dimension.unit is Unit.SECONDS else 0)
            ceiling = budget.limit(dimension)
            flags[dimension.flag] = left if ceiling is None else min(left, int(ceiling))
    return cast(PolicyFlags, flags)
