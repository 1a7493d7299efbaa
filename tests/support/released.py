"""Drives the checkout, and the released commit that scripts/setup.d/released.sh installs, in one way."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.paths import REPOSITORY

INSTALLED = (REPOSITORY / ".cache/released").resolve()


@dataclass(frozen=True)
class Release:
    name: str
    interpreter: Path
    source: Path

    @property
    def python(self):
        """Isolated mode ignores the working directory and PYTHONPATH, which may hold the other release."""
        return [str(self.interpreter), "-I"]

    @property
    def program(self):
        return [*self.python, "-m", "ebpf_egress"]

    @property
    def package(self):
        """The folder that its interpreter imports, even when it is started in the checkout."""
        command = [*self.python, "-c", "import ebpf_egress; print(*ebpf_egress.__path__)"]
        return Path(subprocess.check_output(command, cwd=REPOSITORY, text=True).strip()).resolve()

    def ask(self, script, question=None, lab=None):
        """Run a script that reads JSON and prints JSON, on the lab's node if there is one."""
        command, text = [*self.python, script], json.dumps(question, default=str)
        if lab:
            done = lab.run(*command, input=text, timeout=150)
        else:
            done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, f"{script} failed under the {self.name} release:\n{done.stderr}"
        return json.loads(done.stdout)

    def start_daemon(self, lab):
        """Start this release's daemon, and leave the lab's commands with the release that they had."""
        commands, lab.program = lab.program, self.program
        lab.env.pop("PYTHONPATH", None)  # The daemon's own children are not isolated.
        lab.start_daemon()
        lab.program = commands
        assert self.runs_daemon_of(lab)

    def runs_daemon_of(self, lab):
        return Path(f"/proc/{lab.daemon_pid()}/cmdline").read_text().startswith(f"{self.interpreter}\0")


OLD = Release("old", INSTALLED / "venv/bin/python", INSTALLED / "source")
NEW = Release("new", Path(sys.executable), REPOSITORY)
