"""These tests cover the CNI plugin by itself, and the chained configuration."""

import json
import os
import subprocess

import pytest

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.integrations.kubernetes import chain
from ebpf_egress.integrations.kubernetes.cni import ANNOTATIONS

RESULT = {"cniVersion": "1.0.0", "interfaces": [{"name": 'e"t}h\\', "mac": "]"}], "dns": {}}
POD = "K8S_POD_NAMESPACE=a;K8S_POD_NAME=b;K8S_POD_UID=c"


@pytest.fixture
def call(plugin, tmp_path):
    """Call the plugin on a node whose agent is down."""

    def call(command, annotations, arguments=POD, indent=None, **more):
        config = {"socket": f"{tmp_path}/absent.sock", "prevResult": RESULT, **more}
        config |= {} if annotations is None else {"runtimeConfig": {ANNOTATIONS: annotations}}
        text = json.dumps(config, indent=indent, sort_keys=bool(indent))
        env = {"CNI_COMMAND": command, "CNI_ARGS": arguments}
        done = subprocess.run([plugin], input=text, env=env, capture_output=True, text=True, timeout=30)
        return done.returncode, json.loads(done.stdout or "null")

    return call


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "annotations",
    [
        {},
        {"last-applied": '{"metadata":{"annotations":{"ebpf-egress/contract":"x"}}}'},
        {"a": "\\", "b": '","ebpf-egress/contract":"', "not-ebpf-egress/contract": "x", "c": "é" * 100_000},
    ],
    ids=["none", "quoted in a value", "awkward"],
)
def test_other_pods_pass_untouched_while_the_agent_is_down(call, annotations, indent):
    assert call("ADD", annotations, indent=indent) == (0, RESULT)


@pytest.mark.parametrize("key", ["ebpf-egress/contract", "ebpf-egress/contarct", "EBPF-Egress/contract"])
@pytest.mark.parametrize("before", ["", "\\", '"}}', "{[", '\\"'])
def test_an_annotated_pod_is_refused_while_the_agent_is_down(call, key, before):
    status, error = call("ADD", {"a": before, key: "x"})
    assert (status, error["code"]) == (1, 11) and "agent is down" in error["msg"]


def test_a_runtime_that_passes_no_annotations_fails_closed_for_pods_only(call):
    assert call("ADD", None)[0] == 1
    assert call("ADD", None, arguments="") == (0, RESULT)


@pytest.mark.parametrize("command", ["DEL", "CHECK", "GC", "STATUS"])
def test_only_add_can_fail(call, command):
    assert call(command, {"ebpf-egress/contract": "x"}) == (0, None)


def test_misuse_is_named(call):
    assert "must follow" in call("ADD", {}, prevResult=None)[1]["msg"]
    assert "too large" in call("ADD", {"a": "x" * (2 << 20)})[1]["msg"]
    assert call("VERSION", None)[1]["supportedVersions"] == list(chain.VERSIONS)


def test_the_chained_copy_follows_the_original_and_survives_its_loss(tmp_path):
    original, copy = tmp_path / "10-pods.conflist", tmp_path / chain.CHAINED

    def update(*types):
        plugins = [{"type": name} for name in types]
        original.write_text(json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}))
        chain.update(str(tmp_path), str(tmp_path), "/agent.sock")
        return [plugin["type"] for plugin in json.loads(copy.read_text())["plugins"]]

    assert update("bridge") == ["bridge", chain.PLUGIN]
    assert update("ptp", chain.PLUGIN, "portmap") == ["ptp", "portmap", chain.PLUGIN]
    kept = copy.read_text()
    original.write_text('{"cniVersion": "1.0')
    with pytest.raises(CannotEnforce, match=r"10-pods\.conflist"):
        chain.update(str(tmp_path), str(tmp_path), "/agent.sock")
    os.unlink(original)
    with pytest.raises(CannotEnforce, match="no pod network"):
        chain.update(str(tmp_path), str(tmp_path), "/agent.sock")
    assert copy.read_text() == kept

    original = tmp_path / "00-a.conflist"
    with pytest.raises(CannotEnforce, match="sorts before"):
        update("bridge")
