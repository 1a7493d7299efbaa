"""Each class here starts a scripted agent, as the user `nobody`, in one kind of sandbox.

    Launched(lab, "--allow", "api.test")      # The agent is the command of `ebpf-egress run`.
    InCgroup(lab, "--allow", "api.test")      # The agent's cgroup is given to `ebpf-egress attach`.
    InCgroup(lab)                             # No run is attached yet, so this also serves as a control.

`BehindVeth` and `InContainer` take flags as `InCgroup` does.
"""

import contextlib

from tests.support.agent import Agent, agent_command
from tests.support.internals import call_daemon
from tests.support.runc import Container

USER = "nobody"


class Sandbox(Agent):
    """This is an agent together with its run, whose id is `id`. `host` is its network namespace."""

    splices_tunnels = False

    def __init__(self, lab, host, process):
        self.host = host
        super().__init__(lab, process)

    def unenforced(self):
        """Start another agent that reaches the network in the same way, but under no run."""
        return InCgroup(self.lab)

    def status(self):
        return self.lab.status(self.id)

    def used(self, dimension):
        return self.status()["budget"][dimension]["used"]

    def events(self, **fields):
        return self.lab.events(run_id=self.id, **fields)

    def denial(self, **fields):
        """Wait for the run's first denial that has these fields, and return its event."""
        return self.lab.wait_event(run_id=self.id, event="decision", decision="deny", **fields)

    def ending(self):
        """Wait for the run to end, and return that event."""
        return self.lab.wait_event(run_id=self.id, event="run_ended")


class Launched(Sandbox):
    """The agent is the command of `ebpf-egress run`."""

    def __init__(self, lab, *flags, id=None):
        words = "run", "--user", USER, *_id_flag(id), *flags, "--", *agent_command(lab)
        super().__init__(lab, lab, lab.egress_popen(*words))

    def finish(self):
        """Complete the run, and return the event of its end."""
        assert self.exit() == 0
        return self.ending()

    def exit_status(self):
        """Let the agent exit, and return the status with which `run` exits."""
        return self.exit()


class Attachable(Sandbox):
    """The agent is started first and a run is attached to it afterwards, so it outlives its run.

    `target` names the sandbox as `ebpf-egress attach` takes it, for example `("cgroup", path)`.
    """

    def __init__(self, lab, host, process, target, flags, id):
        super().__init__(lab, host, process)
        self._target = target
        if flags:
            self.attach(*_id_flag(id), *flags)

    def attach(self, *flags):
        kind, name = self._target
        self.id = self.lab.egress("attach", f"--{kind}", name, *flags, check=True).stdout.strip()

    @contextlib.contextmanager
    def under(self, **flags):
        """Attach a run to a cgroup or a veth for the length of a `with` block, and give its id.

        This calls the daemon directly, which is quick enough for a test that needs dozens of runs.
        """
        self.id = call_daemon(self.lab, "attach", flags=flags, **dict([self._target]))["id"]
        try:
            yield self.id
        finally:
            call_daemon(self.lab, "revoke", run=self.id)
            call_daemon(self.lab, "detach", run=self.id)

    def finish(self):
        """Complete the run, and return the event of its end."""
        self.lab.egress("finish", self.id, check=True)
        return self.ending()

    def exit_status(self):
        """Wait for the run to end, and return the status with which `ebpf-egress wait` exits."""
        return self.lab.egress("wait", self.id).returncode


class InCgroup(Attachable):
    """The agent is in a cgroup of its own on the node."""

    def __init__(self, lab, *flags, id=None):
        self.cgroup = lab.cgroup()
        process = lab.popen(*agent_command(lab), user=USER, cgroup=self.cgroup)
        super().__init__(lab, lab, process, ("cgroup", str(self.cgroup)), flags, id)


class BehindVeth(Attachable):
    """The agent has its own network namespace, and the run is attached to the node's end of its veth."""

    splices_tunnels = True

    def __init__(self, lab, *flags, id=None, bridged=False):
        guest = lab.guest(bridged=bridged)
        process = guest.popen(*agent_command(lab), user=USER)
        super().__init__(lab, guest, process, ("interface", guest.interface), flags, id)

    def unenforced(self):
        return BehindVeth(self.lab)


class InContainer(Attachable):
    """The agent is in a runc container on the node's bridge."""

    splices_tunnels = True

    def __init__(self, lab, *flags, id=None):
        self.container = container = Container(lab).start()
        process = container.popen(*agent_command(lab), user=USER)
        super().__init__(lab, container.guest, process, ("container", container.reference), flags, id)

    def unenforced(self):
        return BehindVeth(self.lab, bridged=True)


KINDS = {"run": Launched, "cgroup": InCgroup, "veth": BehindVeth, "runc": InContainer}


def _id_flag(id):
    return ("--id", id) if id else ()
