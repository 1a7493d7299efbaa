"""The Helm chart installs on a real API server, and says the same as the kustomize files."""

import json
import subprocess

import pytest
import yaml

from ebpf_egress import __version__
from ebpf_egress.config import settings
from tests.system.kubernetes import installs
from tests.system.kubernetes.control_plane import MANIFESTS, PROGRAMS
from tests.system.kubernetes.fleet import WRITER, Namespace
from tests.system.kubernetes.installs import CHART, helm

CONTRACT = f"--set-file=contracts.report-writer\\.yaml={MANIFESTS}/contracts/report-writer.yaml"
BETA = "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy"


def rendered(*options):
    result = helm(None, "template", "release", CHART, "--namespace=ebpf-egress", *options)
    assert not result.returncode, result.stderr
    return result.stdout


def comparable(text):
    """Leave out what each tool adds of its own: namespaces, and how new settings restart the pods."""
    objects = {}
    for item in filter(None, yaml.safe_load_all(text)):
        name = item.pop("metadata")["name"].partition("settings-")
        objects[item["kind"], "settings" if name[1] else name[0]] = item
    objects.pop(("Namespace", "ebpf-egress"), None)
    template = objects["DaemonSet", "node-agent"]["spec"]["template"]
    template["metadata"]["annotations"].pop("checksum/settings", None)
    template["spec"]["volumes"] = {volume.pop("name"): volume for volume in template["spec"]["volumes"]}
    template["spec"]["volumes"]["settings"]["configMap"]["name"] = "settings"
    data = objects["ConfigMap", "settings"]["data"]
    data["node.yaml"] = yaml.safe_load(data["node.yaml"])
    return objects


@pytest.mark.parametrize(
    ("edits", "options"),
    [
        ({"mutation": False}, []),
        ({"mutation": True}, [BETA]),
        ({"mutation": False, "retire_plugin": True}, ["--set=cni.plugin=retire"]),
        (None, ["--set=cni.plugin=install,gate.enabled=false"]),
    ],
    ids=["default", "mutation", "retiring the plugin", "chained plugin"],
)
def test_the_chart_and_the_kustomize_files_are_in_step(tmp_path, edits, options):
    folder = MANIFESTS if edits is None else installs.gate_manifests(tmp_path, **edits)
    kustomized = subprocess.check_output([PROGRAMS / "kubectl", "kustomize", folder], text=True)
    assert comparable(rendered(CONTRACT, *options)) == comparable(kustomized)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_mutation_takes_the_version_that_the_api_server_has():
    def version(*options):
        found = comparable(rendered(*options)).get(("MutatingAdmissionPolicy", "ebpf-egress-gate"))
        return found and found["apiVersion"].partition("/")[2]

    assert version(BETA, BETA.replace("v1beta1", "v1")) == version("--set=gate.mutation=always") == "v1"
    assert (version(BETA), version(), version(BETA, "--set=gate.mutation=never")) == ("v1beta1", None, None)


def test_values_reach_the_settings_the_folders_and_the_rules(tmp_path, monkeypatch):
    values = {
        "settings": {"metrics": ":9464", "grant_quota": 16_000, "deny": ["*.example.test"]},
        "kubeletDir": "/var/lib/k0s/kubelet/",
        "prometheusOperator": {"enabled": True},
    }
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    text = rendered(f"--values={tmp_path}/values.yaml", "--namespace=other")
    (config,) = (item for item in yaml.safe_load_all(text) if item and item["metadata"]["name"] == "settings")
    (tmp_path / "node.yaml").write_text(config["data"]["node.yaml"])
    monkeypatch.setenv("EBPF_EGRESS_CONFIG", str(tmp_path / "node.yaml"))
    assert (settings.load().grant_quota, settings.load().metrics) == (16_000, ":9464")
    objects = comparable(text)
    pod = objects["DaemonSet", "node-agent"]["spec"]["template"]["spec"]
    assert pod["volumes"]["pods"]["hostPath"]["path"] == "/var/lib/k0s/kubelet/pods"
    assert pod["containers"][0]["ports"] == [{"name": "metrics", "containerPort": 9464}]
    assert 'namespace=\\"other\\"' in json.dumps(objects["PrometheusRule", "node-agent"]["spec"]["groups"])


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("gate.enabled=false", "nothing would hold a pod"),
        ("gate.enable=false", "enable"),
        ("cni.plugin=chained", "must be one of"),
        ("image.tag=1'", "does not match pattern"),
        ("settings.state_dir=/elsewhere", "see stateDir"),
        ("prometheusOperator.enabled=true", "needs settings.metrics"),
    ],
)
def test_a_bad_value_is_named(value, cause):
    result = helm(None, "template", "release", CHART, f"--set={value}")
    assert result.returncode and cause in result.stderr, result.stderr


@pytest.mark.timeout(400)
def test_the_chart_installs_upgrades_and_uninstalls_in_any_namespace(empty_cluster):
    cluster, release = empty_cluster, ("release", CHART, "--namespace=egress")
    result = helm(cluster, "install", *release, "--create-namespace", CONTRACT)
    assert not result.returncode and "The API server adds the gate" in result.stdout, result.stderr
    installs.await_policies(cluster, gate="added")
    agent = "--as=system:serviceaccount:egress:node-agent"
    for words in (("create", "egressruns"), ("get", "configmaps/cilium-config", "-n", "kube-system")):
        assert cluster.kubectl("auth", "can-i", *words, agent) == "yes\n"
    assert "serviceaccount:egress:node-agent" in cluster.kubectl(
        "get", "validatingadmissionpolicies", "-oyaml"
    )
    assert "report-writer.yaml" in cluster.get("-n", "egress", "configmap/contracts")["data"]

    result = helm(
        cluster, "upgrade", *release, "--set=gate.mutation=never,image.repository=localhost:5000/own"
    )
    assert "kubernetes patch --image localhost:5000/own:" in result.stdout, result.stderr
    installs.await_policies(cluster, "second-probe", gate="required")
    assert "localhost:5000/own" in Namespace(cluster, "team", contracts="*").try_pod(WRITER).stderr

    assert not helm(cluster, "uninstall", "release", "--namespace=egress").returncode
    assert not cluster.get("validatingadmissionpolicies")["items"]
    assert cluster.get("crd/egressruns.ebpf-egress.internal")
