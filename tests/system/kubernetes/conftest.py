import itertools
import subprocess

import pytest

from ebpf_egress.lab import Lab
from tests.support.paths import REPOSITORY
from tests.system.kubernetes.control_plane import MANIFESTS, ControlPlane, eventually
from tests.system.kubernetes.fleet import Namespace, Node

_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    """Build the CNI plugin as the Containerfile builds it."""
    program = tmp_path_factory.mktemp("plugin") / "ebpf-egress-cni"
    source = REPOSITORY / "cni/plugin.c"
    subprocess.run(["cc", "-static", "-s", "-O2", "-Wall", "-Werror", "-o", program, source], check=True)
    return program


@pytest.fixture(scope="module")
def cluster():
    """Start an API server on the loopback of its own lab, with the shipped manifests in force."""
    with Lab() as lab, ControlPlane(lab.dir / "control-plane", lab.command()) as cluster:
        cluster.host = lab
        cluster.kubectl("apply", "--validate=strict", "-k", MANIFESTS)
        cluster.kubectl("wait", "--for=condition=Established", "crd/egressruns.ebpf-egress.internal")
        probe = Namespace(cluster, "probe", required=True)
        eventually(lambda: "requires" in probe.try_pod({}).stderr)
        yield cluster


@pytest.fixture
def make_namespace(cluster):
    return lambda **limits: Namespace(cluster, f"team-{next(_numbers)}", **limits)


@pytest.fixture
def namespace(make_namespace):
    return make_namespace(contracts="writer")


@pytest.fixture
def make_node(cluster, make_lab, plugin):
    """Make nodes, each a lab with a daemon and a Kubernetes agent."""
    nodes = []

    def make(**options):
        name = f"node-{next(_numbers)}"
        nodes.append(Node(cluster, make_lab(ipv6=False, node_name=name), name, plugin, **options))
        return nodes[-1]

    yield make
    for node in nodes:
        print(f"--- {node.name}\n{node.agent_log.read_text()}")


@pytest.fixture
def node(make_node):
    return make_node()
