"""The keeper process holds a lab's mount namespace, and removes the lab when its standard input closes.

It runs as a script, so that a lab whose owner was killed still leaves no process, cgroup or file.
"""

import contextlib
import ctypes
import os
import shutil
import sys
import time

CLONE_NEWNS = 0x20000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
SYSTEM_TRUST = "/etc/ssl/certs/ca-certificates.crt"
REMOVAL_SECONDS = 20

libc = ctypes.CDLL(None, use_errno=True)


def check(result: int, action: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{action}: {os.strerror(ctypes.get_errno())}")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode())
    check(libc.mount(*arguments), f"mount {target}")


def make_mounts(folder: str) -> None:
    check(libc.unshare(CLONE_NEWNS), "unshare")
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    resolv_conf = os.path.realpath("/etc/resolv.conf")
    mount("tmpfs", "/run", "tmpfs", options="mode=755")
    if resolv_conf.startswith("/run/"):
        os.makedirs(os.path.dirname(resolv_conf), exist_ok=True)
        os.mknod(resolv_conf)
    mount(f"{folder}/resolv.conf", resolv_conf, flags=MS_BIND)
    mount(f"{folder}/hosts", "/etc/hosts", flags=MS_BIND)
    if os.path.exists(f"{folder}/system-trust.pem") and os.path.exists(SYSTEM_TRUST):
        mount(f"{folder}/system-trust.pem", SYSTEM_TRUST, flags=MS_BIND)
    if os.path.ismount("/sys/fs/bpf"):
        mount("bpf", "/sys/fs/bpf", "bpf", options="mode=700")  # Pins must die with the lab.


def remove_cgroup(cgroup: str) -> None:
    """Kill everything in and under a cgroup, and remove it."""
    deadline = time.monotonic() + REMOVAL_SECONDS
    while os.path.exists(cgroup):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{cgroup} still holds processes after {REMOVAL_SECONDS} s")
        with contextlib.suppress(OSError):
            with open(f"{cgroup}/cgroup.kill", "w") as kill:
                kill.write("1")
            for path, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(path)
            return
        time.sleep(0.005)


def keep(folder: str, cgroup: str) -> None:
    outside = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    try:
        for child in ("processes", "runs"):
            os.makedirs(f"{cgroup}/{child}")
        make_mounts(folder)
        print("ready", flush=True)
        os.read(0, 1)
    finally:
        # From outside, removing the folder cannot descend into what was mounted under it.
        check(libc.setns(outside, CLONE_NEWNS), "setns")
        remove_cgroup(cgroup)
        shutil.rmtree(folder)


if __name__ == "__main__":
    keep(*sys.argv[1:])
