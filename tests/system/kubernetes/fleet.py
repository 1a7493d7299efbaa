"""These nodes have no kubelet. A test acts as the runtime: it makes a pod's network namespace, calls the CNI
plugins that the node's configuration lists, and runs the pod's gate."""

import contextlib
import itertools
import json
import secrets
import select
import shutil
import socket
import sys

from ebpf_egress.lab.host import Host
from ebpf_egress.lab.origins import TcpOrigin
from ebpf_egress.lab.world import DNS
from tests.system.kubernetes import layouts
from tests.system.kubernetes.control_plane import eventually
from tests.system.kubernetes.layouts import GATEWAY
from tests.system.link.helpers import BY_CLSACT

GATE = "ebpf-egress-gate"
CONTRACT = f"""\
version: 1
agent: writer
budget: {{bytes_out: 64KiB, destinations: 5}}
rules:
  - {{id: drop, destination: "tcp://drop.example.test:9000"}}
  - {{id: records, destination: "https://api.example.test/v1/", methods: [GET], credential: token}}
  - {{id: search, destination: "tcp://search.tools.svc.cluster.local:9200", networks: [10.96.0.0/24]}}
inbound:
  - {{port: 8080, from: [{GATEWAY}/32]}}
"""
WRITER = {"ebpf-egress/contract": "writer"}
SEND = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), 8) as sock:
    sock.sendall(bytes(int(sys.argv[3])))
    sock.shutdown(socket.SHUT_WR)
    sock.recv(1)
"""


class Refused(Exception):
    """A CNI plugin failed, or the gate was told to wait, so the pod would not start."""


class Namespace:
    def __init__(self, cluster, name, *, required=False, **limits):
        self.cluster, self.name = cluster, name
        self._numbers = itertools.count(1)
        metadata = {
            "name": name,
            "labels": {"ebpf-egress/require-contract": "true"} if required else {},
            "annotations": {f"ebpf-egress/{key}": value for key, value in limits.items()},
        }
        account = {"name": "default", "namespace": name}
        items = [("Namespace", metadata), ("ServiceAccount", account)]
        items = [{"apiVersion": "v1", "kind": kind, "metadata": metadata} for kind, metadata in items]
        cluster.kubectl(
            "create", "--validate=false", "-f-", input={"apiVersion": "v1", "kind": "List", "items": items}
        )

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.name, *arguments, **options)

    def job(self):
        template = {"spec": self._pod({})["spec"] | {"restartPolicy": "Never"}}
        metadata = {"name": f"job-{next(self._numbers)}", "namespace": self.name}
        return self.cluster.create(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": template}}
        )

    def pod(self, annotations=WRITER, job=None, labels=None, **spec):
        pod = self._pod(annotations, **spec)
        if job:
            name, uid = job["metadata"]["name"], job["metadata"]["uid"]
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid, "controller": True}
            pod["metadata"] |= {
                "ownerReferences": [owner],
                "labels": labels or {"batch.kubernetes.io/controller-uid": uid},
            }
        return self.cluster.create(pod)

    def try_pod(self, annotations, **spec):
        arguments = ("create", "--validate=false", "--dry-run=server", "-ojson", "-f-")
        return self.cluster.attempt(*arguments, input=self._pod(annotations, **spec))

    def set_phase(self, pod, phase):
        patch = json.dumps({"status": {"phase": phase}})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)

    def runs(self):
        return self.cluster.get("-n", self.name, "egressruns")["items"]

    def run_of(self, pod, state):
        """Return the pod's run in that state, once the API server shows one."""

        def found():
            runs = [run for run in self.runs() if run["spec"]["pod"]["uid"] == pod["metadata"]["uid"]]
            return [run for run in runs if run.get("status", {}).get("state") == state]

        (run,) = eventually(found)
        return run

    def events_of(self, pod):
        selector = f"--field-selector=involvedObject.uid={pod['metadata']['uid']}"
        return self.cluster.get("-n", self.name, "events", selector)["items"]

    def reauthorize(self, run, **fields):
        patch = json.dumps({"spec": {"reauthorize": {"by": "alice", "ticket": "OPS-1", **fields}}})
        self.kubectl("patch", "egressrun", run["metadata"]["name"], "--type=merge", "-p", patch, user="alice")

    def _pod(self, annotations, **spec):
        metadata = {"name": f"pod-{next(self._numbers)}", "namespace": self.name, "annotations": annotations}
        spec = {"containers": [{"name": "agent", "image": "agent"}], **spec}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def agent_token(cluster, node):
    """Make a token of the shipped service account, tied to a new node as a pod's token would be."""
    cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}})
    bound = ("--bound-object-kind=Node", f"--bound-object-name={node}")
    return cluster.kubectl("-n", "ebpf-egress", "create", "token", "node-agent", *bound).strip()


