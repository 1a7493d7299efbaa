"""The shipped manifests are applied to a real API server with no node agent at all."""

import json

import pytest
import yaml

from ebpf_egress.integrations.kubernetes.api import Api, ApiRefusal
from ebpf_egress.integrations.kubernetes.objects import path_of
from tests.system.kubernetes.control_plane import MANIFESTS
from tests.system.kubernetes.fleet import WRITER, agent_token

AGENT = "system:serviceaccount:ebpf-egress:node-agent"


def new_run(namespace, name, node):
    spec = {"node": node, "contract": "writer", "pod": {"name": "pod", "uid": "1"}}
    metadata = {"name": name, "namespace": namespace.name}
    return {
        "apiVersion": "ebpf-egress.internal/v1alpha1",
        "kind": "EgressRun",
        "metadata": metadata,
        "spec": spec,
    }


def test_a_namespace_limits_its_pods(make_namespace):
    strict = make_namespace(required=True, contracts="writer,\n batch-*", identities="user:alice team:*")
    plain = make_namespace()
    identity, networks = "ebpf-egress/identity", "k8s.v1.cni.cncf.io/networks"
    cases = [
        (plain, {}, {"hostNetwork": True}, ""),
        (plain, WRITER, {}, "contract is not listed"),
        (strict, {}, {}, "requires the pod annotation"),
        (strict, {"ebpf-egress/contract": " "}, {}, "requires the pod annotation"),
        (strict, WRITER, {}, ""),
        (strict, {"ebpf-egress/contract": "batch-7", identity: "team:x"}, {}, ""),
        (strict, {"ebpf-egress/contract": "writer-2"}, {}, "contract is not listed"),
        (strict, WRITER | {identity: "user:bob"}, {}, "identity is not listed"),
        (strict, WRITER, {"hostNetwork": True}, "cannot use hostNetwork"),
        (strict, WRITER | {networks: "second"}, {}, "other networks"),
    ]
    for namespace, annotations, spec, refusal in cases:
        result = namespace.try_pod(annotations, **spec)
        assert bool(result.returncode) == bool(refusal) and refusal in result.stderr, (
            annotations,
            result.stderr,
        )


def test_a_pod_cannot_shed_or_change_its_contract(cluster, namespace):
    pod = ("-n", namespace.name, "pod", namespace.pod()["metadata"]["name"])
    for change in (
        "ebpf-egress/contract-",
        "ebpf-egress/max-bytes=1GiB",
        "k8s.v1.cni.cncf.io/networks=second",
    ):
        assert "are fixed" in cluster.attempt("annotate", *pod, change).stderr
    removal = json.dumps({"metadata": {"annotations": None}})
    assert "are fixed" in cluster.attempt("patch", *pod, "--subresource=status", "-p", removal).stderr
    cluster.kubectl("annotate", *pod, "note=anything")


def test_the_agent_has_only_the_rights_it_uses(cluster):
    def rights(user):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        review["spec"] = {"namespace": "ebpf-egress"}
        found = cluster.kubectl("create", "--validate=false", "-ojson", "-f-", f"--as={user}", input=review)
        rules = json.loads(found)["status"]["resourceRules"]
        return {f"{verb} {kind}" for rule in rules for verb in rule["verbs"] for kind in rule["resources"]}

    assert rights(AGENT) - rights("system:serviceaccount:ebpf-egress:other") == {
        *("get egressruns", "list egressruns", "create egressruns", "delete egressruns"),
        *("patch egressruns/status", "create events", "get pods", "list pods", "get namespaces", "get nodes"),
        *("get configmaps", "get felixconfigurations"),
        *("get validatingadmissionpolicies", "get validatingadmissionpolicybindings"),
    }


def test_an_agent_writes_only_its_own_runs_and_only_a_person_reauthorizes(cluster, namespace, tmp_path):
    mine, theirs = agent_token(cluster, "mine"), agent_token(cluster, "theirs")
    run, target = new_run(namespace, "r", "mine"), ("-n", namespace.name, "egressrun", "r")

    def create(body, token):
        return cluster.attempt("create", "--validate=false", "-f-", input=body, token=token).stderr

    def patch(body, **who):
        return cluster.attempt("patch", *target, "--type=merge", "-p", json.dumps(body), **who).stderr

    def exhaust(token):
        (tmp_path / "token").write_text(token)
        (tmp_path / "ca.crt").write_text(cluster.ca.read_text())
        with cluster.host.entered():
            api = Api(cluster.server, str(tmp_path))
            return api.patch(f"{path_of(run)}/status", {"status": {"state": "budget_exhausted"}})

    leave = {"spec": {"reauthorize": {"by": "alice", "ticket": "OPS-1"}}}
    assert "its own node" in create(run, theirs)
    assert "can be reauthorized" in create(run | {"spec": run["spec"] | leave["spec"]}, mine)
    assert create(run, mine) == ""
    assert "can be reauthorized" in patch(leave, user="alice")
    with pytest.raises(ApiRefusal, match="its own node"):
        exhaust(theirs)
    assert "its own node" in cluster.attempt("delete", *target, token=theirs).stderr
    assert exhaust(mine)
    assert "forbidden" in patch(leave, token=mine)
    assert "your own user name, admin" in patch(leave)
    assert "only spec.reauthorize" in patch({"spec": {"task": "another"}})
    assert patch(leave, user="alice") == ""


def test_the_example_job_and_its_pod_are_accepted(cluster):
    cluster.kubectl("apply", "--validate=strict", "-f", MANIFESTS / "example/job.yaml")
    cluster.kubectl("-n", "agents", "create", "serviceaccount", "default")
    template = cluster.get("-n", "agents", "job/report")["spec"]["template"]
    template["metadata"] |= {"name": "report", "namespace": "agents"}
    pod = cluster.create({"apiVersion": "v1", "kind": "Pod", **template})
    assert pod["metadata"]["annotations"]["ebpf-egress/contract"] == "report-writer"


@pytest.mark.parametrize("name", ["daemon", "kubernetes"])
def test_only_the_daemon_sees_credentials_and_only_the_agent_a_token(name):
    pod = yaml.safe_load((MANIFESTS / "daemonset.yaml").read_text())["spec"]["template"]["spec"]
    (container,) = (container for container in pod["containers"] if container["name"] == name)
    mounted = {mount["name"] for mount in container["volumeMounts"]} & {"credentials", "token"}
    assert mounted == {"credentials" if name == "daemon" else "token"}
