"""The chart is installed on the guest's cluster, with origins in the lab for its pods to reach."""

import functools
import json

import yaml

from tests.system.kubernetes import control_plane, images, installs
from tests.system.kubernetes.control_plane import MANIFESTS, SERVICES
from tests.system.kubernetes.guest_cluster import PAUSE, is_ready, load_image

eventually = functools.partial(control_plane.eventually, seconds=600, pause=2)

CONTRACT = f"""\
version: 1
agent: report-writer
budget: {{bytes_out: 64KiB}}
rules:
  - {{id: records, destination: "https://api.example.test/v1/", methods: [GET], credential: token}}
  - {{id: drop, destination: "tcp://drop.example.test:9000"}}
  - {{id: search, destination: "tcp://search.tools.svc.cluster.local:80", networks: [{SERVICES}]}}
inbound:
  - {{port: 8080, from: [10.244.0.1/32]}}
"""
WRITER = {"ebpf-egress/contract": "report-writer"}
NO_NODE = {"nodeSelector": {"absent": "label"}}


def example(kind):
    documents = yaml.safe_load_all((MANIFESTS / "example/job.yaml").read_text())
    return next(document for document in documents if document["kind"] == kind)


class Testbed:
    """No contract lists `other`. Pods without a contract call `control`, on another port of the same host."""

    __test__ = False

    def __init__(self, lab, cluster, guest):
        self.lab, self.cluster, self.guest = lab, cluster, guest
        self.api, self.other = lab.world.https("api.example.test"), lab.world.https("other.example.test")
        self.control = lab.world.sink("other.example.test", 444)
        self.drop = lab.world.sink("drop.example.test", 9000)
        self.values = None
        images.from_containerfile(installs.IMAGE, guest.share / "image.tar", lab.scratch)
        load_image(guest)
        cluster.kubectl("apply", "-f", MANIFESTS / "namespace.yaml")
        secrets = ("--from-literal=token=s3cret", f"--from-file=lab-ca.pem={lab.ca.path}")
        cluster.kubectl("-n", "ebpf-egress", "create", "secret", "generic", "credentials", *secrets)
        cluster.create(example("Namespace"))
        cluster.kubectl("create", "namespace", "tools")
        self.install()
        self.start_pod("search", "/busybox httpd -f -h /etc", {})
        cluster.kubectl("-n", "tools", "expose", "pod/search", "--port=80")
        eventually(lambda: is_ready(cluster, "tools", "search"))

    def install(self, **changes):
        """Install the chart with these values, and wait until the node agent is as they say."""
        values = {"contracts": {"report-writer.yaml": CONTRACT}, **changes}
        values["settings"] = {"upstream_ca": "/etc/ebpf-egress/credentials/lab-ca.pem"}
        if values != self.values:
            file = self.lab.write("values.yaml", json.dumps(values))
            words = "upgrade", "--install", "release", installs.CHART, "-n", "ebpf-egress", f"--values={file}"
            result = installs.helm(self.cluster, *words)
            assert not result.returncode, result.stderr
            self.values = values
        eventually(self._has_rolled_out)

    def uninstall(self):
        assert not installs.helm(self.cluster, "uninstall", "release", "-n", "ebpf-egress").returncode
        self.values = None
        eventually(lambda: not self.cluster.get("-n", "ebpf-egress", "pods")["items"])

    def _has_rolled_out(self):
        agents = self.cluster.get("-n", "ebpf-egress", "daemonset/node-agent")
        status, wanted = agents["status"], 0 if "nodeSelector" in self.values else 1
        counts = status.get("updatedNumberScheduled", 0), status["numberReady"]
        pods = self.cluster.get("-n", "ebpf-egress", "pods")["items"]
        return (
            status.get("observedGeneration") == agents["metadata"]["generation"]
            and counts == (wanted, wanted)
            and [pod["metadata"].get("deletionTimestamp") for pod in pods] == [None] * wanted
        )

    def clear(self):
        """Delete what a test has started."""
        for namespace in ("agents", "tools"):
            self.cluster.kubectl("-n", namespace, "delete", "jobs,pods", "-lapp!=search", "--wait=false")
        eventually(lambda: not self.cluster.get("-n", "agents", "pods")["items"])

    def start_pod(self, name, script, annotations=WRITER, restart="Always", **container):
        """A pod with a contract goes in the namespace `agents`, and any other in `tools`."""
        container["command"] = ["/busybox", "sh", "-c", script]
        self.cluster.create(
            {"apiVersion": "v1", "kind": "Pod", **_template(name, annotations, restart, container)}
        )

    def start_job(self, name, annotations=WRITER):
        """Start a Job whose program connects to the unlisted host as soon as it runs."""
        command = ["/busybox", "nc", "-w", "60", self.other.address, "443" if annotations else "444"]
        template = _template(name, annotations, "Never", {"command": command})
        spec = {"template": template, "backoffLimit": 0}
        self.cluster.create(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": template["metadata"], "spec": spec}
        )

    def pod(self, name):
        found = self.cluster.get("pods", "-A", f"-lapp={name}")["items"]
        return found[0] if found else {"status": {}}

    def has_ended(self, name):
        return self.pod(name)["status"].get("phase") in ("Failed", "Succeeded")

    def output(self, name, container="main"):
        if not (metadata := self.pod(name).get("metadata")):
            return ""
        return self.cluster.attempt(
            "-n", metadata["namespace"], "logs", metadata["name"], "-c", container
        ).stdout

    def reaches(self, namespace, pod, host, port):
        command = ("/busybox", "sh", "-c", f"echo | /busybox nc -w 20 {host} {port}; echo status $?")
        return self.cluster.kubectl("-n", namespace, "exec", pod, "--", *command).endswith("status 0\n")

    def runs(self, *fields):
        return self.cluster.get("-n", "agents", "egressruns", f"--field-selector={','.join(fields)}")["items"]

    def messages(self, *fields):
        events = self.cluster.get("-n", "agents", "events", f"--field-selector={','.join(fields)}")["items"]
        return "\n".join(event["message"] for event in events)

    def agent_output(self, container="daemon"):
        return self.cluster.attempt("-n", "ebpf-egress", "logs", "ds/node-agent", "-c", container).stdout

    def audit_events(self, kind):
        events = [json.loads(line) for line in self.agent_output().splitlines() if line.startswith("{")]
        return [event for event in events if event["event"] == kind]


def _template(name, annotations, restart, container):
    metadata = {"name": name, "namespace": "agents" if annotations else "tools", "labels": {"app": name}}
    spec = {"containers": [{"name": "main", "image": PAUSE, **container}], "restartPolicy": restart}
    return {
        "metadata": metadata | {"annotations": annotations},
        "spec": spec | {"terminationGracePeriodSeconds": 1},
    }
