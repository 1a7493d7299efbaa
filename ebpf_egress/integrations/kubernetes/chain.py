"""Puts the CNI plugin on the node, at the end of the pod network's chain, and takes it out again.

The runtime uses the first file in its folder. We write a chained copy that sorts first, and never edit the
original: its owner may rewrite that at any time, and a pod started in that moment would go unenforced.
"""

import json
import logging
import os
from dataclasses import dataclass

from ebpf_egress.errors import CannotEnforce, EgressError
from ebpf_egress.integrations.kubernetes import files
from ebpf_egress.integrations.kubernetes.api import Json
from ebpf_egress.integrations.kubernetes.cni import ANNOTATIONS

PLUGIN = "ebpf-egress-cni"
CHAINED = "00-ebpf-egress.conflist"
VERSIONS = ("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")
_USE_GATE = "move to the gate, as docs/kubernetes.md describes"

log = logging.getLogger(__name__)


@dataclass
class Chain:
    program: str
    bin_dir: str
    conf_dir: str
    chained_dir: str
    socket_path: str
    _has_program: bool = False

    @property
    def _copy(self) -> str:
        return os.path.join(self.chained_dir, CHAINED)

    def is_installed(self) -> bool:
        return os.path.exists(self._copy)

    def update(self) -> None:
        """Write the chained copy. If the original is missing or broken, the last copy stays."""
        self._install_program()  # Without it, a chained copy would make every pod fail.
        originals = [name for name in _configurations(self.conf_dir) if name != CHAINED]
        if not originals:
            raise CannotEnforce(f"{self.conf_dir} has no pod network to chain to yet")
        original = os.path.join(self.conf_dir, originals[0])
        try:
            source = json.loads(files.read(original) or b"")
            if PLUGIN in json.dumps(source.get("delegates")) or CHAINED in str(source.get("clusterNetwork")):
                raise CannotEnforce(f"Multus has taken {CHAINED} for the pod network; {_USE_GATE}")
            network = chained(source, self.socket_path, self._appended())
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CannotEnforce(f"cannot chain to {original}: {error!r}") from error
        if network != self._read_copy():
            files.replace(self._copy, json.dumps(network, indent=2).encode(), 0o600)
            log.info("chained to %s", original)
        if (first := _configurations(self.chained_dir)[0]) != CHAINED:
            raise CannotEnforce(f"{first} sorts before {CHAINED}, so new pods are not enforced; rename it")
        if os.path.exists(f"{self._copy}.cilium_bak"):
            raise CannotEnforce(f"Cilium renames {CHAINED}, so new pods may not be enforced; {_USE_GATE}")

    def retire(self, dependants: list[str]) -> None:
        """Remove the chained copy once no pod depends on it. The program stays, for pods' tear-downs."""
        if dependants:
            raise EgressError(f"it stays while pods that have no gate are left, such as {min(dependants)}")
        if _configurations(self.chained_dir) == [CHAINED]:
            raise EgressError("the runtime would have no network left; restore its conf_dir, and cni-chained")
        os.unlink(self._copy)
        log.info("the CNI plugin is retired")

    def _install_program(self) -> None:
        if self._has_program:
            return
        if (program := files.read(self.program)) is None:
            raise CannotEnforce(f"{self.program} is missing: the Containerfile builds it from cni/plugin.c")
        try:
            if program != files.read(target := os.path.join(self.bin_dir, PLUGIN)):
                files.replace(target, program, 0o755)
        except OSError as error:
            raise CannotEnforce(f"cannot write to {self.bin_dir}: {error.strerror}; {_USE_GATE}") from error
        self._has_program = True

    def _read_copy(self) -> Json | None:
        try:
            network: Json = json.loads(files.read(self._copy) or b"")
        except ValueError:
            return None
        return network

    def _appended(self) -> list[Json]:
        """Give the plugins that others, such as Istio, have added to our copy after ours."""
        plugins = (self._read_copy() or {}).get("plugins", [])
        ours = [place for place, plugin in enumerate(plugins) if plugin["type"] == PLUGIN]
        return list(plugins[ours[-1] + 1 :]) if ours else []


def chained(network: Json, socket_path: str, appended: list[Json]) -> Json:
    if network.get("cniVersion") not in VERSIONS:
        raise ValueError(f"its cniVersion must be one of {', '.join(VERSIONS)}")
    if "plugins" not in network:
        network = {"cniVersion": network["cniVersion"], "name": network["name"], "plugins": [network]}
    before = [plugin for plugin in network["plugins"] if plugin["type"] != PLUGIN]
    ours = {"type": PLUGIN, "socket": socket_path, "capabilities": {ANNOTATIONS: True}}
    after = [plugin for plugin in appended if plugin["type"] not in {other["type"] for other in before}]
    return network | {"plugins": [*before, ours, *after]}


def _configurations(folder: str) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.endswith((".conf", ".conflist", ".json")))
