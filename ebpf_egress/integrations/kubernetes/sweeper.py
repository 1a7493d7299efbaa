"""Compares the node's pods with the journal: alerts on one with no run, and forgets the deleted."""

import time

from ebpf_egress.client import calls
from ebpf_egress.integrations import annotations
from ebpf_egress.integrations.kubernetes import objects, task_budgets
from ebpf_egress.integrations.kubernetes.api import Api, selector
from ebpf_egress.integrations.kubernetes.journal import PodRun, PodRunJournal
from ebpf_egress.integrations.kubernetes.pods import GATE, UNFINISHED, Pod
from ebpf_egress.integrations.kubernetes.runs import RunTracker


class Sweeper:
    def __init__(self, api: Api, journal: PodRunJournal, runs: RunTracker, node: str) -> None:
        self._api, self._journal, self._runs, self._node = api, journal, runs, node
        self._alerted: set[str] = set()

    def sweep(self) -> None:
        # Both are read before the lists they are compared with, so that a pod that starts now is in neither.
        reported = [entry for entry in self._journal.entries() if entry.reported]
        running = [pod for pod in self._pods("status.phase=Running") if annotations.opts_in(pod.annotations)]

        known = {entry.pod_uid for entry in self._journal.entries()}
        unenforced = {pod.uid: pod for pod in running if pod.uid not in known}
        self._alerted &= unenforced.keys()
        for uid in unenforced.keys() - self._alerted:
            self._alert(unenforced[uid])
            self._alerted.add(uid)

        present = {pod.uid for pod in self._pods()} if reported else set()
        for entry in reported:
            if entry.pod_uid not in present:
                self._forget(entry)

    def pods_without_gate(self) -> list[str]:
        """Name the pods with a contract that only the plugin would hold, here or wherever they are to run."""
        found = []
        for node in ("", self._node):  # In this order, a pod that is being scheduled is in one list or both.
            for pod in self._api.list(
                "/api/v1/pods", fieldSelector=selector({"spec.nodeName": node}, UNFINISHED)
            ):
                metadata, first = pod["metadata"], pod["spec"].get("initContainers", [{}])[0]
                if annotations.opts_in(metadata.get("annotations", {})) and first.get("name") != GATE:
                    found.append(f"{metadata['namespace']}/{metadata['name']}")
        return found

    def _pods(self, *more: str) -> list[Pod]:
        fields = selector({"spec.nodeName": self._node}, *more)
        found = self._api.list("/api/v1/pods", metadata_only=True, fieldSelector=fields)
        return [Pod.from_metadata(pod["metadata"]) for pod in found]

    def _alert(self, pod: Pod) -> None:
        message = (
            f"pod {pod.namespace}/{pod.name} names a contract but has no run, so it is not enforced: "
            "it started without the gate or the CNI plugin, or uses the node's network; delete it"
        )
        calls.alert("pod-not-enforced", message)
        reference = {"name": pod.name, "uid": pod.uid}
        event = objects.event(
            pod.namespace, reference, self._node, "", "EgressNotEnforced", message, time.time()
        )
        self._api.create(f"/api/v1/namespaces/{pod.namespace}/events", event)

    def _forget(self, entry: PodRun) -> None:
        """An object goes with its owner. A named task's has none, and stays while it holds the task."""
        exhausted = entry.end is not None and entry.end["state"] == "budget_exhausted"
        holds_task = exhausted or "parent" in entry.run["spec"]
        if "budget" in entry.run["spec"] and not holds_task:  # The task's next run starts from its latest.
            holds_task = not task_budgets.is_superseded(self._api, entry.run)
        if entry.run["metadata"]["ownerReferences"] or holds_task:
            self._journal.drop(entry)
        else:
            self._runs.withdraw(entry)
