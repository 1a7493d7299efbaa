"""This is the test's end of `scripted_agent.py`. `tests.support.sandboxes` starts one in a sandbox.

    agent.echo("db.test", 7) == "ok"                        # An action that fails raises an exception.
    agent.attempt("echo", "192.0.2.1", 7) == "EPERM"        # An attempt returns the error's name instead.

To teach the agent something new, add an `@action` to `scripted_agent.py`.
"""

import functools
import socket
import uuid
from pathlib import Path

from tests.support import scripted_agent
from tests.support.scripted_agent import ACTIONS, TIMED_OUT, decode, encode

PYTHON = "/usr/bin/python3"


class Refused(ConnectionError):
    """An action failed, and not by running out of time."""


class Failure(str):
    """This is the name of the error with which an action failed.

    It is an errno name such as "EPERM", "unresolved" or "SERVFAIL" for a lookup, or an exception's class.
    """

    description = ""


def refused(outcome):
    """Say whether an attempt was refused outright. A flow that only hangs has not been stopped."""
    return outcome == 403 or (isinstance(outcome, Failure) and outcome != TIMED_OUT)


def install(lab, module):
    """Copy a module into the lab's folder, where an unprivileged user can read it, and return its path.

    It keeps its package's folders, so a program that has the lab's folder on its path can import it.
    """
    name = module.__name__.replace(".", "/") + ".py"
    path = lab.dir / name
    return path if path.exists() else lab.write(name, Path(module.__file__).read_bytes())


def agent_command(lab):
    return PYTHON, "-IS", install(lab, scripted_agent)


class Agent:
    """An instance drives one running scripted agent, and has each of the agent's actions as a method."""

    def __init__(self, lab, process):
        self.lab, self.process = lab, process
        self.id = self.run_id()  # The first answer also shows that the process is up and in its sandbox.

    def __getattr__(self, name):
        if name not in ACTIONS:
            raise AttributeError(name)
        return functools.partial(self._require, name)

    def attempt(self, action, *arguments, **options):
        """Do an action, and return its result or its `Failure`."""
        self.begin(action, *arguments, **options)
        return self.outcome()

    def begin(self, action, *arguments, **options):
        """Ask for an action without waiting for it, for when the agent may be frozen or killed meanwhile."""
        self.process.stdin.write(encode([action, arguments, options]))
        self.process.stdin.flush()

    def outcome(self):
        """Wait for the earliest action that was begun, and return its result or its `Failure`."""
        line = self.process.stdout.readline()
        assert line, f"the agent exited {self.process.wait(60)}: {self.process.stderr.read()}"
        kind, value, *rest = decode(line)
        if kind == "result":
            return value
        failure = Failure(value)
        (failure.description,) = rest
        return failure

    def addresses(self, name):
        """Return a name's addresses, which are none for NXDOMAIN. Any other failure fails the test."""
        outcome = self.attempt("resolve", name)
        if outcome == "unresolved":
            return []
        assert not isinstance(outcome, Failure), f"{name}: {outcome.description}"
        return outcome

    def reaches(self, address, port, writes=(b"hello",), **options):
        """Say whether an echo server sends these writes back. A time-out fails the test."""
        try:
            return self.echo_writes(address, port, writes, **options) == "ok"
        except Refused:
            return False

    def take_socket(self, host, port):
        """Have the agent connect, and return its socket, so that the test can use any client library on it.

        A socket stays under the enforcement of the cgroup in which it was made, whoever holds it.
        """
        handle, path = self.connect(host, port), self.lab.scratch / f"{uuid.uuid4().hex}.sock"
        with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
            path.chmod(0o777)
            self.pass_socket(handle, path)
            path.unlink()
            with listener.accept()[0] as channel:
                _, (descriptor,), _, _ = socket.recv_fds(channel, 1, 1)
        sock = socket.socket(fileno=descriptor)
        sock.settimeout(scripted_agent.TIMEOUT)
        return sock

    def exit(self):
        """Let the agent exit, and return the exit status of its process, or of the `run` that started it."""
        self.process.communicate(timeout=60)
        return self.process.returncode

    def _require(self, action, *arguments, **options):
        outcome = self.attempt(action, *arguments, **options)
        if not isinstance(outcome, Failure):
            return outcome
        call = f"{action}{arguments!s:.400}"
        assert outcome != TIMED_OUT, f"{call} hung, where it should work or be refused"
        raise Refused(f"{call}: {outcome.description}")
