import contextlib
import itertools
import os
import re
import select
import textwrap
import time
from pathlib import Path

PYTHON = "/usr/bin/python3"  # the virtual environment's may be out of an ordinary user's reach
TIMEOUT_SECONDS = 30
_numbers = itertools.count(1)


def unique(prefix):
    return f"{prefix}-{next(_numbers)}"


def run_words(*command, flags=(), user="nobody"):
    """Return the arguments of a `run`. By default it may reach one name, which does not exist."""
    policy = () if {"--allow", "-c"} & set(flags) else ("--allow", "nowhere.test")
    return ["run", *policy, *flags, *(("--user", user) if user else ()), "--", *command]


def run(lab, *command, flags=(), user="nobody", **options):
    return lab.egress(*run_words(*command, flags=flags, user=user), **options)


def start(lab, *command, flags=(), user="nobody", **options):
    """Start a command that prints `ready`, and wait for that."""
    process = lab.egress_popen(*run_words(*command, flags=flags, user=user), **options)
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return process


def python(source):
    return PYTHON, "-uSc", textwrap.dedent(source)


def shell(script):
    return "sh", "-c", textwrap.dedent(script)


def members(lab, text):
    """List the processes in the node's runs whose command line holds `text`."""
    found = []
    for procs in lab.cgroup_parent.rglob("cgroup.procs"):
        with contextlib.suppress(OSError):
            for pid in procs.read_text().split():
                if text in Path(f"/proc/{pid}/cmdline").read_text():
                    found.append(int(pid))
    return found


def state_of(pid):
    """Return the letter that ps shows, or None for a process that has ended."""
    try:
        letter = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if letter in "ZX" else letter


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


class Screen:
    """A program runs on a terminal of its own, and the test types at it."""

    def __init__(self, lab, *words):
        self.master, slave = os.openpty()
        lab.site.cleanup.callback(self.hang_up)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        # A pytest that a script started in the background ignores SIGINT, and its children would too.
        login = ("setsid", "--ctty", "env", "--default-signal=INT,QUIT,HUP")
        self.process = lab.popen(*login, *words, env={"TERM": "dumb"}, **streams)
        os.close(slave)
        self.text, self._seen = "", 0

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        """Wait for this to appear after what was last expected."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (found := re.compile(pattern).search(self.text, self._seen)):
            ready = select.select([self.master], [], [], max(0, deadline - time.monotonic()))[0]
            assert ready and self._read(), f"no {pattern!r} in:\n{self.text}"
        self._seen = found.end()
        return found

    def wait(self):
        status = self.process.wait(TIMEOUT_SECONDS)
        while select.select([self.master], [], [], 0)[0] and self._read():
            pass
        return status

    def hang_up(self):
        if self.master >= 0:
            os.close(self.master)
            self.master = -1

    def _read(self):
        try:
            self.text += os.read(self.master, 65536).decode(errors="replace").replace("\r", "")
        except OSError:
            return False
        return True
