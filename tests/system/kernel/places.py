"""A sandbox with `prober.py` in it, which one run after another is attached to."""

import contextlib
import json
from pathlib import Path

from ebpf_egress.client import transport

PROBER = Path(__file__).with_name("prober.py")


class Place:
    def __init__(self, lab, kind):
        self._lab = lab
        command = "/usr/bin/python3", "-IS", lab.write("prober.py", PROBER.read_bytes())
        if kind == "cgroup":
            self._where = {"cgroup": lab.cgroup()}
            self._prober = lab.popen(*command, user="nobody", **self._where)
        else:
            guest = lab.guest()
            self._where = {"interface": guest.interface}
            self._prober = guest.popen(*command, user="nobody")
        self.do([])  # it is in its place

    def do(self, calls):
        print(json.dumps(calls), file=self._prober.stdin, flush=True)
        line = self._prober.stdout.readline()
        assert line, self._prober.stderr.read()
        return json.loads(line)

    def ask(self, op, **arguments):
        """Unlike the public client, this never starts a daemon, which would be outside the lab."""
        return transport.call(op, config=str(self._lab.config), **arguments)

    @contextlib.contextmanager
    def under(self, **flags):
        run = self.ask("attach", flags=flags, **self._where)["id"]
        try:
            yield run
        finally:
            self.ask("revoke", run=run)
            self.ask("detach", run=run)
