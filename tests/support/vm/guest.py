"""Boot one of Debian's kernels under QEMU's software emulation, and run shell scripts in it.

    with Guest("6.1", programs=["bpftool"]) as guest:
        guest.check("uname -r")

A guest has no network device unless it is given a tap. `guest.share` is its /share.
"""

import itertools
import lzma
import re
import shutil
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.vm import kernels

TINY = "tiny"  # an initramfs of busybox, `programs` and `files`; boots in seconds
HOST = "host"  # this machine's files, read-only beneath a layer in the guest's memory
HERE = Path(__file__).resolve().parent
BOOT_SECONDS = 600


@dataclass(frozen=True)
class Result:
    status: int
    output: str  # stdout and stderr


class Guest:
    """`root` is TINY, HOST, or a disk from `debian.image()`, which boots systemd and is never changed.

    programs  commands of this machine to copy, with their libraries, into a tiny guest
    files     {path in a tiny guest: path here}
    modules   kernel modules for a tiny guest; the other kinds load theirs on demand
    tap       an existing tap, which the guest sees as eth0, down and with no address
    prefix    a command to start QEMU under, such as nsenter into the namespace of the tap
    steady    its clock counts instructions, so slow emulation runs out no time limit inside; one CPU only
    """

    def __init__(
        self, kernel="6.1", root=TINY, *, programs=(), files=None, modules=(), tap=None,
        mac="52:54:00:12:34:56", prefix=(), memory=None, cpus=1, steady=False,
    ):  # fmt: skip
        self.kernel = kernels.fetch(kernel)
        self._root, self._tap, self._mac, self._prefix, self._cpus = root, tap, mac, prefix, cpus
        self._steady = steady
        self._memory = memory or (512 if root == TINY else 4096)
        self._files = {**_with_libraries(programs), **(files or {})}
        self._modules = ["virtio_pci", "9pnet_virtio", "9p", *modules]
        self._modules += {TINY: [], HOST: ["overlay"]}.get(root, ["virtio_blk", "crc32c_generic", "ext4"])
        self._modules += ["virtio_net"] if tap else []
        self._jobs = itertools.count()
        self._qemu = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="ebpf-egress-guest-"))
        self.share = self._folder / "share"
        (self.share / ".jobs").mkdir(parents=True)
        self._line, far_end = socket.socketpair()
        try:
            with far_end, open(self._folder / "console", "wb") as console:
                self._qemu = subprocess.Popen(
                    [str(word) for word in self._command(far_end.fileno())],
                    pass_fds=[far_end.fileno()], stdin=subprocess.DEVNULL, stdout=console, stderr=console,
                )  # fmt: skip
            self._await(BOOT_SECONDS, "boot")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()
        self._line.close()
        shutil.rmtree(self._folder)

    @property
    def console(self):
        return (self._folder / "console").read_text(errors="replace")

    def run(self, script, timeout=300):
        """Run a script as root under `sh -e`. What it starts in the background lives on."""
        job = self.share / ".jobs" / str(next(self._jobs))
        job.write_text(script)
        output = job.with_suffix(".output")
        output.touch()
        self._line.sendall(f"{job.name}\n".encode())
        self._await(timeout, f"finish {script!r}", output)
        return Result(int(job.with_suffix(".status").read_text()), output.read_text(errors="replace"))

    def check(self, script, timeout=300):
        """Return the output of a script that must succeed."""
        result = self.run(script, timeout)
        assert result.status == 0, f"{script}\nexited {result.status}:\n{result.output}"
        return result.output

    def _await(self, seconds, what, output=None):
        self._line.settimeout(seconds)
        try:
            if self._line.recv(1):
                return
            problem = f"QEMU ended before the guest could {what}"
        except (TimeoutError, ConnectionError) as error:
            problem = f"the guest did not {what}: {error}"
        printed = output.read_text(errors="replace") if output else ""
        raise RuntimeError(f"{problem}\n{printed[-4000:]}\nconsole:\n{self.console[-4000:]}")

    def _command(self, line):
        kind = self._root if self._root in (TINY, HOST) else "disk"
        options = (
            "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests net.ifnames=0 no_timer_check"
        )
        command = [*self._prefix, "setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"]
        command += [
            "-nodefaults",
            "-no-reboot",
            "-display",
            "none",
            "-accel",
            "tcg",
            "-cpu",
            "Nehalem,+rdrand",
        ]
        command += ["-m", self._memory, "-smp", self._cpus, "-kernel", self.kernel.image]
        command += ["-initrd", self._initramfs(), "-append", f"{options} GUEST_ROOT={kind}"]
        command += ["-serial", "stdio", "-chardev", f"socket,id=line,fd={line}", "-serial", "chardev:line"]
        if self._steady:
            command += ["-icount", "shift=0"]
        command += _virtfs("share", self.share)
        if kind != TINY:
            command += _virtfs("modules", self.kernel.modules.parent, ",readonly=on")
        if kind == HOST:
            command += _virtfs("host", "/", ",readonly=on")
        if kind == "disk":
            command += ["-drive", f"file={self._root},format=raw,if=virtio,snapshot=on"]
        if self._tap:
            command += ["-netdev", f"tap,id=net,ifname={self._tap},script=no,downscript=no"]
            command += ["-device", f"virtio-net-pci,netdev=net,mac={self._mac},romfile="]
        return command

    def _initramfs(self):
        tree = self._folder / "initramfs"
        own = {"/bin/busybox": shutil.which("busybox"), "/init": HERE / "init.sh", "/jobs": HERE / "jobs.sh"}
        for target, source in {**own, **self._files}.items():
            path = tree / target.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, path)
        (tree / "modules").mkdir()
        for order, module in enumerate(self.kernel.module_files(self._modules)):
            data = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
            (tree / "modules" / f"{order:03}-{module.name.removesuffix('.xz')}").write_bytes(data)
        subprocess.run(
            "find . | cpio --quiet -o -H newc > ../initramfs.cpio", shell=True, cwd=tree, check=True
        )
        return self._folder / "initramfs.cpio"


def _virtfs(tag, folder, more=""):
    return ["-virtfs", f"local,path={folder},mount_tag={tag},security_model=none,multidevs=remap{more}"]


def _with_libraries(programs):
    files = {}
    for program in programs:
        path = shutil.which(program)
        assert path, f"{program} is not installed"
        files[f"/usr/local/bin/{Path(path).name}"] = path
        needed = subprocess.run(["ldd", path], capture_output=True, text=True).stdout
        files.update({library: library for library in re.findall(r"(/\S+) \(0x", needed)})
    return files
