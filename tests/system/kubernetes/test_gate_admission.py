"""The API server adds the gate, and lets no pod forge, skip or reorder it. No node agent runs here."""

import base64
import copy
import json
import subprocess
import sys

import pytest
import yaml

from ebpf_egress.lab.origins import HttpOrigin, Reply
from ebpf_egress.pki.trust import BUNDLE_VARIABLES
from tests.system.kubernetes import installs
from tests.system.kubernetes.control_plane import eventually
from tests.system.kubernetes.fleet import GATE, WRITER, Namespace
from tests.system.kubernetes.installs import IMAGE

JSON = "application/json"
OWN = {
    "initContainers": [{"name": "first", "image": "x", "env": [{"name": "PIP_CERT", "value": "/own"}]}],
    "containers": [
        {"name": "agent", "image": "x", "env": [{"name": "TWICE", "value": value} for value in "12"]},
        {
            "name": "own",
            "image": "x",
            "volumeMounts": [{"name": "ebpf-egress", "mountPath": "/run/ebpf-egress"}],
        },
    ],
    "volumes": [{"name": "ebpf-egress", "emptyDir": {"medium": "Memory"}}],
    "automountServiceAccountToken": False,
}


def patched(pod):
    command = [sys.executable, "-m", "ebpf_egress", "kubernetes", "patch", f"--image={IMAGE}"]
    return yaml.safe_load(subprocess.check_output(command, input=json.dumps(pod), text=True))


def admitted(namespace, annotations=WRITER, **spec):
    result = namespace.try_pod(annotations, **spec)
    assert not result.returncode, result.stderr
    return json.loads(result.stdout)["spec"]


def test_mutation_adds_the_gate_and_the_ca_and_leaves_other_pods_alone(namespace):
    spec = admitted(namespace, **OWN)
    (gate, first), (agent, _) = spec["initContainers"], spec["containers"]
    assert (gate["name"], gate["image"]) == (GATE, IMAGE)
    wanted = dict.fromkeys(BUNDLE_VARIABLES, "/run/ebpf-egress/bundle.pem")
    assert {entry["name"]: entry["value"] for entry in agent["env"]}.items() > wanted.items()
    assert [entry["value"] for entry in first["env"] if entry["name"] == "PIP_CERT"] == ["/own"]
    plain = admitted(namespace, {})
    assert "initContainers" not in plain and "env" not in plain["containers"][0]


def test_the_gate_meets_the_restricted_level_and_keeps_a_pods_qos_class(cluster, namespace):
    cluster.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
    eventually(lambda: "violates PodSecurity" in namespace.try_pod({}).stderr)
    context = {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    context["seccompProfile"] = {"type": "RuntimeDefault"}
    container = {"name": "agent", "image": "x", "securityContext": context}
    pod = namespace.pod(containers=[container | {"resources": {"limits": {"cpu": "1", "memory": "1Gi"}}}])
    assert pod["status"]["qosClass"] == "Guaranteed"


def test_the_gate_is_first_again_after_a_meshs_webhook_has_put_its_own_first(cluster, namespace, request):
    def inject(call):
        mesh = {
            "op": "add",
            "path": "/spec/initContainers/0",
            "value": {"name": "mesh-init", "image": "mesh"},
        }
        review = json.loads(call.body)
        patch = base64.b64encode(json.dumps([mesh]).encode()).decode()
        response = {
            "uid": review.pop("request")["uid"],
            "allowed": True,
            "patchType": "JSONPatch",
            "patch": patch,
        }
        return Reply(json.dumps(review | {"response": response}).encode(), headers={"Content-Type": JSON})

    lab = cluster.host
    server = HttpOrigin(lab.listen("127.0.0.1", 8443), inject, lab.ca.server_context("localhost"))
    request.addfinalizer(server.close)
    webhook = {
        "name": "mesh.example.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {
            "url": "https://localhost:8443/",
            "caBundle": base64.b64encode(lab.ca.path.read_bytes()).decode(),
        },
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        ],
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    cluster.create(kind | {"metadata": {"name": namespace.name}, "webhooks": [webhook]})
    inits = eventually(lambda: len(found := admitted(namespace)["initContainers"]) > 1 and found)
    assert [container["name"] for container in inits] == [GATE, "mesh-init"]