class Node:
    """`drop` is a sink that the contract allows. `api_reachable` opens and cuts the way to the API server.

    With `cni_plugin="install"` the agent and the daemon get only the arguments that the release gave them.
    """

    def __init__(
        self,
        cluster,
        lab,
        name,
        programs,
        *,
        network="bridge",
        cni_plugin="none",
        status_interval=0.3,
        sweep_interval=300,
        tcx=True,
        contracts=None,
        settings=None,
        arguments=(),
    ):
        self.lab, self.name, self.programs, self._cluster = lab, name, programs, cluster
        self.api_reachable = True
        self.numbers = itertools.count(130)
        self.drop = lab.world.sink("drop.example.test", 9000)
        self.agent_log = lab.write("agent.log", "")
        notify = [{"exec": ["/usr/bin/tee", "-a", lab.dir / "notifications"]}]
        lab.configure(upstream_dns=[DNS], notify=notify, **settings or {})
        lab.resolv_conf.write_text(
            "nameserver 10.96.0.10\nsearch svc.cluster.local cluster.local\noptions ndots:5\n"
        )
        for file, text in {"writer.yaml": CONTRACT, **(contracts or {})}.items():
            lab.write(f"contracts/{file}", text)
        lab.write("credentials/token", "s3cret\n", 0o600)
        lab.write("account/token", agent_token(cluster, name))
        lab.write("account/ca.crt", cluster.ca.read_text())
        lab.write("net.d/10-pods.conf", json.dumps(layouts.configuration(network, lab.dir / "ipam")))
        for folder in ("bin", "pods", "cgroups"):
            (lab.dir / folder).mkdir()
        relay = TcpOrigin(lab.listen("127.0.0.1", 6443), self._relay)
        lab.site.cleanup.callback(relay.close)
        self._arguments = [
            "--server=https://127.0.0.1:6443", "--account-dir=account",
            f"--plugin={programs}/ebpf-egress-cni",
            "--cni-bin-dir=bin", "--cni-conf-dir=net.d", "--cni-chained-dir=net.d", "--pods-dir=pods",
            f"--cgroup-root={lab.site.cgroup}", f"--status-interval={status_interval}",
            f"--sweep-interval={sweep_interval}",
            *([] if cni_plugin == "install" else [f"--cni-plugin={cni_plugin}"]), *arguments,
        ]  # fmt: skip
        self._daemon_flags = [] if cni_plugin == "install" else ["--kubernetes"]
        if not tcx:
            lab.program = [sys.executable, "-c", BY_CLSACT]
        self._launch_agent()
        self.start_daemon()
        self._await_agent()

    def start_daemon(self):
        self.lab.start_daemon(*self._daemon_flags)

    def start_agent(self, *arguments):
        self._launch_agent(*arguments)
        self._await_agent()

    def kill_agent(self):
        self._agent.kill()
        self._agent.wait()

    def readiness(self):
        """Run the DaemonSet's probe, and give what it says if it fails."""
        probe = self.lab.egress("kubernetes", "ready")
        assert bool(probe.returncode) == bool(probe.stderr), probe
        return probe.stderr

    def volume(self, pod, name):
        path = self.lab.dir / "pods" / pod["metadata"]["uid"] / "volumes/kubernetes.io~empty-dir" / name
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o777)
        return path

    def start(self, pod):
        """Set up a sandbox for the pod and pass its gate, or raise Refused and tear the sandbox down."""
        sandbox = Sandbox(self, pod)
        try:
            sandbox.cni("ADD")
            if pod["spec"].get("initContainers", [{}])[0].get("name") == GATE:
                sandbox.pass_gate()
        except Refused:
            sandbox.stop()
            raise
        return sandbox

    def _launch_agent(self, *more):
        self._starts = self.agent_log.read_text().count("serving node")
        with self.agent_log.open("a") as log:
            self._agent = self.lab.egress_popen("kubernetes", "agent", *self._arguments, *more, stderr=log)

    def _await_agent(self):
        def serving():
            assert self._agent.poll() is None, self.agent_log.read_text()
            return self.agent_log.read_text().count("serving node") > self._starts

        eventually(serving, pause=0.05)

    def _relay(self, near, _record):
        with contextlib.closing(self._cluster.host.connect("127.0.0.1", 6443)) as far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(65536)) or not self.api_reachable:
                    return
                (far if source is near else near).sendall(data)


