"""The manifests are applied from a copy, which is edited as the manual says to edit them."""

import shutil
import subprocess

from tests.support.paths import REPOSITORY
from tests.system.kubernetes.control_plane import PROGRAMS, eventually
from tests.system.kubernetes.fleet import WRITER, Namespace

CHART = REPOSITORY / "configs/helm/ebpf-egress"
IMAGE = "localhost/ebpf-egress:0.1.0"


def gate_manifests(folder, *, mutation=True, retire_plugin=False):
    """Copy the kustomize files into a folder, and give the one to apply."""
    for name in ("kubernetes", "kubernetes-gate"):
        shutil.copytree(REPOSITORY / "configs" / name, folder / name, dirs_exist_ok=True)
    file = folder / "kubernetes-gate/kustomization.yaml"
    text = file.read_text()
    if mutation:
        text = text.replace("# - ", "- ")
    if retire_plugin:
        text = text.replace("- path: no-plugin.yaml", "- path: retire-plugin.yaml")
    file.write_text(text)
    return file.parent


def helm(cluster, *arguments):
    command = [PROGRAMS / "helm", *arguments]
    if cluster:
        command = [*cluster.prefix, *command, f"--kubeconfig={cluster.kubeconfig}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=150)


def apply(cluster, manifests):
    cluster.kubectl("apply", "--validate=strict", "-k", manifests)
    cluster.kubectl("wait", "--for=condition=Established", "crd/egressruns.ebpf-egress.internal")


def await_policies(cluster, name="probe", *, gate):
    """The API server takes a moment to load policies. `gate` is "added", "required" or None."""
    probe = Namespace(cluster, name, required=True, contracts="*")
    eventually(lambda: "requires" in probe.try_pod({}).stderr)
    if gate == "added":
        eventually(lambda: "ebpf-egress-gate" in probe.try_pod(WRITER).stdout)
    if gate == "required":
        eventually(lambda: "must be ebpf-egress-gate" in probe.try_pod(WRITER).stderr)
