"""Finds a pod's sandbox on the node: its interface, its cgroup and its CA volume."""

import glob
import os
import shlex

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.integrations.kubernetes import files
from ebpf_egress.integrations.kubernetes.api import Json
from ebpf_egress.integrations.kubernetes.pods import Pod
from ebpf_egress.kernel.links import devices
from ebpf_egress.model.replies import TrustReply

VOLUME = "volumes/kubernetes.io~empty-dir/ebpf-egress"
MOUNT_POINT = "/run/ebpf-egress"


def host_interface(interfaces: list[Json]) -> str:
    """Find the node's end of the pod's one veth, among the interfaces that earlier plugins reported."""
    inside = [link["name"] for link in interfaces if link.get("sandbox") and link["name"] != "lo"]
    veths = [link["name"] for link in interfaces if not link.get("sandbox") and _is_veth(link["name"])]
    if len(veths) != 1 or len(inside) > 1:
        raise CannotEnforce(
            "a pod with a contract needs exactly one interface, and that a veth; this CNI gave it "
            f"{', '.join(inside) or 'none'}, with {', '.join(veths) or 'no veth'} on the node"
        )
    return str(veths[0])


def cgroup_of(pod: Pod, root: str) -> str:
    """Find the pod's cgroup, which is made before its sandbox. systemd spells the uid with underscores."""
    leaf = f"*pod{pod.uid.replace('-', '[-_]')}*"
    for pattern in (f"kubepods*/{leaf}", f"kubepods*/*/{leaf}"):
        if found := glob.glob(os.path.join(glob.escape(root), pattern)):
            return found[0]
    raise CannotEnforce(f"on-terminal kill and freeze need the pod's cgroup2 folder, and {root} has none")


def share_trust(pod: Pod, pods_dir: str, trust: TrustReply, run_id: str) -> None:
    """Fill the pod's emptyDir named ebpf-egress, if it has one. Volumes are made before sandboxes."""
    volume = os.path.join(pods_dir, pod.uid, VOLUME)
    if not os.path.isdir(volume):
        return
    for name, source in trust["files"].items():
        with open(source, "rb") as file:
            files.replace(os.path.join(volume, name), file.read())
    variables = {name: value.replace("{dir}", MOUNT_POINT) for name, value in trust["env"].items()}
    variables["EBPF_EGRESS_RUN_ID"] = run_id
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    files.replace(os.path.join(volume, "env"), script.encode())


def _is_veth(name: str) -> bool:
    try:
        devices.find(name)
    except CannotEnforce:
        return False
    return True
