"""`traffic.c` makes plain and TLS load, with client and server each on a core of its own."""

import os
import subprocess
from pathlib import Path

from benchmarks.harness import load
from ebpf_egress.lab import Host, Lab

NAME = "load.example.test"
PLAIN_PORT, TLS_PORT = 9000, 443
POLICY = ("--allow", f"tcp://{NAME}:{PLAIN_PORT}", "--allow", NAME, *load.ROOMY)
# The machine's speed wanders within a second, so contenders take this many turns in each.
SLICES = 50


class Traffic:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._clients: dict[tuple[str, Host | None, Path | None], subprocess.Popen[str]] = {}
        self._program = load.compile_c(lab, load.HERE / "traffic.c", "-pthread", "-lssl", "-lcrypto")
        self.address = lab.world.place(NAME)
        # Or each round would be slowed by the sockets that the last one left in TIME-WAIT.
        lab.world.sysctl("net.ipv4.tcp_max_tw_buckets", 0)
        serve = ("taskset", "-c", max(os.sched_getaffinity(0)), self._program, "serve", self.address)
        lab.world.serve(*serve, PLAIN_PORT, port=PLAIN_PORT)
        lab.world.serve(*serve, TLS_PORT, lab.ca.issue(NAME).both, port=TLS_PORT)

    def enforced_cgroup(self) -> Path:
        return load.enforced_cgroup(self._lab, *POLICY)

    def enforced_guest(self) -> Host:
        guest = self._lab.guest()
        self._lab.egress("attach", "--interface", guest.interface, *POLICY, check=True)
        return guest

    def measure(
        self, mode: str, seconds: float, host: Host | None = None, cgroup: Path | None = None
    ) -> float:
        """Make a load from the node or `host`. The modes are in `traffic.c`. Each client is started once."""
        if (mode, host, cgroup) not in self._clients:
            port = TLS_PORT if mode == "tls-upload" else PLAIN_PORT
            words = "taskset", "-c", min(os.sched_getaffinity(0)), self._program, mode, NAME, port
            self._clients[mode, host, cgroup] = (host or self._lab).popen(*words, cgroup=cgroup)
        client = self._clients[mode, host, cgroup]
        print(seconds, file=client.stdin, flush=True)
        if not (client.stdout and (figure := client.stdout.readline())):
            raise RuntimeError(f"the {mode} load failed: {client.communicate()[1]}")
        return float(figure)
