import contextlib
import itertools
import subprocess

import pytest

from ebpf_egress.lab import Lab
from tests.support.paths import REPOSITORY
from tests.system.kubernetes import installs
from tests.system.kubernetes.control_plane import ControlPlane
from tests.system.kubernetes.fleet import Namespace, Node

_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """Build the CNI plugin and the gate as the Containerfile builds them, and give their folder."""
    folder = tmp_path_factory.mktemp("programs")
    for name, source in (("ebpf-egress-cni", "cni/plugin.c"), ("ebpf-egress-gate", "gate/gate.c")):
        compiler = ["cc", "-static", "-s", "-O2", "-Wall", "-Werror"]
        subprocess.run([*compiler, "-o", folder / name, REPOSITORY / source], check=True)
    return folder


@contextlib.contextmanager
def _api_server():
    with Lab() as lab, ControlPlane(lab.dir / "control-plane", lab.command()) as cluster:
        cluster.host = lab
        yield cluster


@pytest.fixture(scope="module")
def cluster():
    """Start an API server on the loopback of its own lab, with the gate's manifests and mutation in force."""
    with _api_server() as cluster:
        installs.apply(cluster, installs.gate_manifests(cluster.host.dir))
        installs.await_policies(cluster, gate="added")
        yield cluster


@pytest.fixture
def empty_cluster():
    """Start an API server for one test, which may install and remove anything."""
    with _api_server() as cluster:
        yield cluster


@pytest.fixture
def make_namespace(cluster):
    return lambda **limits: Namespace(cluster, f"team-{next(_numbers)}", **limits)


@pytest.fixture
def namespace(make_namespace):
    return make_namespace(contracts="writer")


@pytest.fixture
def make_node(request, make_lab, programs):
    """Make nodes, each a lab with a daemon and a Kubernetes agent."""
    nodes = []

    def make(ipv6=False, on=None, prepare=None, **options):
        """`on` is a cluster other than the shared one, and `prepare` is called with the new lab."""
        name = f"node-{next(_numbers)}"
        lab = make_lab(ipv6=ipv6, node_name=name)
        if prepare:
            prepare(lab)
        nodes.append(Node(on or request.getfixturevalue("cluster"), lab, name, programs, **options))
        return nodes[-1]

    yield make
    for node in nodes:
        print(f"--- {node.name}\n{node.agent_log.read_text()}")


@pytest.fixture
def node(make_node):
    return make_node()
