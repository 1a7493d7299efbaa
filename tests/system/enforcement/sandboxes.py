"""The kinds of sandbox that we enforce on, behind one face, each with `agent.py` running inside."""

import contextlib
import functools
import json
import time
import uuid
from pathlib import Path

from tests.support.runc import Container

AGENT = Path(__file__).with_name("agent.py")


class Refused(Exception):
    """The agent's call failed, and not by running out of time."""


class Agent:
    """Calls the functions of `agent.py` in a running copy of it: `agent.say("db.test", 5432)`."""

    def __init__(self, process):
        self.process = process
        assert process.stdout.readline() == "ready\n", process.stderr.read()

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def attempt(self, name, *arguments, **options):
        """For a send that only the far side can judge: an interface's hook gives the sender no error."""
        with contextlib.suppress(Refused):
            self._call(name, *arguments, **options)

    def _call(self, name, *arguments, **options):
        print(json.dumps([name, arguments, options]), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, f"the agent is gone: {self.process.stderr.read()}"
        outcome, value = json.loads(line)
        assert outcome != "timeout", f"{name} hung, where it should work or be refused: {value}"
        if outcome == "refused":
            raise Refused(value)
        return value


def agent_command(lab):
    return "/usr/bin/python3", "-IS", lab.write("agent.py", AGENT.read_bytes())


def in_time(prepare):
    """Call `prepare(seconds)`, which must be done before something that it starts lapses after `seconds`.

    If the machine was too slow for that, it is called again with longer.
    """
    for seconds in (2, 10):
        lapses = time.monotonic() + seconds
        try:
            return prepare(seconds)
        except Exception:
            if time.monotonic() < lapses:
                raise
    return prepare(40)


class Sandbox(Agent):
    """An agent under a run. `host` is the network namespace that it lives in."""

    splices_tunnels = False

    def __init__(self, lab, *policy):
        self.lab, self.host = lab, lab
        self.id = f"r-{uuid.uuid4().hex[:8]}"
        super().__init__(self.start("--id", self.id, *policy))

    def start(self, *flags):
        raise NotImplementedError

    def unenforced(self):
        """The control: the same agent in the same kind of place, under no run."""
        return Agent(self.lab.popen(*agent_command(self.lab), user="nobody"))

    def status(self):
        return self.lab.status(self.id)

    def used(self, dimension):
        return self.status()["budget"][dimension]["used"]

    def events(self, **fields):
        return self.lab.events(run_id=self.id, **fields)

    def denial(self, **fields):
        return self.lab.wait_event(run_id=self.id, event="decision", decision="deny", **fields)

    def ending(self):
        return self.lab.wait_event(run_id=self.id, event="run_ended")

    def finish(self):
        self.lab.egress("finish", self.id, check=True)
        return self.ending()

    def exit_status(self):
        """What `run` exits with, or `wait` for a sandbox that we did not start."""
        return self.lab.egress("wait", self.id).returncode


class Launched(Sandbox):
    def start(self, *flags):
        # `isolate` keeps the agent alive past the run's end, to show what it can still do.
        options = ("--user", "nobody", "--on-terminal", "isolate")
        return self.lab.egress_popen("run", *options, *flags, "--", *agent_command(self.lab))

    def finish(self):
        assert self.exit_status() == 0
        return self.ending()

    def exit_status(self):
        self.process.communicate(timeout=30)
        return self.process.returncode


class AttachedCgroup(Sandbox):
    def start(self, *flags):
        cgroup = self.lab.cgroup()
        self.lab.egress("attach", "--cgroup", cgroup, *flags, check=True)
        return self.lab.popen(*agent_command(self.lab), user="nobody", cgroup=cgroup)


class AttachedVeth(Sandbox):
    splices_tunnels = True

    def start(self, *flags):
        self.host = self.lab.guest()
        self.lab.egress("attach", "--interface", self.host.interface, *flags, check=True)
        return self.host.popen(*agent_command(self.lab), user="nobody")

    def unenforced(self):
        return Agent(self.lab.guest().popen(*agent_command(self.lab), user="nobody"))


class AttachedContainer(Sandbox):
    """Under runc, on a bridge."""

    splices_tunnels = True

    def start(self, *flags):
        container = Container(self.lab).start()
        self.host = container.guest
        self.lab.egress("attach", "--container", container.reference, *flags, check=True)
        return container.popen(*agent_command(self.lab), user="nobody")

    def unenforced(self):
        return Agent(self.lab.guest(bridged=True).popen(*agent_command(self.lab), user="nobody"))


KINDS = {"run": Launched, "cgroup": AttachedCgroup, "veth": AttachedVeth, "runc": AttachedContainer}
