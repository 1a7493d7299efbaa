"""The lab is also its own node, which is the host that ebpf-egress runs on."""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, overload

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.ipc.fd_store import peer_of
from ebpf_egress.kernel import mounts
from ebpf_egress.lab import keeper, network
from ebpf_egress.lab.authority import Authority
from ebpf_egress.lab.host import Host, LabResources, Word, wait_for
from ebpf_egress.lab.network import Guest
from ebpf_egress.lab.world import DNS, World
from ebpf_egress.model.audit_record import AuditRecord
from ebpf_egress.model.status import NodeStatus, RunStatus


class Lab(Host):
    """A lab is a node with its own network and mount namespaces, joined to a `world`. Use it in a `with`.

    The node has a private /run, and a resolv.conf (the file `resolv_conf`) that points at `world.dns`.
    Its /etc/hosts is the file `hosts`.
    `settings` are added to its settings file, `config`. `ca` signs the origins' certificates and is the
    node's `upstream_ca`; with `system_trust` it also takes the place of the system's CA bundle, so that
    clients need no flag. `dir` is a folder that every user can read, and `scratch` one that all can write.
    """

    address, address6 = network.NODE, network.NODE6

    def __init__(self, *, ipv6: bool = True, system_trust: bool = True, **settings: object) -> None:
        if os.geteuid():
            raise CannotEnforce("the lab makes namespaces and cgroups, which needs root: use sudo")
        cgroups = Path(mounts.cgroup_root())
        self.ipv6 = ipv6
        self.dir = Path(tempfile.mkdtemp(prefix="egress-lab-"))
        self.scratch = self.dir / "scratch"
        self.state_dir = self.dir / "state"
        self.config = self.dir / "node.yaml"
        self.daemon_log = self.dir / "daemon.log"
        self.cgroup_parent = cgroups / self.dir.name / "runs"
        self.program: list[Word] = [sys.executable, "-m", "ebpf_egress"]
        self.settings: dict[str, object] = {}
        self._guests: dict[int, Guest] = {}
        self._numbers = itertools.count(1)
        self._write_files(system_trust, settings)
        with contextlib.ExitStack() as on_failure:
            site = _start_keeper(self.dir, self.cgroup_parent.parent)
            on_failure.push(site.cleanup)
            super().__init__(site)
            self.world = World(site, self.ca)
            self._link_to_world()
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill every process of the lab, the daemon too, and remove its cgroups and files."""
        self.site.cleanup.close()

    def configure(self, **settings: object) -> None:
        """Add to the settings file, for the next daemon that starts. None removes a setting."""
        self.settings = {key: value for key, value in (self.settings | settings).items() if value is not None}
        self.config.write_text(json.dumps(self.settings, indent=2, default=str))

    def write(self, name: str, content: str | bytes, mode: int = 0o644) -> Path:
        """Write a file under `dir`. Text is dedented."""
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(textwrap.dedent(content).encode() if isinstance(content, str) else content)
        path.chmod(mode)
        return path

    def inside(self, path: Word) -> Path:
        """Return a path that leads to an absolute path as the node sees it, through its own mounts."""
        return Path(f"/proc/{self.site.keeper_pid}/root{path}")

    def cgroup(self) -> Path:
        """Make an empty cgroup to attach to. Start commands in it with `run(..., cgroup=path)`."""
        path = self.site.cgroup / f"sandbox-{next(self._numbers)}"
        path.mkdir()
        return path

    def guest(self, *, bridged: bool = False) -> Guest:
        """Make a guest, routed by the node or on its bridge `br0`. At most 31 are open at once."""
        free = [n for n in network.GUEST_SLOTS if n not in self._guests or self._guests[n].closed]
        if not free:
            raise RuntimeError("the lab has no address for another guest: close one first")
        self._guests[free[0]] = guest = Guest(self.site, self, free[0], bridged=bridged, ipv6=self.ipv6)
        return guest

    def egress(self, *words: Word, **options: Any) -> subprocess.CompletedProcess[Any]:
        """Run `ebpf-egress WORDS` to its end. Options are those of `run`."""
        return self.run(*self.program, *words, **options)

    def egress_popen(self, *words: Word, **options: Any) -> subprocess.Popen[Any]:
        return self.popen(*self.program, *words, **options)

    def start_daemon(self, *words: Word, **options: Any) -> subprocess.Popen[Any]:
        """Start `ebpf-egress daemon`, and wait for its control socket. It writes to `daemon_log`."""
        with self.daemon_log.open("a") as log:
            daemon = self.egress_popen("daemon", *words, **{"stdout": log, "stderr": log, **options})
        wait_for(lambda: daemon.poll() is not None or self.daemon_pid() == daemon.pid, "the daemon", 120)
        if daemon.returncode is not None:
            raise CannotEnforce(f"the daemon exited {daemon.returncode}: {self.daemon_log.read_text()}")
        return daemon

    def daemon_pid(self) -> int | None:
        """Return the pid that listens on the control socket, whether the lab started it or `run` did."""
        with socket.socket(socket.AF_UNIX) as sock:
            if sock.connect_ex(str(self.state_dir / "control.sock")):
                return None
            return peer_of(sock)[0]

    def stop_daemon(self, signal_number: int = signal.SIGTERM) -> None:
        """Signal the daemon and wait until it is gone."""
        if not (pid := self.daemon_pid()):
            raise RuntimeError("no daemon is running in this lab")
        process = os.pidfd_open(pid)
        try:
            signal.pidfd_send_signal(process, signal_number)
            gone = select.poll()
            gone.register(process)
            if not gone.poll(30_000):
                raise TimeoutError("the daemon did not exit within 30 s")
        finally:
            os.close(process)

    def kill_daemon(self) -> None:
        self.stop_daemon(signal.SIGKILL)

    @overload
    def status(self, run: None = None) -> NodeStatus: ...
    @overload
    def status(self, run: str) -> RunStatus: ...
    def status(self, run: str | None = None) -> NodeStatus | RunStatus:
        """Return one run's status; or without `run`, that of the `node` and all its `runs`."""
        found: NodeStatus = json.loads(self.egress("status", run or "--all", "--json", check=True).stdout)
        return found["runs"][0] if run else found

    def events(self, **fields: object) -> list[AuditRecord]:
        """Return the audit events that have these fields. `host`, `ip` and `port` are the destination's."""
        files = self.state_dir.glob("audit/*.jsonl")
        events = [json.loads(line) for file in files for line in file.read_bytes().split(b"\n")[:-1]]
        return [event for event in sorted(events, key=lambda event: event["seq"]) if _has(event, fields)]

    def wait_event(self, timeout: float = 20, **fields: object) -> AuditRecord:
        """Wait until the log has an event with these fields, and return the first."""
        try:
            return wait_for(lambda: self.events(**fields), f"an event with {fields}", timeout)[0]
        except TimeoutError as late:
            late.add_note("the log ends:\n" + "\n".join(json.dumps(e)[:700] for e in self.events()[-12:]))
            raise

    def _write_files(self, system_trust: bool, settings: Mapping[str, object]) -> None:
        self.dir.chmod(0o755)
        self.scratch.mkdir()
        self.scratch.chmod(0o1777)
        self.ca = Authority(self.dir / "lab-ca")
        self.resolv_conf = self.write("resolv.conf", f"nameserver {DNS}\n")
        self.hosts = self.write("hosts", f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n")
        if system_trust:
            self.write("system-trust.pem", self.ca.path.read_bytes())
        self.contracts_dir, self.credentials_dir = self.dir / "contracts", self.dir / "credentials"
        self.contracts_dir.mkdir()
        self.credentials_dir.mkdir(0o700)
        own = ("state_dir", "cgroup_parent", "contracts_dir", "credentials_dir")
        self.configure(**{name: getattr(self, name) for name in own}, upstream_ca=self.ca.path)
        self.configure(**settings)

    def _link_to_world(self) -> None:
        families = 2 if self.ipv6 else 1
        self.sysctl("net.ipv4.ip_forward", 1)
        self.sysctl("net.ipv6.conf.all.forwarding", 1)
        network.join(self, "eth0", self.world, "eth0")
        network.configure(
            self,
            "eth0",
            [f"{network.NODE}/30", f"{network.NODE6}/64"][:families],
            network.default_routes(network.GATEWAY, network.GATEWAY6 if self.ipv6 else None),
        )
        back = dict(zip(network.NODE_SIDE, (network.NODE, network.NODE6), strict=True))
        network.configure(self.world, "eth0", [f"{network.GATEWAY}/30", f"{network.GATEWAY6}/64"], back)


def _has(event: AuditRecord, fields: Mapping[str, object]) -> bool:
    flat: dict[str, object] = {**(event.get("destination") or {}), **event}
    return all(flat.get(name.removesuffix("_")) == value for name, value in fields.items())


def _start_keeper(folder: Path, cgroup: Path) -> LabResources:
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", keeper.__file__, folder, cgroup],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        text=True,
    )
    assert process.stdout
    if (word := process.stdout.readline()) != "ready\n":
        cause = (word + process.stdout.read()).strip().rpartition("\n")[2]
        process.communicate()
        raise CannotEnforce(f"cannot make the lab's cgroup and mounts: {cause}")
    site = LabResources(folder, cgroup, process.pid, contextlib.ExitStack())

    def close() -> None:
        complaint, _ = process.communicate("\n")
        for child in site.processes:
            child.kill()
            with contextlib.suppress(BrokenPipeError), child:
                pass
        if process.returncode:
            raise RuntimeError(f"the lab could not be cleared away: {complaint}")

    site.cleanup.callback(close)
    return site
