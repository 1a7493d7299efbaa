"""Says what a pod's metadata means for its run. Nothing here does I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ebpf_egress.errors import InvalidInput
from ebpf_egress.integrations.annotations import CONTRACT, PREFIX
from ebpf_egress.integrations.kubernetes.api import Json

JOB_INDEX = "batch.kubernetes.io/job-completion-index"
JOB_LABEL = "batch.kubernetes.io/controller-uid"
UNFINISHED = "status.phase!=Failed,status.phase!=Succeeded"  # This is a field selector.
GATE = "ebpf-egress-gate"  # The init container, its volume and its admission policy all have this name.


@dataclass(frozen=True)
class Pod:
    namespace: str
    name: str
    uid: str
    annotations: Mapping[str, str]
    job: Json | None = None  # This refers to the Job that made it.
    has_job_label: bool = False  # The pods of a Job with `manualSelector` lack it.

    @classmethod
    def from_metadata(cls, metadata: Json) -> "Pod":
        owners = metadata.get("ownerReferences", [])
        jobs = [o for o in owners if o["kind"] == "Job" and o["apiVersion"].startswith("batch/")]
        job = {key: jobs[0][key] for key in ("apiVersion", "kind", "name", "uid")} if jobs else None
        labelled = job is not None and metadata.get("labels", {}).get(JOB_LABEL) == job["uid"]
        annotations = metadata.get("annotations", {})
        return cls(metadata["namespace"], metadata["name"], metadata["uid"], annotations, job, labelled)

    @property
    def contract(self) -> str:
        return self.annotations[CONTRACT].strip()

    @property
    def named_task(self) -> str | None:
        return self.annotations.get(f"{PREFIX}task", "").strip() or None

    @property
    def task(self) -> str | None:
        """Name the task that this pod shares with its retries. Each shard of an indexed Job has its own."""
        if self.named_task or not self.job:
            return self.named_task
        index = [self.annotations[JOB_INDEX]] if JOB_INDEX in self.annotations else []
        return "/".join(["job", self.job["uid"], *index])

    @property
    def run_owner(self) -> Json | None:
        """Give the object that its runs are deleted with. A named task must outlive pods and Jobs alike."""
        if self.named_task:
            return None
        return self.job or {"apiVersion": "v1", "kind": "Pod", "name": self.name, "uid": self.uid}


def check_namespace(pod: Pod, limits: Mapping[str, str]) -> None:
    """The admission policy checks this too, but only as the pod is created, and only if it is applied.

    An identity is limited as a contract is, because it selects credentials.
    """
    for noun, key in (("contract", f"{PREFIX}contracts"), ("identity", f"{PREFIX}identities")):
        asked = pod.annotations.get(PREFIX + noun, "").strip()
        listed = re.findall(r"[^,\s]+", limits.get(key, ""))
        if asked and not any(asked == n or (n.endswith("*") and asked.startswith(n[:-1])) for n in listed):
            raise InvalidInput(
                f'the {noun} "{asked}" is not listed in the annotation {key} of namespace {pod.namespace}'
            )
