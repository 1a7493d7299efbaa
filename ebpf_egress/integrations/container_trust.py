"""Works out the mounts and variables that make a container trust the node's CA beside its image's roots."""

import contextlib
import hashlib
import os
import time
from pathlib import Path, PurePosixPath
from typing import Any

from ebpf_egress.config.paths import SANDBOX_FILES
from ebpf_egress.config.roots import SYSTEM_BUNDLES, merged_roots, read_roots
from ebpf_egress.errors import CannotEnforce
from ebpf_egress.model.replies import TrustReply

_Document = dict[str, Any]

# `update-ca-certificates` and `update-ca-trust` make the bundle anew from the files in these.
_ANCHOR_FOLDERS = ("/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors")
_REGENERATED_FOLDERS = ("/etc/ssl/certs", "/etc/pki/ca-trust/extracted/pem")
_INERT = ["nosuid", "nodev", "noexec"]
_LINKS_FOLLOWED = 40
_UNUSED_SECONDS = 24 * 3600


class ContainerTrust:
    """`variables` go in the container's environment, and `mounts` takes the place of its list of mounts."""

    def __init__(self, spec: _Document, bundle: str, trust: TrustReply) -> None:
        self._root = os.path.join(bundle, spec["root"]["path"])
        self._bundle_folder = bundle
        self._ours = trust["files"]["bundle.pem"]
        self._stores = os.path.dirname(self._ours)
        # A configuration that was prepared before has mounts of ours already.
        self._all_given = spec.get("mounts") or []
        self._given = [mount for mount in self._all_given if not self._is_ours(mount)]
        self._binds = {f"{SANDBOX_FILES}/{name}": source for name, source in trust["files"].items()}
        self._copied: list[str] = []
        self.variables = {name: value.replace("{dir}", SANDBOX_FILES) for name, value in trust["env"].items()}

        for source, target in trust["mounts"]:
            # The node's libraries may not load in the image, and the image keeps its own anchors.
            wanted = (
                source.startswith(self._stores) and source != self._ours and target not in _ANCHOR_FOLDERS
            )
            if wanted and os.path.lexists(self._root + target):
                self._binds[target] = source
        default = self._cover_bundles(not spec["root"].get("readonly"), trust["files"].get("anchors.crt"))
        self._set_variables(spec["process"].get("env") or [], default)
        if label := (spec.get("linux") or {}).get("mountLabel"):
            _share(list(self._binds.values()), label)

    @property
    def mounts(self) -> list[_Document]:
        binds = [
            {"destination": target, "source": source, "type": "bind", "options": ["bind", "ro", *_INERT]}
            for target, source in self._binds.items()
        ]
        # A mount point cannot be replaced, as the tools that update a bundle do. So the runtime copies the
        # whole folder, with our mounts in it, into memory.
        options = ["tmpcopyup", "size=16m", "mode=755", *_INERT]
        copies = [
            {"destination": folder, "source": "ebpf-egress", "type": "tmpfs", "options": options}
            for folder in self._copied
        ]
        return [mount for mount in self._given if mount["destination"] not in self._binds] + binds + copies

    def _is_ours(self, mount: _Document) -> bool:
        source = str(mount.get("source"))
        return source == "ebpf-egress" or source.startswith(f"{self._stores}/")

    def _cover_bundles(self, writable: bool, anchors: str | None) -> str:
        """Add our roots to each of the image's bundles, and give the one that the variables should name."""
        default = f"{SANDBOX_FILES}/bundle.pem"
        for path in dict.fromkeys(map(self._resolve, SYSTEM_BUNDLES)):
            if not os.path.isfile(self._on_node(path)):
                continue
            self._binds[path] = self._with_roots_of(path) or self._ours
            folder = os.path.dirname(path)
            if writable and anchors and folder in _REGENERATED_FOLDERS and self._is_in_image(folder):
                self._copied.append(folder)
            if folder in self._copied or self._binds[path] != self._ours:
                default = path
        for folder in map(self._resolve, _ANCHOR_FOLDERS):
            if (
                anchors
                and self._copied
                and self._is_in_image(folder)
                and os.path.isdir(self._on_node(folder))
            ):
                self._binds[f"{folder}/ebpf-egress.crt"] = anchors
        return default

    def _set_variables(self, entries: list[str], default: str) -> None:
        given = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
        for name, value in self.variables.items():
            if value == f"{SANDBOX_FILES}/bundle.pem":
                self.variables[name] = default
                theirs = self._resolve(given[name]) if given.get(name, "").startswith("/") else default
                if theirs != default and (merged := self._with_roots_of(theirs)):
                    self.variables[name] = f"{SANDBOX_FILES}/{name}.pem"
                    self._binds[self.variables[name]] = merged
        if f"{SANDBOX_FILES}/sitecustomize.py" in self._binds:
            paths = [SANDBOX_FILES, *(given["PYTHONPATH"].split(":") if given.get("PYTHONPATH") else ())]
            self.variables["PYTHONPATH"] = ":".join(dict.fromkeys(paths))

    def _with_roots_of(self, path: str) -> str | None:
        """Give a file on the node with our roots and those of the container's `path`, if it has others."""
        try:
            theirs = read_roots(self._on_node(path))
        except (OSError, ValueError):
            return None
        if not (bundle := merged_roots(read_roots(self._ours), theirs)):
            return None
        folder = Path(self._stores, "containers")
        folder.mkdir(exist_ok=True)
        for old in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # A mount keeps a file that has lost its name.
                if old.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                    old.unlink()
        merged, draft = folder / hashlib.sha256(bundle).hexdigest(), folder / f"{os.getpid()}.new"
        draft.write_bytes(bundle)
        draft.chmod(0o644)
        with contextlib.suppress(FileExistsError):  # Another container may be mounting it just now.
            merged.hardlink_to(draft)
        draft.unlink()
        merged.touch()
        return str(merged)

    def _is_in_image(self, folder: str) -> bool:
        """Say whether no mount lies at, above or below a folder."""
        places = [PurePosixPath(mount["destination"]) for mount in self._given]
        return not any(place.is_relative_to(folder) or Path(folder).is_relative_to(place) for place in places)

    def _on_node(self, path: str) -> str:
        """Give the node's path for a container's path that has no symbolic link in it."""
        for mount in reversed(self._all_given if path.startswith(SANDBOX_FILES) else self._given):
            if (inside := PurePosixPath(path)).is_relative_to(mount["destination"]):
                if not {"bind", "rbind"} & {mount.get("type"), *(mount.get("options") or ())}:
                    return ""
                source = os.path.realpath(os.path.join(self._bundle_folder, mount["source"]))
                return str(Path(source, inside.relative_to(mount["destination"])))
        return self._root + path

    def _resolve(self, path: str) -> str:
        """Follow symbolic links as the container will, so that an image's link never leads out of it."""
        found, left, followed = "/", path.split("/"), 0
        while left:
            step = os.path.normpath(os.path.join(found, left.pop(0)))
            if step == "/" or not os.path.islink(self._on_node(step)):
                found = step
                continue
            if (followed := followed + 1) > _LINKS_FOLLOWED:
                return "/"
            target = os.readlink(self._on_node(step))
            found, left = "/" if target.startswith("/") else found, target.split("/") + left
        return found


def _share(sources: list[str], mount_label: str) -> None:
    """Under SELinux, give the stores the containers' type with no category, so that each can read them."""
    label = ":".join([*mount_label.split(":")[:3], "s0"]).encode()
    for source in sources:
        for path in (Path(source), *Path(source).rglob("*")):
            with contextlib.suppress(OSError):  # A worker takes any change to ca.pem for a new CA.
                if os.getxattr(path, "security.selinux", follow_symlinks=False).rstrip(b"\0") == label:
                    continue
            try:
                os.setxattr(path, "security.selinux", label, follow_symlinks=False)
            except OSError as error:
                raise CannotEnforce(f"cannot give {path} its SELinux label: {error.strerror}") from None
