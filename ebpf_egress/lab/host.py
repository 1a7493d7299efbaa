"""A host of the lab is one anonymous network namespace, with ways to act inside it."""

import contextlib
import os
import pwd
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from socket import SOCK_STREAM
from socket import socket as Socket
from typing import Any, TypeVar

from pyroute2 import IPRoute

from ebpf_egress.kernel import namespaces
from ebpf_egress.lab.keeper import check, libc

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

T = TypeVar("T")
Word = str | int | os.PathLike[str]


def wait_for(probe: Callable[[], T | None], what: str = "a condition", timeout: float = 20) -> T:
    """Poll until `probe` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.01)
    return found


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


@dataclass
class LabResources:
    """The hosts of one lab share a folder, a cgroup, the keeper's mount namespace and one clean-up stack."""

    folder: Path
    cgroup: Path
    keeper_pid: int
    cleanup: contextlib.ExitStack
    processes: list[subprocess.Popen[Any]] = field(default_factory=list)


class Host:
    """Commands start in the lab's folder, with a small clean environment (`env`), and die with the lab."""

    def __init__(self, site: LabResources) -> None:
        self.site = site
        self.env = {
            "PATH": f"{SYSTEM_PATH}:{os.path.dirname(sys.executable)}",
            "HOME": str(site.folder),
            "LANG": "C.UTF-8",
            "EBPF_EGRESS_CONFIG": str(site.folder / "node.yaml"),
        } | {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}
        with ThreadPoolExecutor(1) as thread:
            self.netns_fd = thread.submit(_new_namespace).result()
        site.cleanup.callback(self._release)
        self.sysctl("net.ipv4.ip_unprivileged_port_start", 0)
        self.sysctl("net.ipv4.ping_group_range", "0 65534")
        self.sysctl("net.ipv6.conf.default.accept_dad", 0)
        self.sysctl("net.ipv6.conf.default.router_solicitations", 0)
        with self.netlink() as ip:
            ip.link("set", index=1, state="up")

    @property
    def netns(self) -> str:
        """Return a path to the network namespace, for `nsenter --net=` or a container's configuration."""
        return f"/proc/{os.getpid()}/fd/{self.netns_fd}"

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Move this thread into the network namespace. Sockets, threads and children made there stay."""
        return namespaces.entered(self.netns_fd)

    @contextlib.contextmanager
    def netlink(self) -> Iterator[Any]:
        """Open pyroute2's `IPRoute` for this host. It cannot be used inside a coroutine."""
        with self.entered(), IPRoute(groups=0) as ip:
            yield ip

    def sysctl(self, name: str, value: object) -> None:
        """Set one of this namespace's `net.` settings."""
        if not name.startswith("net."):
            raise ValueError(f"{name} would change the whole machine")
        with self.entered():
            Path("/proc/sys", *name.split(".")).write_text(str(value))

    def socket(self, family: int = socket.AF_INET, kind: int = SOCK_STREAM, protocol: int = 0) -> Socket:
        with self.entered():
            return socket.socket(family, kind, protocol)

    def listen(self, address: str, port: int = 0, kind: int = SOCK_STREAM) -> Socket:
        """Open a listening TCP socket, or with `SOCK_DGRAM` a bound UDP one. It closes with the lab."""
        sock = self.site.cleanup.enter_context(self.socket(family_of(address), kind))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((address, port))
        if kind == SOCK_STREAM:
            sock.listen(4096)
        return sock

    def connect(self, address: str, port: int, timeout: float = 10) -> Socket:
        with self.entered():
            return socket.create_connection((address, port), timeout)

    def command(
        self, *words: Word, user: str | None = None, cgroup: Word | None = None, cwd: Word | None = None
    ) -> list[str]:
        """Return the command line that runs `words` here. Each step execs, so the pid stays the same."""
        procs = f"{cgroup or self.site.cgroup / 'processes'}/cgroup.procs"
        line: list[Word] = ["/bin/sh", "-c", 'echo $$ > "$0" && exec "$@"', procs]
        line += ["nsenter", f"--net={self.netns}", f"--mount=/proc/{self.site.keeper_pid}/ns/mnt"]
        line += ["env", "-C", cwd or self.site.folder]
        if user:
            account = pwd.getpwnam(user)
            line += ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
        return [str(word) for word in (*line, *words)]

    def popen(
        self,
        *words: Word,
        user: str | None = None,
        cgroup: Word | None = None,
        cwd: Word | None = None,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> subprocess.Popen[Any]:
        """Start a command, as root or `user`, in `cgroup` if given, with `env` added.

        Other options are Popen's. By default all three streams are text pipes.
        """
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            self.command(*words, user=user, cgroup=cgroup, cwd=cwd),
            env=self.env | dict(env or {}),
            **{"text": True, **pipes, **options},
        )
        self.site.processes.append(process)
        return process

    def run(
        self, *words: Word, input: Any = None, timeout: float = 60, check: bool = False, **options: Any
    ) -> subprocess.CompletedProcess[Any]:
        """Run a command to its end and capture its output. Options are those of `popen`."""
        process = self.popen(*words, **options)
        shown = [str(word) for word in words]
        try:
            out, err = process.communicate(input, timeout)
        except subprocess.TimeoutExpired as late:
            process.kill()
            raise TimeoutError(f"{shown} ran past {timeout} s: {late.stdout!r} {late.stderr!r}") from None
        self.site.processes.remove(process)
        if check and process.returncode:
            raise RuntimeError(f"{shown} exited {process.returncode}: {out} {err}")
        return subprocess.CompletedProcess(shown, process.returncode, out, err)

    def serve(self, *words: Word, port: int, **options: Any) -> subprocess.Popen[Any]:
        """Start a real server that stays in the foreground, and wait until it listens on a TCP `port`.

        Its output goes to `server-PORT.log` in the lab's folder.
        """
        log = self.site.folder / f"server-{port}.log"
        others = self._listeners(port)
        with log.open("a") as output:
            server = self.popen(*words, **{"stdout": output, "stderr": output, **options})
        wait_for(lambda: server.poll() is not None or self._listeners(port) - others, f"port {port}")
        if server.returncode is not None:
            raise RuntimeError(f"{words[0]} exited {server.returncode}: {log.read_text()}")
        return server

    def _listeners(self, port: int) -> set[str]:
        with self.entered():
            table = "".join(Path("/proc/thread-self/net", name).read_text() for name in ("tcp", "tcp6"))
        rows = (line.split() for line in table.splitlines())
        return {row[9] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")}

    def _release(self) -> None:
        if self.netns_fd >= 0:
            os.close(self.netns_fd)
            self.netns_fd = -1


def _new_namespace() -> int:
    """Make a network namespace and return its descriptor. The calling thread stays inside it."""
    check(libc.unshare(namespaces.CLONE_NEWNET), "unshare")
    return os.open(namespaces.OWN, os.O_RDONLY)
