"""These are the sandboxes of a chaos run. They start while the daemon may be down, or die at any moment."""

import json

from ebpf_egress.errors import DaemonDown, EgressError
from ebpf_egress.lab import wait_for
from tests.support import scripted_agent
from tests.support.agent import PYTHON, install
from tests.support.internals import call_daemon
from tests.system.resilience import load
from tests.system.resilience.faults import remove_cgroup

TIMEOUT = 180
LONGEST_LOAD = 7200


def ask(lab, op, **args):
    """Ask until a daemon lives to answer, without starting one."""

    def attempt():
        try:
            return call_daemon(lab, op, **args)
        except DaemonDown:
            return None

    return wait_for(attempt, f"an answer to {op}", TIMEOUT)


def insist(lab, op, **args):
    """Ask until the call succeeds. A daemon with no disk or no descriptors rightly refuses it."""
    refusals = []

    def attempt():
        try:
            return call_daemon(lab, op, **args)
        except EgressError as error:
            refusals.append(error)
            return None

    try:
        return wait_for(attempt, f"{op} to succeed", TIMEOUT)
    except TimeoutError as late:
        raise late from refusals[-1]


class Workload:
    """A workload has origins of its own, and runs `load.py` against them in one sandbox and run at a time."""

    def __init__(self, lab, name, hook, bytes_out):
        self.lab, self.name, self.hook, self.limit = lab, name, hook, bytes_out
        self.run = self.process = self.cgroup = None
        self._runs = self._received_before = 0
        install(lab, scripted_agent)
        install(lab, load)
        self._program = (PYTHON, "-m", load.__name__, name)  # Commands start in the lab's folder.
        self._progress = lab.scratch / name
        self._progress.mkdir()
        self._progress.chmod(0o777)

        zone, world = f"{name}.example.test", lab.world
        world.dns.set(f"*.names.{zone}", world.new_address(), ttl=1)
        self._datagrams = world.udp(f"direct.{zone}", 7, answer=lambda _: None)
        self._streams = [
            world.tcp(f"direct.{zone}", 7),
            world.tls(f"tunnel.{zone}"),
            world.http(f"api.{zone}"),
        ]
        self.addresses = {origin.address for origin in self._streams}
        rules = [
            {"id": "direct", "destination": [f"tcp://direct.{zone}:7", f"udp://direct.{zone}:7"]},
            {"id": "tunnel", "destination": [f"tunnel.{zone}", f"*.names.{zone}"]},
            {
                "id": "api",
                "destination": f"http://api.{zone}/allowed",
                "methods": ["POST"],
                "justification": "x",
            },
        ]
        budget = {"bytes_out": bytes_out}
        self._contract = lab.write(
            f"{name}.yaml", json.dumps({"version": 1, "agent": name, "budget": budget, "rules": rules})
        )

    def start(self):
        """Start the next run, which has a task of its own."""
        self._runs += 1
        self.run, self._received_before = f"{self.name}-{self._runs}", self._received()
        lab, command = self.lab, (*self._program, self._progress, LONGEST_LOAD)
        flags = self.flags = {"contracts": [str(self._contract)], "id": self.run, "task": self.run}
        if self.hook == "run":
            policy = ("-c", self._contract, "--id", self.run, "--task", self.run, "--user", "nobody")
            self.process = lab.egress_popen("run", *policy, "--", *command)
        elif self.hook == "cgroup":
            cgroup = self.cgroup = self.cgroup or lab.cgroup()
            cgroup.mkdir(exist_ok=True)
            insist(lab, "attach", flags=flags, cgroup=str(cgroup))
            self.process = lab.popen(*command, user="nobody", cgroup=cgroup)
        else:
            guest = lab.guest()
            insist(lab, "attach", flags=flags, interface=guest.interface)
            self.process = guest.popen(*command, user="nobody")

    def start_unenforced(self):
        self.process = self.lab.popen(*self._program, self._progress, 60, user="nobody")

    def stop(self):
        """End the load, and give the payload bytes that the origins got from this run."""
        self.errors = self.process.communicate(timeout=TIMEOUT)[1]
        if self.run and self.hook != "run":
            insist(self.lab, "finish", run=self.run)
            insist(self.lab, "detach", run=self.run)
        return self._received() - self._received_before

    def destroy(self):
        """Kill the load and remove its cgroup, as systemd does with a unit that it restarts."""
        remove_cgroup(self.cgroup)
        self.process.communicate(timeout=TIMEOUT)
        return self._received() - self._received_before

    def done(self, kind):
        """Return how many steps of this kind have succeeded, over all the workload's runs."""
        counter = self._progress / kind
        return counter.stat().st_size if counter.exists() else 0

    def requests(self):
        """Return the path of each request that its HTTP origin has received."""
        return [request.path for request in self._streams[-1].requests]

    def received_by_host(self):
        direct, tunnel, api = (origin.received for origin in self._streams)
        sizes = {"direct": direct + self._datagrams.received, "tunnel": tunnel, "api": api}
        return {f"{label}.{self.name}.example.test": size for label, size in sizes.items()}

    def _received(self):
        return sum(origin.received for origin in (self._datagrams, *self._streams))
