"""A pod is enforced on each CNI's layout, or is refused with the setting to change."""

import socket

import pytest

from ebpf_egress.lab.host import family_of
from ebpf_egress.lab.origins import TcpOrigin, sink
from tests.system.kubernetes import layouts
from tests.system.kubernetes.control_plane import eventually
from tests.system.kubernetes.fleet import CONTRACT, Refused
from tests.system.link.helpers import ECHO, ECHO6, PORT, UNLISTED, UNLISTED6, assert_refused, echo, resolve

LAYOUT_CONTRACT = f"""\
version: 1
agent: writer
budget: {{bytes_out: 64KiB}}
rules:
  - {{id: echo, destination: "tcp://echo.example.test:{PORT}"}}
  - {{id: files, destination: "tcp://files.example.test:80"}}
  - {{id: drop, destination: "tcp://drop.example.test:9000"}}
  - {{id: records, destination: "https://api.example.test/v1/", methods: [GET], credential: token}}
inbound:
  - {{port: 8080, from: ["{ECHO}/32", "{ECHO6}/128"]}}
"""
DOWNLOAD = 8 << 20  # If replies went round the hook, its acknowledgements would be debited.
CILIUM = {"kube-proxy-replacement": "false", "enable-ipv4-masquerade": "true", "datapath-mode": "veth"}
FELIX_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "felixconfigurations.crd.projectcalico.org"},
    "spec": {
        "group": "crd.projectcalico.org",
        "scope": "Cluster",
        "names": {"kind": "FelixConfiguration", "plural": "felixconfigurations"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


def configure_cilium(namespace, **settings):
    data = CILIUM | {key.replace("_", "-"): value for key, value in settings.items()}
    config = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cilium-config"}, "data": data}
    namespace.kubectl("apply", "--validate=false", "-f-", input=config)


def refusal_of(node, pod):
    try:
        node.start(pod).stop()
    except Refused as refused:
        return str(refused)
    return ""


def call_from(world, source, address, port):
    with world.socket(family_of(source)) as sock:
        sock.settimeout(0.3 if port == 8081 else 30)
        sock.bind((source, 0))
        sock.connect((address, port))


@pytest.mark.parametrize(
    ("network", "listed"),
    [
        ("bridge", [ECHO]),
        ("ptp", [ECHO]),
        ("flannel", [ECHO, ECHO6]),
        ("calico", [ECHO, ECHO6]),
        ("cilium", [ECHO, ECHO6]),
        ("cilium-endpoint-routes", [ECHO, ECHO6]),
        ("aws", [ECHO]),
        ("aws-security-group", [ECHO]),
        ("aws-ipv6", [ECHO, ECHO6]),
        ("azure", [ECHO, ECHO6]),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)}-families",
)
def test_a_pod_is_enforced_on(make_node, namespace, network, listed):
    by_clsact = network == "cilium-endpoint-routes"
    if network.startswith("cilium"):
        configure_cilium(namespace, enable_endpoint_routes=str(by_clsact).lower())
    node = make_node(
        ipv6=True,
        network=network,
        tcx=not by_clsact,
        contracts={"writer.yaml": LAYOUT_CONTRACT},
        arguments=[f"--cilium-namespace={namespace.name}"],
    )
    lab, world = node.lab, node.lab.world
    api = world.https("api.example.test")
    world.tcp("files.example.test", 80, handler=lambda sock, _: sock.sendall(bytes(DOWNLOAD)))
    unlisted = {
        ECHO: world.tcp(None, PORT, address=UNLISTED),
        ECHO6: world.tcp(None, PORT, address=UNLISTED6),
    }
    for address in listed:
        world.tcp("echo.example.test", PORT, address=address)
    pod = namespace.pod()
    sandbox, plain = node.start(pod), node.start(namespace.pod({}))

    sandbox.run("getent", "ahosts", "echo.example.test.", check=True)
    assert not resolve(sandbox, "other.example.test") and "other.example.test" not in world.dns.names
    for address in listed:
        assert echo(sandbox, address) == b"hello"
        assert_refused(sandbox, unlisted[address].address)
        assert not unlisted[address].connections
        assert echo(plain, unlisted[address].address) == b"hello"
    fetch = "curl", "-sSf", "--cacert", sandbox.trust / "ca.pem", "https://api.example.test/v1/7"
    assert sandbox.run(*fetch, check=True).stdout == "ok\n"
    assert api.requests[0].headers["Authorization"] == "Bearer s3cret"
    with (
        sandbox.connect(*resolve(sandbox, "files.example.test"), 80, 30) as sock,
        sock.makefile("rb") as file,
    ):
        assert len(file.read()) == DOWNLOAD

    for address in sandbox.addresses:
        source = ECHO6 if ":" in address else ECHO
        probed, closed = (TcpOrigin(sandbox.listen(address, port), sink) for port in (8080, 8081))
        call_from(world, source, address, 8080)
        with pytest.raises((socket.timeout, ConnectionError)):
            call_from(world, source, address, 8081)
        assert eventually(lambda probed=probed: probed.connections) and not closed.connections
        probed.close(), closed.close()

    lab.kill_daemon()  # The next daemon must learn the pod's addresses from its record.
    node.start_daemon()
    for address in plain.addresses:
        target = ECHO6 if ":" in address else ECHO
        layouts.ip(sandbox, layouts.add_address(address, "lo"))
        with sandbox.socket(family_of(address)) as sock:
            sock.settimeout(0.3)
            sock.bind((address, 0))
            assert sock.connect_ex((target, PORT))
        lab.wait_event(decision="deny", reason="forged-source", ip=target)
        layouts.ip(sandbox, f"address delete {address}/{128 if ':' in address else 32} dev lo")
    assert all(echo(sandbox, address) == b"hello" for address in listed)

    (run,) = lab.status()["runs"]
    assert run["state"] == "active" and run["budget"]["bytes_out"]["used"] < 4096
    sandbox.exhaust()
    namespace.run_of(pod, "budget_exhausted")
    assert node.drop.received <= 65536


def test_a_pod_with_no_veth_is_refused(make_node, namespace):
    node = make_node(network="macvlan")
    assert "eth0 (macvlan) is not a veth" in refusal_of(node, namespace.pod())
    assert not refusal_of(node, namespace.pod({})) and not namespace.runs()


def test_on_a_switch_a_pod_must_be_unable_to_write_frames(make_node, namespace):
    node = make_node(network="switch")

    def pod(**context):
        return namespace.pod(containers=[{"name": "agent", "image": "agent", "securityContext": context}])

    dropped = {"drop": ["ALL"]}
    for refused in (pod(), pod(capabilities=dropped | {"add": ["NET_ADMIN"]})):
        assert 'drop NET_RAW in securityContext.capabilities of container "agent"' in refusal_of(
            node, refused
        )
    assert not refusal_of(node, pod(capabilities=dropped))


def test_ciliums_modes_that_go_round_the_hook_are_refused(make_node, namespace):
    plain = CONTRACT.replace("search.tools.svc.cluster.local", "search.example.test")
    arguments = [f"--cilium-namespace={namespace.name}"]
    node = make_node(ipv6=True, network="cilium", status_interval=0.05, arguments=arguments)
    assert "give the node agent --cilium-namespace" in refusal_of(node, namespace.pod())

    def is_refused_for(setting, **settings):
        configure_cilium(namespace, **settings)
        pod = namespace.pod()
        return eventually(lambda: setting in refusal_of(node, pod))

    replacing = {"kube_proxy_replacement": "true"}
    assert is_refused_for("set bpf.datapathMode=veth", datapath_mode="netkit")
    assert is_refused_for("set bpf.hostLegacyRouting=true", **replacing, enable_bpf_masquerade="true")
    eventually(lambda: "set bpf.hostLegacyRouting=true" in node.readiness())
    assert is_refused_for("set endpointRoutes.enabled=false", enable_endpoint_routes="true")
    assert is_refused_for("set socketLB.hostNamespaceOnly=true", **replacing)
    assert not namespace.runs()
    eventually(lambda: not node.readiness())

    node.lab.write("contracts/writer.yaml", plain)
    eventually(lambda: not refusal_of(node, namespace.pod()))


def test_cilium_without_tcx_is_refused_since_it_would_delete_our_filter(make_node, namespace):
    configure_cilium(namespace)
    arguments = [f"--cilium-namespace={namespace.name}"]
    node = make_node(ipv6=True, network="cilium-clsact", tcx=False, arguments=arguments)
    assert "Linux 6.6 or later, or set endpointRoutes.enabled=true" in refusal_of(node, namespace.pod())


def test_calicos_ebpf_dataplane_is_refused(cluster, make_node, namespace, request):
    node = make_node(ipv6=True, network="calico", status_interval=0.05)
    cluster.create(FELIX_CRD)
    request.addfinalizer(lambda: cluster.kubectl("delete", "crd", FELIX_CRD["metadata"]["name"]))
    cluster.kubectl("wait", "--for=condition=Established", "crd", FELIX_CRD["metadata"]["name"])
    for name, enabled in (("default", False), (f"node.{node.name}", True)):
        kind = {"apiVersion": "crd.projectcalico.org/v1", "kind": "FelixConfiguration"}
        cluster.create(kind | {"metadata": {"name": name}, "spec": {"bpfEnabled": enabled}})
    eventually(lambda: "bpfEnabled: false" in node.readiness())
    assert "bpfEnabled: false" in refusal_of(node, namespace.pod())
    assert not refusal_of(node, namespace.pod({}))
