"""Container images are built as archives, with no registry and no container engine.

The Containerfile's own steps run in a chroot, on a Debian 12 from mmdebstrap in place of its base image.
"""

import hashlib
import io
import json
import os
import shutil
import ssl
import subprocess
import tarfile
from pathlib import Path

from tests.support.paths import REPOSITORY
from tests.support.vm.kernels import CACHE, building

SLIM = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*", "/usr/share/info/*")


def from_containerfile(name, archive, scratch):
    stages, config, root = {}, {}, None
    for instruction, rest in _instructions():
        words = rest.split()
        if instruction == "FROM":
            assert words[0].endswith("/debian:bookworm-slim"), f"no stand-in for {words[0]}"
            root = stages[words[-1]] = scratch / f"stage-{len(stages)}"
            subprocess.run(["cp", "-a", _debian(), root], check=True)
        elif instruction == "RUN":
            _run(root, rest)
        elif instruction == "COPY":
            origin = stages[words.pop(0).removeprefix("--from=")] if words[0][:2] == "--" else REPOSITORY
            for source in words[:-1]:
                _copy(origin / source.lstrip("/"), root / words[-1].lstrip("/"))
        elif instruction == "ENV":
            config["Env"] = words
        else:
            assert instruction == "ENTRYPOINT", f"this builder lacks {instruction}"
            config["Entrypoint"] = json.loads(rest)
    pack(name, root, config, archive)


def from_program(name, program, entrypoint, archive, scratch):
    """Build an image of one static program."""
    root = scratch / Path(program).name
    _copy(Path(program), root)
    pack(name, root, {"Entrypoint": entrypoint}, archive)


def pack(name, root, config, archive):
    """Write a one-layer archive in the format of `docker save`."""
    layer = subprocess.check_output(["tar", "-C", root, "--numeric-owner", "-c", "."])
    rootfs = {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]}
    image = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    members = {
        "layer.tar": layer,
        "config.json": json.dumps(image).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    with tarfile.open(archive, "w") as tar:
        for member, data in members.items():
            header = tarfile.TarInfo(member)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))


def _instructions():
    lines = (REPOSITORY / "Containerfile").read_text().replace("\\\n", "").splitlines()
    return [line.split(None, 1) for line in lines if line.strip() and not line.startswith("#")]


def _copy(source, target):
    if source.is_dir():
        ignore = shutil.ignore_patterns("__pycache__", "*.bpf.o") if REPOSITORY in source.parents else None
        shutil.copytree(source, target, symlinks=True, ignore=ignore)
    else:
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


def _run(root, command):
    """pip trusts what this machine trusts, for the length of the step."""
    bundle = root / "tmp/machine-ca.pem"
    shutil.copy(ssl.get_default_verify_paths().cafile, bundle)
    shutil.copy("/etc/resolv.conf", root / "etc/resolv.conf")
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive"}
    env |= {"HOME": "/root", "PIP_CERT": "/tmp/machine-ca.pem"}
    env |= {k: v for k, v in os.environ.items() if k.lower().endswith("_proxy") or k == "PIP_INDEX_URL"}
    enter = ["unshare", "--mount", "--pid", "--fork", f"--root={root}", "--mount-proc"]
    subprocess.run([*enter, "sh", "-c", command], env=env, check=True, stdout=subprocess.DEVNULL)
    bundle.unlink()
    (root / "etc/resolv.conf").write_text("")


def _debian():
    with building("container-base") as folder:
        if folder:
            options = [f"--dpkgopt=path-exclude={path}" for path in SLIM] + ["--dpkgopt=force-unsafe-io"]
            sources = Path("/etc/apt/sources.list.d").glob("debian.sources")
            subprocess.run(
                ["mmdebstrap", "--variant=apt", *options, "bookworm", folder / "root", *sources], check=True
            )
    return CACHE / "container-base/root"
