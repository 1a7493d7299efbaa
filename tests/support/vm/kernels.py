"""Debian's kernels are unpacked into .cache/ for guests to boot. They are never installed on this machine.

python -m tests.support.vm.kernels 6.1 6.12
"""

import contextlib
import fcntl
import lzma
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import zstandard

from tests.support.paths import REPOSITORY

CACHE = (REPOSITORY / ".cache" / "vm").resolve()
META_PACKAGES = {"6.1": "linux-image-amd64", "6.12": "linux-image-6.12-amd64"}  # as Debian 12 names them


@contextlib.contextmanager
def building(name):
    """Give a scratch path that becomes CACHE/name on success, or None if that is there already."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (CACHE / name).exists():
            yield None
            return
        scratch = CACHE / f"{name}.partial"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        yield scratch
        scratch.rename(CACHE / name)


@dataclass(frozen=True)
class Kernel:
    folder: Path

    @property
    def image(self):
        return self.folder / "vmlinux"

    @property
    def modules(self):
        return next((self.folder / "lib" / "modules").iterdir())

    @property
    def release(self):
        return self.modules.name

    def module_files(self, names):
        """List the files of these modules and of all that they need, in the order in which they load."""
        command = ["modprobe", "-C", "/dev/null", "-d", self.folder, "-S", self.release, "--show-depends"]
        lines = subprocess.check_output([*command, "--all", *names], text=True).splitlines()
        return list(dict.fromkeys(Path(line.split()[1]) for line in lines if line.startswith("insmod ")))


def fetch(series):
    with building(f"linux-{series}") as folder:
        if folder:
            package = _package(series)
            subprocess.run(["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", package],
                           cwd=folder, check=True)  # fmt: skip
            (archive,) = folder.glob("*.deb")
            subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
            archive.unlink()
            subprocess.run(["depmod", "--basedir", folder, Kernel(folder).release], check=True)
            Kernel(folder).image.write_bytes(_uncompressed(next(folder.glob("boot/vmlinuz-*")).read_bytes()))
    return Kernel(CACHE / f"linux-{series}")


def _package(series):
    depends = subprocess.run(["apt-cache", "depends", META_PACKAGES[series]], capture_output=True, text=True)
    found = re.search(rf"Depends: (linux-image-{re.escape(series)}\.\S+)", depends.stdout)
    if not found:
        raise RuntimeError(
            f"apt offers no Linux {series}; this needs Debian 12 on amd64, after apt-get update"
        )
    return found[1]


def _uncompressed(vmlinuz):
    """QEMU boots the ELF inside directly, which spares an emulated CPU the decompression."""
    setup_sectors = vmlinuz[0x1F1]  # the offsets are those of the x86 boot protocol
    payload = vmlinuz[(setup_sectors + 1) * 512 + int.from_bytes(vmlinuz[0x248:0x24C], "little") :]
    if payload.startswith(b"\xfd7zXZ"):
        return lzma.LZMADecompressor().decompress(payload)
    return zstandard.ZstdDecompressor().decompressobj().decompress(payload)


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        print(fetch(wanted).release)
