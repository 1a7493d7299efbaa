"""Records this node's pods' runs, and what the API server has yet to be told, in one file for each run."""

import contextlib
import dataclasses
import glob
import json
import os
import threading
from dataclasses import dataclass
from typing import Any

from ebpf_egress.errors import EgressError
from ebpf_egress.integrations.kubernetes import files
from ebpf_egress.integrations.kubernetes.api import Json
from ebpf_egress.integrations.kubernetes.objects import EgressRunStatus

VERSION = 1
MAX_ENTRIES = 20_000
POD_LOCKS = 64


@dataclass(frozen=True)
class PodRun:
    """This is written before the run's object is, and kept until its end is reported and its pod is gone."""

    id: str
    run: Json  # This is the EgressRun as it is created.
    container: str  # This is the pod's sandbox, as the runtime names it.
    order: int  # This is its position among the runs of its pod.
    made_at: float
    started: bool = False
    end: EgressRunStatus | None = None  # This is the final status of the EgressRun.
    ended_at: float = 0
    reported: bool = False

    @property
    def namespace(self) -> str:
        return str(self.run["metadata"]["namespace"])

    @property
    def pod_uid(self) -> str:
        return str(self.run["spec"]["pod"]["uid"])


class PodRunJournal:
    """This is safe to share between threads. A change is on disk before it is seen."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, "runs")
        self._cursor_path = os.path.join(folder, "cursor.json")
        self.changing = threading.RLock()
        self._pod_locks = [threading.RLock() for _ in range(POD_LOCKS)]
        self._task_locks = [threading.Lock() for _ in range(POD_LOCKS)]
        os.makedirs(self._folder, 0o700, exist_ok=True)
        entries = [PodRun(**_load(path)) for path in glob.glob(f"{glob.escape(self._folder)}/*.json")]
        self._entries = {entry.id: entry for entry in entries}
        self.cursor: int = _load(self._cursor_path)["seq"] if os.path.exists(self._cursor_path) else 0

    def holding(self, pod_uid: str) -> threading.RLock:
        """Give the lock to hold while a run of this pod is being opened or withdrawn."""
        return self._pod_locks[hash(pod_uid) % POD_LOCKS]

    def holding_task(self, key: str | None) -> contextlib.AbstractContextManager[object]:
        """Give the lock to hold, inside the pod's, while a run that draws on this task's budget is opened."""
        return self._task_locks[hash(key) % POD_LOCKS] if key else contextlib.nullcontext()

    def entries(self) -> list[PodRun]:
        with self.changing:
            return list(self._entries.values())

    def get(self, run_id: str) -> PodRun | None:
        return self._entries.get(run_id)

    def latest(self, pod_uid: str) -> PodRun | None:
        """Give the last run that this pod has had."""
        runs = [entry for entry in self.entries() if entry.pod_uid == pod_uid and entry.started]
        return max(runs, key=lambda entry: entry.order, default=None)

    def put(self, entry: PodRun) -> PodRun:
        with self.changing:
            if entry.id not in self._entries and len(self._entries) >= MAX_ENTRIES:
                raise EgressError(
                    f"this node holds {MAX_ENTRIES} runs of pods that are unreported or not yet deleted"
                )
            _save(self._path(entry), dataclasses.asdict(entry))
            self._entries[entry.id] = entry
        return entry

    def change(self, entry: PodRun, **fields: Any) -> PodRun:
        with self.changing:
            return self.put(dataclasses.replace(self._entries[entry.id], **fields))

    def drop(self, entry: PodRun) -> None:
        with self.changing:
            os.unlink(self._path(entry))
            del self._entries[entry.id]

    def advance(self, seq: int) -> None:
        """Note that the audit log has been read up to this event."""
        _save(self._cursor_path, {"seq": seq})
        self.cursor = seq

    def _path(self, entry: PodRun) -> str:
        return os.path.join(self._folder, f"{entry.run['metadata']['name']}.json")


def _save(path: str, value: Json) -> None:
    files.replace(path, json.dumps({"v": VERSION, **value}).encode(), 0o600)


def _load(path: str) -> Json:
    try:
        value: Json = json.loads(files.read(path) or b"")
    except ValueError as error:
        raise EgressError(f"{path} is damaged ({error}); move it away to go on without it") from error
    if (version := value.pop("v", None)) != VERSION:
        raise EgressError(f"{path} has format {version}, and this release reads {VERSION}")
    return value
