"""Adds the gate and the CA to the pods of a manifest, for an API server that cannot mutate them.

configs/kubernetes-gate/mutation.yaml makes the same changes. Nothing here does I/O.
"""

from collections.abc import Iterator
from typing import cast

import yaml

from ebpf_egress.config.sources import refusal
from ebpf_egress.integrations.annotations import CONTRACT
from ebpf_egress.integrations.kubernetes.api import Json
from ebpf_egress.integrations.kubernetes.pods import GATE
from ebpf_egress.integrations.kubernetes.sandboxes import MOUNT_POINT, TRUST_VOLUME
from ebpf_egress.model.worker import API_ADDRESS
from ebpf_egress.pki.trust import BUNDLE_VARIABLES

MOST_VALUES = 1_000_000
VARIABLES = dict.fromkeys(BUNDLE_VARIABLES, f"{MOUNT_POINT}/bundle.pem") | {
    "EBPF_EGRESS_BROKER": f"http://{API_ADDRESS}"
}


class _Scalar(str):
    """A value is written back as it was typed, since kubectl and PyYAML read `22:22` or `y` differently."""

    node: yaml.ScalarNode


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _as_typed(_: yaml.SafeDumper, text: _Scalar) -> yaml.ScalarNode:
    return yaml.ScalarNode(text.node.tag, str(text), style=text.node.style)


_Dumper.add_representer(_Scalar, _as_typed)


class _Reader:
    """This gives each use of an anchor its own copy, so that patching one pod changes no other."""

    def __init__(self, name: str) -> None:
        self._name, self._left = name, MOST_VALUES

    def read(self, node: yaml.Node) -> object:
        self._left -= 1
        if self._left < 0:
            raise refusal(f"it has more than {MOST_VALUES:,} values", self._name, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            yaml.constructor.SafeConstructor().flatten_mapping(node)
            if odd := [key for key, _ in node.value if not isinstance(key, yaml.ScalarNode)]:
                cause = "a key is not text; render a template before you patch it"
                raise refusal(cause, self._name, odd[0].start_mark.line + 1)
            return {self.read(key): self.read(value) for key, value in node.value}
        assert isinstance(node, yaml.ScalarNode)
        if node.tag.endswith(":null"):
            return None
        text = _Scalar(node.value)
        text.node = node
        return text


def patch(name: str, data: bytes, image: str) -> tuple[str, int]:
    """Give the patched text of a file, and how many pods and pod templates in it have a contract."""
    try:
        reader = _Reader(name)
        documents = [reader.read(node) for node in yaml.compose_all(data, yaml.SafeLoader)]
    except yaml.MarkedYAMLError as error:
        raise refusal(
            str(error.problem), name, error.problem_mark.line + 1 if error.problem_mark else 0
        ) from None
    except yaml.YAMLError as error:
        raise refusal(str(error).splitlines()[0], name) from None
    except RecursionError:
        raise refusal("it is nested too deeply, or an anchor holds itself", name) from None
    pods = list(_pods_with_contract(documents))
    for pod in pods:
        try:
            _patch_spec(pod["spec"], image)
        except (TypeError, KeyError, AttributeError):
            line = cast(_Scalar, next(iter(pod))).node.start_mark.line + 1
            cause = (
                "this pod has a contract, but its containers, volumes, env or mounts are not lists of objects"
            )
            raise refusal(cause, name, line) from None
    documents = [document for document in documents if document is not None]
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=1 << 20)
    return text, len(pods)


def gate_container(image: str) -> Json:
    """It meets the `restricted` Pod Security level and a ResourceQuota, and keeps a pod's QoS class."""
    fields = {"POD_NAMESPACE": "metadata.namespace", "POD_NAME": "metadata.name"}
    resources = {"cpu": "100m", "memory": "32Mi"}
    return {
        "name": GATE,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": [f"/opt/ebpf-egress/bin/{GATE}"],
        "workingDir": f"/run/{GATE}",
        "env": [
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()
        ],
        "resources": {"requests": resources, "limits": resources},
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65534,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": GATE, "mountPath": f"/run/{GATE}"}],
    }


def _pods_with_contract(value: object) -> Iterator[Json]:
    """A pod's template has the same shape in a Job, a Deployment and a custom resource."""
    match value:
        case {"metadata": {"annotations": dict(annotations)}, "spec": {"containers": _}} if (
            CONTRACT in annotations
        ):
            assert isinstance(value, dict)
            yield value
        case dict() | list():
            for item in value.values() if isinstance(value, dict) else value:
                yield from _pods_with_contract(item)


def _patch_spec(spec: Json, image: str) -> None:
    inits = spec.get("initContainers") or []
    others = [container for container in inits if container["name"] != GATE]
    gate = next((container for container in inits if container["name"] == GATE), gate_container(image))
    spec["initContainers"] = [gate | {"image": image}, *others]
    for volume in (GATE, TRUST_VOLUME):
        _add(spec, "volumes", "name", {"name": volume, "emptyDir": {}})
    for container in (*others, *spec["containers"]):
        mount = {"name": TRUST_VOLUME, "mountPath": MOUNT_POINT, "readOnly": True}
        _add(container, "volumeMounts", "mountPath", mount)
        for name, value in VARIABLES.items():
            _add(container, "env", "name", {"name": name, "value": value})


def _add(owner: Json, field: str, key: str, entry: Json) -> None:
    entries = owner.get(field) or []
    if all(other[key] != entry[key] for other in entries):
        owner[field] = [*entries, entry]
