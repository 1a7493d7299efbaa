"""These tests cover the CNI plugin by itself, and the chained configuration."""

import json
import os
import subprocess

import pytest

from ebpf_egress.errors import CannotEnforce, EgressError
from ebpf_egress.integrations.kubernetes import chain
from ebpf_egress.integrations.kubernetes.cni import ANNOTATIONS

RESULT = {"cniVersion": "1.0.0", "interfaces": [{"name": 'e"t}h\\', "mac": "]"}], "dns": {}}
POD = "K8S_POD_NAMESPACE=a;K8S_POD_NAME=b;K8S_POD_UID=c"


@pytest.fixture
def call(programs, tmp_path):
    """Call the plugin on a node whose agent is down."""

    def call(command, annotations, arguments=POD, indent=None, namespace="/proc/self/ns/net", **more):
        config = {"socket": f"{tmp_path}/absent.sock", "prevResult": RESULT, **more}
        config |= {} if annotations is None else {"runtimeConfig": {ANNOTATIONS: annotations}}
        text = json.dumps(config, indent=indent, sort_keys=bool(indent))
        env = {"CNI_COMMAND": command, "CNI_ARGS": arguments, "CNI_NETNS": namespace}
        done = subprocess.run(
            [programs / chain.PLUGIN], input=text, env=env, capture_output=True, text=True, timeout=30
        )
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
    assert "CNI_NETNS" in call("ADD", {"ebpf-egress/contract": "x"}, namespace="/absent")[1]["msg"]
    assert "too large" in call("ADD", {"a": "x" * (2 << 20)})[1]["msg"]
    assert call("VERSION", None)[1]["supportedVersions"] == list(chain.VERSIONS)


@pytest.fixture
def our_chain(programs, tmp_path):
    (tmp_path / "bin").mkdir()
    return chain.Chain(
        str(programs / chain.PLUGIN), f"{tmp_path}/bin", str(tmp_path), str(tmp_path), "/agent.sock"
    )


def write_network(path, *types):
    path.write_text(
        json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": t} for t in types]})
    )


def types_in(path):
    return [plugin["type"] for plugin in json.loads(path.read_text())["plugins"]]


def test_istios_entry_in_the_chained_copy_is_left_alone(our_chain, tmp_path):
    copy = tmp_path / chain.CHAINED
    write_network(tmp_path / "10-pods.conflist", "bridge")
    our_chain.update()
    network = json.loads(copy.read_text())
    copy.write_text(istios := json.dumps(network | {"plugins": [*network["plugins"], {"type": "istio-cni"}]}))
    our_chain.update()
    assert copy.read_text() == istios
    write_network(tmp_path / "10-pods.conflist", "ptp")
    our_chain.update()
    assert types_in(copy) == ["ptp", chain.PLUGIN, "istio-cni"]


def test_multus_is_not_chained_to_once_it_delegates_to_the_chained_copy(our_chain, tmp_path):
    copy = tmp_path / chain.CHAINED
    write_network(tmp_path / "10-pods.conflist", "bridge")
    our_chain.update()
    for taken in ({"delegates": [json.loads(copy.read_text())]}, {"clusterNetwork": str(copy)}):
        multus = {"cniVersion": "1.0.0", "name": "multus", "type": "multus", **taken}
        (tmp_path / "00-multus.conf").write_text(json.dumps(multus))
        with pytest.raises(CannotEnforce, match="Multus has taken"):
            our_chain.update()
        assert types_in(copy) == ["bridge", chain.PLUGIN]


def test_a_copy_that_cilium_has_renamed_is_a_failure(our_chain, tmp_path):
    write_network(tmp_path / "05-cilium.conflist", "cilium-cni")
    our_chain.update()
    (tmp_path / chain.CHAINED).rename(tmp_path / f"{chain.CHAINED}.cilium_bak")
    with pytest.raises(CannotEnforce, match="Cilium renames"):
        our_chain.update()


def test_no_copy_is_written_while_the_program_cannot_be_installed(our_chain, tmp_path):
    write_network(tmp_path / "10-pods.conflist", "bridge")
    (tmp_path / "bin").rmdir()
    with pytest.raises(CannotEnforce, match=r"cannot write to .*/bin"):
        our_chain.update()
    assert not our_chain.is_installed()


def test_the_copy_is_not_retired_from_a_folder_that_has_no_other_network(our_chain, tmp_path):
    write_network(original := tmp_path / "10-pods.conflist", "bridge")
    our_chain.update()
    original.unlink()
    with pytest.raises(EgressError, match="no network left"):
        our_chain.retire([])
    assert our_chain.is_installed()


def test_the_chained_copy_follows_the_original_and_survives_its_loss(our_chain, tmp_path):
    original, copy = tmp_path / "10-pods.conflist", tmp_path / chain.CHAINED

    def update(*types):
        write_network(original, *types)
        our_chain.update()
        return types_in(copy)

    assert update("bridge") == ["bridge", chain.PLUGIN]
    assert update("ptp", chain.PLUGIN, "portmap") == ["ptp", "portmap", chain.PLUGIN]
    kept = copy.read_text()
    original.write_text('{"cniVersion": "1.0')
    with pytest.raises(CannotEnforce, match=r"10-pods\.conflist"):
        our_chain.update()
    os.unlink(original)
    with pytest.raises(CannotEnforce, match="no pod network"):
        our_chain.update()
    assert copy.read_text() == kept

    original = tmp_path / "00-a.conflist"
    with pytest.raises(CannotEnforce, match="sorts before"):
        update("bridge")
