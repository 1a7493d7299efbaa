"""A Debian 12 disk image with systemd is built once into .cache/. Each guest boots a throwaway copy."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from tests.support.vm.kernels import CACHE, building

BASE = ("systemd-sysv", "dbus", "udev", "kmod", "procps", "iproute2", "ca-certificates", "curl", "python3")


def image(packages):
    """Return an image that holds these Debian packages, from the sources that this machine's apt uses."""
    wanted = ",".join(sorted({*BASE, *packages}))
    name = "debian-" + hashlib.sha256(wanted.encode()).hexdigest()[:12]
    with building(name) as folder:
        if folder:
            root = folder / "root"
            options = ["--variant=apt", f"--include={wanted}", "--dpkgopt=force-unsafe-io"]
            subprocess.run(["mmdebstrap", *options, "bookworm", root, *_sources()], check=True)
            (root / "etc/hostname").write_text("guest\n")
            (root / "etc/hosts").write_text("127.0.0.1 localhost guest\n::1 localhost\n")
            (root / "etc/resolv.conf").write_text("")
            subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk.img", "16G"], check=True)
            shutil.rmtree(root)
    return CACHE / name / "disk.img"


def _sources():
    return [path for path in [Path("/etc/apt/sources.list.d/debian.sources")] if path.exists()]
