"""Tells whether an annotation came from a container's image. Podman copies an image's into its containers."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from ebpf_egress.errors import InvalidInput
from ebpf_egress.integrations.annotations import WITHIN

_MANAGER = "io.container.manager"


def refuse_parent_from_image(container: str, bundle: str, annotations: Mapping[str, str]) -> None:
    """A child gets its parent's identity and credentials, so only whoever starts the container may name one.

    Podman and CRI-O keep a container's bundle in STORE/DRIVER-containers/ID/userdata, beside the images.
    """
    folder = Path(os.path.abspath(bundle))
    in_store = folder.name == "userdata" and folder.parent.parent.name.endswith("-containers")
    if WITHIN not in annotations or not (in_store or _MANAGER in annotations):
        return
    try:
        manifests = _manifests(folder.parent.parent, container)
        named = any(WITHIN in (manifest.get("annotations") or {}) for manifest in manifests)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InvalidInput(
            f'cannot tell whether "{WITHIN}" came from the image ({error}); use `attach --container --within`'
        ) from None
    if named:
        raise InvalidInput(f'the image has the annotation "{WITHIN}", but an image cannot name a parent')


def _manifests(containers: Path, container: str) -> list[dict[str, dict[str, str]]]:
    """Read every manifest that the store has of a container's image. One made with --rootfs has no image."""
    lists = [
        path
        for name in ("containers", "volatile-containers")
        if (path := containers / f"{name}.json").exists()
    ]
    records = {record["id"]: record for path in lists for record in json.loads(path.read_bytes())}
    if not (image := records[container].get("image")):
        return []
    folder = containers.with_name(containers.name.removesuffix("containers") + "images") / image
    # A file whose key has other characters is named "=" and the key in base64. These start with "manifest-".
    return [json.loads(path.read_bytes()) for path in (folder / "manifest", *folder.glob("=bWFuaWZlc3Qt*"))]