class Sandbox(Host):
    def __init__(self, node, pod):
        super().__init__(node.lab.site)
        self._node, self._lab, self._pod, self._metadata = node, node.lab, pod, pod["metadata"]
        self._id, self.result = secrets.token_hex(32), None
        self.network = layouts.PodNetwork(node.lab, self, next(node.numbers))
        self.trust = node.volume(pod, "ebpf-egress")

    @property
    def addresses(self):
        return [entry["address"].partition("/")[0] for entry in self.result["ips"]]

    @property
    def address(self):
        return self.addresses[0]

    def start_gate(self, **variables):
        env = {"POD_NAMESPACE": self._metadata["namespace"], "POD_NAME": self._metadata["name"], **variables}
        return self.popen(self._node.programs / GATE, cwd=self._node.volume(self._pod, GATE), env=env)

    def pass_gate(self, **variables):
        """Raise Refused with the first cause that the agent gives."""
        gate = self.start_gate(**variables)
        for line in gate.stderr:
            if "no node agent has called" not in line:
                gate.terminate()
                assert gate.wait() != 0
                raise Refused(line)
        assert gate.wait() == 0

    def send(self, count, host="drop.example.test", port=9000):
        """Say whether a new process in the pod could send that many bytes."""
        return self.run("/usr/bin/python3", "-ISc", SEND, host, port, count).returncode == 0

    def exhaust(self):
        assert not self.send(200_000)

    def stop(self):
        """The daemon takes up to half a second to notice, and until then could be given a reauthorization."""
        self.cni("DEL")
        eventually(lambda: not self._is_awaited())

    def _is_awaited(self):
        status = self._lab.status()
        attached = (run["sandbox"]["pod_uid"] for run in status["runs"] if run["attached"])
        return status["node"]["pid"] and self._metadata["uid"] in attached

    def cni(self, command):
        files = (
            file for file in (self._lab.dir / "net.d").iterdir() if file.suffix in (".conf", ".conflist")
        )
        network = json.loads(min(files).read_text())
        pod = {key: self._metadata[key] for key in ("namespace", "name", "uid")}
        arguments = "IgnoreUnknown=1;" + ";".join(
            f"K8S_POD_{key.upper()}={value}" for key, value in pod.items()
        )
        env = {
            "CNI_COMMAND": command,
            "CNI_CONTAINERID": self._id,
            "CNI_NETNS": self.netns,
            "CNI_IFNAME": "eth0",
        }
        env |= {"CNI_ARGS": arguments, "CNI_PATH": f"{self._lab.dir}/bin:/usr/lib/cni"}
        offered = {"io.kubernetes.cri.pod-annotations": self._metadata.get("annotations", {})}
        for plugin in network.get("plugins", [network])[:: 1 if command == "ADD" else -1]:
            if layout := layouts.IMITATED.get(plugin["type"]):
                self.result = layout(self.network) if command == "ADD" else self.network.delete()
                continue
            config = plugin | {"name": network["name"], "cniVersion": network["cniVersion"]}
            config["runtimeConfig"] = {key: offered[key] for key in plugin.get("capabilities", {})}
            config |= {"prevResult": self.result} if self.result else {}
            program = shutil.which(plugin["type"], path=env["CNI_PATH"])
            done = self._lab.run(program, input=json.dumps(config), env=env)
            if done.returncode:
                raise Refused(json.loads(done.stdout)["msg"])
            if command == "ADD":
                self.result = json.loads(done.stdout)
