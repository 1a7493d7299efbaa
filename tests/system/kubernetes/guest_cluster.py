"""The cluster has one node. containerd, the kubelet and kube-proxy run in a QEMU guest linked only by a tap
into a lab. The control plane runs in that lab, where it is not slowed by emulation."""

import contextlib
import json
import shutil

from ebpf_egress.lab import network
from ebpf_egress.lab.world import DNS
from tests.support.vm import debian
from tests.support.vm.guest import Guest
from tests.system.kubernetes import images
from tests.system.kubernetes.control_plane import PROGRAMS, ControlPlane, eventually

LAB_END, GUEST_END = "198.51.100.129", "198.51.100.130"
PODS, CLUSTER_DNS = "10.244.0.0/24", "10.96.0.10"
PACKAGES = ["containerd", "containernetworking-plugins", "iptables", "conntrack", "apparmor"]
PAUSE, COREDNS = "localhost/pause:1", "localhost/coredns:1"

NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isDefaultGateway": True,
            "ipMasq": True,
            "ipam": {"type": "host-local", "subnet": PODS},
        }
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "systemd",
    "clusterDNS": [CLUSTER_DNS],
    "clusterDomain": "cluster.local",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "runtimeRequestTimeout": "10m",
    "syncFrequency": "45s",
    "nodeStatusUpdateFrequency": "40s",
    "localStorageCapacityIsolation": False,
    "crashLoopBackOff": {"maxContainerRestartPeriod": "10s"},
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
}
CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
cni = {{bin_dir = "/opt/cni/bin", conf_dir = "/etc/cni/net.d"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{SystemdCgroup = true}}
"""
COREFILE = f"""
. {{
    kubernetes cluster.local {{
        kubeconfig /etc/coredns/kubeconfig lab
    }}
    forward . {DNS}
}}
"""
START = f"""
ip address add {GUEST_END}/25 dev eth0; ip link set eth0 up; ip route add default via {LAB_END}
echo nameserver {DNS} >/etc/resolv.conf
modprobe --all br_netfilter nf_conntrack; sysctl -q net.ipv4.ip_forward=1
mkdir -p /opt/cni/bin /etc/cni/net.d
cp /usr/lib/cni/bridge /usr/lib/cni/host-local /usr/lib/cni/loopback /opt/cni/bin
cd /share
cp 10-pods.conflist /etc/cni/net.d; cp containerd.toml /etc/containerd/config.toml
cp kubelet kube-proxy /usr/local/bin
systemctl restart containerd
systemd-run --unit kubelet kubelet --config /share/kubelet.json --kubeconfig /share/kubeconfig \\
    --node-ip {GUEST_END} --housekeeping-interval 60s
systemd-run --unit kube-proxy kube-proxy --kubeconfig /share/kubeconfig --cluster-cidr {PODS} \\
    --conntrack-max-per-core 0
"""


@contextlib.contextmanager
def guest_cluster(lab):
    """Yield the control plane and the guest, once the node is ready and cluster DNS runs on it."""
    with lab.netlink() as ip:
        ip.link("add", ifname="tap0", kind="tuntap", mode="tap")
        ip.link("set", ifname="tap0", state="up")
    network.configure(lab, "tap0", [f"{LAB_END}/25"])
    disk = debian.image(PACKAGES)
    with (
        ControlPlane(lab.dir / "control-plane", lab.command(), LAB_END) as cluster,
        Guest("6.1", disk, tap="tap0", prefix=["nsenter", f"--net={lab.netns}"]) as guest,
    ):
        shared = ("--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0")
        cluster.start("kube-scheduler", *shared)
        cluster.start(
            "kube-controller-manager", *shared, "--root-ca-file=server.crt", "--node-monitor-grace-period=10m"
        )
        for source in (PROGRAMS / "kubelet", PROGRAMS / "kube-proxy", cluster.kubeconfig, cluster.ca):
            shutil.copy(source, guest.share)
        (guest.share / "10-pods.conflist").write_text(json.dumps(NETWORK))
        (guest.share / "kubelet.json").write_text(json.dumps(KUBELET))
        (guest.share / "containerd.toml").write_text(CONTAINERD)
        guest.check(START, timeout=900)
        archive, busybox = guest.share / "image.tar", shutil.which("busybox")
        images.from_program(PAUSE, busybox, ["/busybox", "sleep", "1000000"], archive, lab.scratch)
        load_image(guest)
        images.from_program(COREDNS, PROGRAMS / "coredns", ["/coredns"], archive, lab.scratch)
        load_image(guest)
        _start_dns(cluster)
        yield cluster, guest


def load_image(guest):
    guest.check("ctr --namespace k8s.io images import /share/image.tar", timeout=1200)


def is_ready(cluster, namespace, *selection):
    found = cluster.get("-n", namespace, "pods", *selection)
    conditions = [c for pod in found.get("items", [found]) for c in pod["status"].get("conditions", [])]
    return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)


def _start_dns(cluster):
    files = {"Corefile": COREFILE, "kubeconfig": cluster.kubeconfig.read_text()}
    files["server.crt"] = cluster.ca.read_text()
    metadata = {"name": "dns", "namespace": "kube-system", "labels": {"app": "dns"}}
    container = {
        "name": "dns",
        "image": COREDNS,
        "args": ["-conf", "/etc/coredns/Corefile"],
        "volumeMounts": [{"name": "files", "mountPath": "/etc/coredns"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "files", "configMap": {"name": "dns"}}]}
    ports = [{"name": protocol.lower(), "port": 53, "protocol": protocol} for protocol in ("UDP", "TCP")]
    service = {"clusterIP": CLUSTER_DNS, "selector": {"app": "dns"}, "ports": ports}
    eventually(lambda: cluster.get("-n", "kube-system", "serviceaccounts")["items"])
    cluster.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": files})
    cluster.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service})
    cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})
    eventually(lambda: is_ready(cluster, "kube-system", "dns"), seconds=900, pause=3)
