"""Puts the CNI plugin on the node, at the end of the pod network's chain.

The runtime uses the first file in its folder. We write a chained copy that sorts first, and never edit the
original: its owner may rewrite that at any time, and a pod started in that moment would go unenforced.
"""

import json
import logging
import os

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.integrations.kubernetes import files
from ebpf_egress.integrations.kubernetes.api import Json
from ebpf_egress.integrations.kubernetes.cni import ANNOTATIONS

PLUGIN = "ebpf-egress-cni"
CHAINED = "00-ebpf-egress.conflist"
VERSIONS = ("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")

log = logging.getLogger(__name__)


def install_plugin(source: str, bin_dir: str) -> None:
    if (program := files.read(source)) is None:
        raise CannotEnforce(f"{source} is missing: the Containerfile builds it from cni/plugin.c")
    if program != files.read(target := os.path.join(bin_dir, PLUGIN)):
        files.replace(target, program, 0o755)


def update(conf_dir: str, chained_dir: str, socket_path: str) -> None:
    """Write the chained copy. If the original is missing or broken, the last copy stays."""
    originals = [name for name in _configurations(conf_dir) if name != CHAINED]
    if not originals:
        raise CannotEnforce(f"{conf_dir} has no pod network to chain to yet")
    original = os.path.join(conf_dir, originals[0])
    try:
        network = chained(json.loads(files.read(original) or b""), socket_path)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CannotEnforce(f"cannot chain to {original}: {error!r}") from error
    wanted = json.dumps(network, indent=2).encode()
    if wanted != files.read(target := os.path.join(chained_dir, CHAINED)):
        files.replace(target, wanted, 0o600)
        log.info("chained to %s", original)
    if (first := _configurations(chained_dir)[0]) != CHAINED:
        raise CannotEnforce(f"{first} sorts before {CHAINED}, so new pods are not enforced; rename it")


def chained(network: Json, socket_path: str) -> Json:
    if network.get("cniVersion") not in VERSIONS:
        raise ValueError(f"its cniVersion must be one of {', '.join(VERSIONS)}")
    if "plugins" not in network:
        network = {"cniVersion": network["cniVersion"], "name": network["name"], "plugins": [network]}
    ours = {"type": PLUGIN, "socket": socket_path, "capabilities": {ANNOTATIONS: True}}
    return network | {"plugins": [*(p for p in network["plugins"] if p["type"] != PLUGIN), ours]}


def _configurations(folder: str) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.endswith((".conf", ".conflist", ".json")))
