"""A sandboxed process that a test can steer step by step, and things to do to its node."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from ebpf_egress.kernel import libbpf
from tests.system.resilience import puppet

PYTHON = "/usr/bin/python3"
ATTACH_TYPES = 43


class Agent:
    """`agent.echo("db.test", 7)` makes that call of `puppet.py` inside the sandbox."""

    def __init__(self, lab, run_id, process, cgroup=None):
        self.lab, self.id, self.process, self.cgroup = lab, run_id, process, cgroup
        assert self.ready() == "ok"

    def __getattr__(self, name):
        if name not in puppet.CALLS:
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _call(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, f"the agent exited {self.process.wait()}: {self.process.stderr.read()}"
        return json.loads(line)

    def status(self):
        return self.lab.status(self.id)

    def used(self, dimension="bytes_out"):
        return self.status()["budget"][dimension]["used"]

    def leave(self):
        """Let it exit, and give its exit status."""
        self.process.communicate(timeout=60)
        return self.process.returncode


def install(lab, module):
    """A copy of a script that an unprivileged user can read."""
    source = Path(module.__file__)
    return (
        lab.dir / source.name
        if (lab.dir / source.name).exists()
        else lab.write(source.name, source.read_bytes())
    )


def launched(lab, *policy, id="agent"):
    """An agent under `ebpf-egress run`."""
    words = ("run", "--id", id, "--user", "nobody", *policy, "--", PYTHON, install(lab, puppet))
    return Agent(lab, id, lab.egress_popen(*words))


def attached(lab, *policy, id="agent"):
    """An agent in a cgroup under `ebpf-egress attach`. It outlives its run."""
    cgroup = lab.cgroup()
    lab.egress("attach", "--id", id, "--cgroup", cgroup, *policy, check=True)
    return Agent(lab, id, lab.popen(PYTHON, install(lab, puppet), user="nobody", cgroup=cgroup), cgroup)


def behind_a_link(lab, *policy, id="agent"):
    """An agent in a guest, under `ebpf-egress attach --interface`."""
    guest = lab.guest()
    lab.egress("attach", "--id", id, "--interface", guest.interface, *policy, check=True)
    return Agent(lab, id, guest.popen(PYTHON, install(lab, puppet), user="nobody"))


def unenforced(lab):
    """The control: what an agent could do with no enforcer."""
    return Agent(lab, None, lab.popen(PYTHON, install(lab, puppet), user="nobody"))


def allow(*destinations):
    return [word for destination in destinations for word in ("--allow", destination)]


def contract(lab, *rules, **fields):
    text = json.dumps({"version": 1, "agent": "tester", "rules": rules, **fields}, indent=1)
    return "-c", lab.write("contract.yaml", text)


def chain_verifies(lab):
    done = lab.egress("log", "verify")
    assert done.returncode == 0, done.stdout + done.stderr
    return True


def restart(lab):
    lab.kill_daemon()
    return lab.start_daemon()


@contextlib.contextmanager
def stalled(lab):
    """The daemon lives and holds its sockets, but does nothing."""
    pid = lab.daemon_pid()
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def listening_ports(lab, protocol):
    """The IPv4 ports that are listened on in the node, which in these tests are the daemon's."""
    with lab.entered():
        rows = [line.split() for line in Path("/proc/thread-self/net", protocol).read_text().splitlines()[1:]]
    return [int(row[1].split(":")[1], 16) for row in rows if row[3] == {"tcp": "0A", "udp": "07"}[protocol]]


def hooked_programs(cgroup):
    """The ids of the programs on each of a cgroup's hooks, from the kernel."""
    found, target = {}, os.open(cgroup, os.O_RDONLY)
    for hook in range(ATTACH_TYPES):
        with contextlib.suppress(OSError):  # not a cgroup hook
            if ids := libbpf.attached(target, hook):
                found[hook] = ids
    os.close(target)
    return found


def build_release(lab, name, file, pattern, replacement):
    """Compile the BPF programs with one edit, as another release would have them."""
    sources = shutil.copytree(Path(__file__).parents[3] / "bpf", lab.dir / name)
    text, edits = re.subn(pattern, replacement, (sources / file).read_text(), count=1)
    assert edits, f"bpf/{file} has no {pattern}"
    (sources / file).write_text(text)
    zig = (sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding", "-mcpu=v3", "-O2", "-g")
    subprocess.run(
        [*zig, "-fno-sanitize=all", "-c", "egress.c", "-o", "egress.bpf.o"], cwd=sources, check=True
    )
    return sources / "egress.bpf.o"


def next_release(lab):
    return build_release(lab, "next", "tally.h", r"(#define CONTACT_QUOTA) (\d+)", r"\1 (\2 + 1)")


def three_paths(lab, **fields):
    """A contract for the `origins` fixture."""
    rules = {"db": "tcp://db.test:7", "tunnel": "tunnel.test", "api": "http://api.test/"}
    return contract(lab, *({"id": id, "destination": to} for id, to in rules.items()), **fields)


def all_paths_work(agent):
    results = (
        agent.echo("db.test", 7),
        agent.echo("tunnel.test", 443, 1, "tunnel.test"),
        agent.get("api.test"),
    )
    assert results == ("ok", "ok", 200)
    return True
