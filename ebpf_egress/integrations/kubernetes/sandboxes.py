"""Finds a pod's sandbox on the node: a process in it, its cgroup and its CA volume."""

import glob
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.integrations.kubernetes import files
from ebpf_egress.integrations.kubernetes.pods import Pod
from ebpf_egress.model.replies import TrustReply
from ebpf_egress.text import printable

EMPTY_DIRS = "volumes/kubernetes.io~empty-dir"
TRUST_VOLUME = "ebpf-egress"
MOUNT_POINT = "/run/ebpf-egress"
MAX_MESSAGE = 4000


@dataclass(frozen=True)
class SandboxRequest:
    """A gate or the CNI plugin asks for a pod's sandbox to be enforced. `pid` is in its network namespace."""

    namespace: str
    pod: str
    pod_uid: str
    pid: int
    container: str = ""  # The runtime names the sandbox, but only to the plugin.
    annotations: Mapping[str, str] | None = None  # Only the plugin is passed these, and not by every runtime.


def pod_path(request: SandboxRequest) -> str:
    return f"/api/v1/namespaces/{quote(request.namespace, '')}/pods/{quote(request.pod, '')}"


def refusal(error: Exception) -> str:
    """Give an error as one line for the pod's owner."""
    return printable("; ".join(str(error).splitlines()))[:MAX_MESSAGE] or repr(error)


def cgroup_of(pod: Pod, root: str) -> str:
    """Find the pod's cgroup, which is made before its sandbox. systemd spells the uid with underscores."""
    leaf = f"*pod{pod.uid.replace('-', '[-_]')}*"
    for pattern in (f"kubepods*/{leaf}", f"kubepods*/*/{leaf}"):
        if found := glob.glob(os.path.join(glob.escape(root), pattern)):
            return found[0]
    raise CannotEnforce(f"on-terminal kill and freeze need the pod's cgroup2 folder, and {root} has none")


def share_trust(pod: Pod, pods_dir: str, trust: TrustReply, run_id: str) -> None:
    """Fill the pod's emptyDir named ebpf-egress, if it has one. Volumes are made before sandboxes."""
    volume = os.path.join(pods_dir, pod.uid, EMPTY_DIRS, TRUST_VOLUME)
    if not os.path.isdir(volume):
        return
    for name, source in trust["files"].items():
        with open(source, "rb") as file:
            files.replace(os.path.join(volume, name), file.read())
    variables = {name: value.replace("{dir}", MOUNT_POINT) for name, value in trust["env"].items()}
    variables["EBPF_EGRESS_RUN_ID"] = run_id
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    files.replace(os.path.join(volume, "env"), script.encode())