def test_a_running_pods_gate_cannot_be_changed_entered_or_passed(cluster, namespace):
    name, plain = (namespace.pod(annotations)["metadata"]["name"] for annotations in (WRITER, {}))

    def refusal(*arguments):
        return cluster.attempt("-n", namespace.name, *arguments).stderr

    assert "is fixed" in refusal("set", "image", f"pod/{name}", f"{GATE}=localhost/ebpf-egress:other")
    assert "does not wait for the gate" in refusal("debug", name, "--image=x", "--profile=general")
    assert "would run before its pod is enforced" in refusal("exec", name, "-c", GATE, "--", "sh")
    assert "does not have a host assigned" in refusal("exec", name, "-c", "agent", "--", "sh")
    namespace.kubectl("set", "image", f"pod/{name}", "agent=newer")
    namespace.kubectl("debug", plain, "--image=x", "--profile=general")
    namespace.kubectl("debug", name, "--copy-to=copy", "--keep-annotations", "--image=x", "--profile=general")
    assert cluster.get("-n", namespace.name, "pod/copy")["spec"]["initContainers"][0]["name"] == GATE


def _change_gate(**fields):
    return lambda spec: spec["initContainers"][0].update(fields)


def _mount(container, volume, path, source=None, **more):
    def change(spec):
        spec[container][0]["volumeMounts"].append({"name": volume, "mountPath": path, **more})
        spec["volumes"] += [{"name": volume, **source}] if source else []

    return change


PROJECTED = {"projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
CHANGES = [
    (lambda spec: spec.pop("initContainers"), f"kubernetes patch --image {IMAGE} FILE"),
    (lambda spec: spec["initContainers"].reverse(), "first init container"),
    (_change_gate(image="localhost/other:0.1.0"), "must be from localhost/ebpf-egress"),
    (_change_gate(image="localhost/ebpf-egress-fork:0.1.0"), "must be from"),
    (_change_gate(image="localhost/ebpf-egress/fork:0.1.0"), "must be from"),
    (_change_gate(command=["true"]), "another command"),
    (_change_gate(args=["--help"]), "cannot have args"),
    (_change_gate(restartPolicy="Always"), "restartPolicy"),
    (_change_gate(workingDir="/run/ebpf-egress"), "workingDir"),
    (_change_gate(terminationMessagePath=f"/opt/ebpf-egress/bin/{GATE}"), "termination path"),
    (_change_gate(volumeMounts=[]), "that the gate mounts"),
    (_mount("initContainers", "own", "/opt/ebpf-egress/bin", PROJECTED), "may mount only"),
    (_mount("initContainers", "own", "/var/run/secrets/../../../opt", PROJECTED), "may mount only"),
    (_mount("initContainers", "own", "/var/run/secrets/own", {"emptyDir": {}}), "may mount only"),
    (_mount("containers", GATE, "/elsewhere"), "no other container does"),
    (
        lambda spec: spec["volumes"].__setitem__(1, {"name": GATE, "hostPath": {"path": "/tmp"}}),
        "an emptyDir",
    ),
    (_change_gate(image=f"localhost/ebpf-egress:0.0.9@sha256:{'0' * 64}", resources={}), ""),
    (
        _mount(
            "initContainers", "aws-iam-token", "/var/run/secrets/eks.amazonaws.com/serviceaccount", PROJECTED
        ),
        "",
    ),
    (lambda spec: spec["initContainers"][0]["env"].append({"name": "AWS_REGION", "value": "x"}), ""),
]


@pytest.mark.timeout(400)
def test_without_mutation_the_command_makes_the_same_pod_and_no_other_gate_passes(empty_cluster, namespace):
    installs.apply(empty_cluster, installs.gate_manifests(empty_cluster.host.dir, mutation=False))
    installs.await_policies(empty_cluster, gate="required")
    unmutated = Namespace(empty_cluster, "team", contracts="writer")
    spec = patched({"metadata": {"annotations": WRITER}, "spec": OWN})["spec"]
    assert admitted(unmutated, **spec) == admitted(namespace, **OWN) == admitted(namespace, **spec)

    for change, refusal in CHANGES:
        change(changed := copy.deepcopy(spec))
        result = unmutated.try_pod(WRITER, **changed)
        assert bool(result.returncode) == bool(refusal) and refusal in result.stderr, (refusal, result.stderr)
    for key in ("ebpf-egress/contarct", "ebpf-egress/Contract", "ebpf-egress/max-bytes"):
        assert "name one with ebpf-egress/contract" in unmutated.try_pod({key: "writer"}).stderr
    assert admitted(unmutated, {})
