"""Finds a running container of Docker, Podman or containerd."""

import glob
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ebpf_egress.errors import CannotEnforce, EgressError, InvalidInput
from ebpf_egress.kernel import mounts
from ebpf_egress.kernel.cgroups import Cgroup

ENGINES = ("docker", "podman", "containerd")
CONTAINERD_TASKS = "/run/containerd/io.containerd.runtime.v2.task"
ENGINE_SECONDS = 30
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,252}")
_CAP_NET_ADMIN, _CAP_NET_RAW = 12, 13


class Container(NamedTuple):
    pid: int
    cgroup: str
    sandbox: dict[str, str]


class _EngineTask(NamedTuple):
    engine: str
    id: str
    name: str
    pid: int


def find(container_id: str) -> Container:
    """Find a container by its id or name. With `ENGINE://` before that, only that engine is asked."""
    engine, _, name = container_id.strip().rpartition("://")
    if not _NAME.fullmatch(name) or engine not in ("", *ENGINES):
        raise InvalidInput(
            f'"{container_id}" is not a container; give an id or a name, '
            "after docker://, podman:// or containerd:// if need be"
        )
    task = _running(name, (engine,) if engine else ENGINES)
    try:
        bounding = Path(f"/proc/{task.pid}/status").read_text().partition("\nCapBnd:")[2].split()[0]
        if int(bounding, 16) & (1 << _CAP_NET_ADMIN | 1 << _CAP_NET_RAW):
            refuse_node_network(task.pid)
        cgroup = _whole_cgroup(task)
    except (FileNotFoundError, ProcessLookupError):
        raise EgressError(f'container "{name}" is not running on this node') from None
    return Container(task.pid, cgroup, {"container": task.id, "name": task.name, "engine": task.engine})


def refuse_node_network(pid: int) -> None:
    """Packet sockets miss the cgroup hooks, so a process that may open one needs a link of its own."""
    if os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"):
        raise CannotEnforce(
            "a container on the node's network with NET_RAW or NET_ADMIN can send past the hooks; "
            "drop both capabilities (--cap-drop), or give it a network of its own"
        )


def cgroup_of(pid: int) -> PurePosixPath:
    return PurePosixPath(Cgroup.path_of(pid, mounts.cgroup_root()))


def _whole_cgroup(task: _EngineTask) -> str:
    """Give the cgroup named after the container. Its first process may have moved down, as systemd does."""
    own = cgroup_of(task.pid)
    named = re.compile(rf"(.*[-:])?{re.escape(task.id)}(\.scope)?")
    folders = [folder for folder in (own, *own.parents) if named.fullmatch(folder.name)]
    if not folders:
        raise CannotEnforce(
            f'container "{task.name}" has no cgroup2 folder of its own on this node '
            f"(process {task.pid} is in {own}); is the engine remote, or are its cgroups disabled?"
        )
    return str(folders[-1])


def _running(name: str, engines: tuple[str, ...]) -> _EngineTask:
    tasks: list[_EngineTask] = []
    answers = []
    for engine in engines:
        try:
            tasks += _containerd(name) if engine == "containerd" else [_inspect(engine, name)]
        except LookupError as answer:
            answers.append(f"  {engine}: {answer}")
    # Docker's containers are containerd's too.
    running = list({task.pid: task for task in reversed(tasks) if task.pid}.values())
    if len(running) > 1:
        choices = ", ".join(sorted(f"{task.engine}://{task.id}" for task in running))
        raise InvalidInput(f'"{name}" names several containers: {choices}')
    if running:
        return running[0]
    if tasks:
        raise EgressError(f'container "{name}" is not running')
    raise EgressError("\n".join([f'no container "{name}" was found', *answers]))


def _inspect(engine: str, name: str) -> _EngineTask:
    if not shutil.which(engine):
        raise LookupError("not installed")
    command = [engine, "container", "inspect", name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=ENGINE_SECONDS)
    except subprocess.TimeoutExpired:
        raise LookupError(f"no answer in {ENGINE_SECONDS} s") from None
    if done.returncode:
        raise LookupError(done.stderr.strip().rpartition("\n")[2])
    found = json.loads(done.stdout)[0]
    return _EngineTask(engine, found["Id"], found["Name"].removeprefix("/"), found["State"]["Pid"])


def _containerd(name: str) -> Iterator[_EngineTask]:
    """Read the pids that containerd's shims keep in files. A short id, as crictl prints it, serves too."""
    pattern = name + "*" if re.fullmatch(r"[0-9a-f]{12,}", name) else name
    files = glob.glob(f"{CONTAINERD_TASKS}/*/{pattern}/init.pid")
    if not files:
        raise LookupError("no such task")
    for file in map(Path, files):
        yield _EngineTask("containerd", file.parent.name, file.parent.name, int(file.read_text()))
