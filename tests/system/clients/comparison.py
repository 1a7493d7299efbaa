"""Does a client's work in one lab, unenforced or in a sandbox, and gives what came of it."""

import itertools
import subprocess
from typing import NamedTuple

from ebpf_egress.pki.trust import BUNDLE_VARIABLES
from tests.support.contracts import contract_flags
from tests.system.clients.apps import BLOB
from tests.system.clients.services import Services

WORK_SECONDS = 300
_numbers = itertools.count(1)


class Outcome(NamedTuple):
    """`requests` has each distinct request that the server got: its line and the names of its headers."""

    status: int
    printed: list[str]
    requests: set[tuple[str, ...]]


class Comparison:
    """`control` is the host on which the unenforced client runs."""

    def __init__(self, lab, control):
        self.lab, self._control = lab, control
        self._services = Services(lab)
        self._unenforced = {}
        lab.start_daemon()
        self._node_ca = lab.write("node-ca.pem", lab.egress("ca", check=True).stdout)

    def unenforced(self, work):
        if work.script not in self._unenforced:
            self._unenforced[work.script] = self._do(work, self._control.run, [self.lab.ca.path])
        return self._unenforced[work.script]

    def enforced(self, work, sandbox, rule, *more_flags):
        """Return the run's id and the outcome. Only `run` gives its command the trust stores by itself."""
        lab, run_id = self.lab, f"work-{next(_numbers)}"
        flags = ("--id", run_id, *contract_flags(lab, rule), *more_flags)
        if sandbox == "run":
            launch = lambda *words, **options: lab.egress("run", *flags, "--", *words, **options)  # noqa: E731
            return run_id, self._do(work, launch, [])
        guest = lab.guest()
        try:
            lab.egress("attach", "--interface", guest.interface, *flags, check=True)
            outcome = self._do(work, guest.run, [lab.ca.path, self._node_ca])
            lab.egress("finish", run_id)
        finally:
            guest.close()
        return run_id, outcome

    def _do(self, work, launch, roots):
        requests = self._services.prepare(work.host)
        home = self.lab.scratch / f"home-{next(_numbers)}"
        home.mkdir()
        (home / "blob").write_bytes(BLOB)
        variables = {"HOME": str(home), "TMPDIR": str(home), "LAB": str(self.lab.dir)}
        if roots:
            variables |= _install(roots, home, for_browser="chromium" in work.script)
        done = launch("sh", "-ec", work.script, env=variables, cwd=home, timeout=WORK_SECONDS)
        print(done.stderr[-3000:])
        seen = {
            (each.method, each.path, each.headers["X-Protocol"], *sorted(map(str.lower, each.headers)))
            for each in requests
        }
        return Outcome(done.returncode, done.stdout.split(), seen)


def _install(roots, home, for_browser):
    """Make the clients trust these roots, as an image's author would, and return the variables for that."""
    (home / "roots.pem").write_bytes(b"".join(root.read_bytes() for root in roots))
    if for_browser:
        (database := home / ".pki/nssdb").mkdir(parents=True)
        for root in roots:
            add = ["certutil", "-d", f"sql:{database}", "-A", "-n", root.name, "-t", "C,,", "-i", root]
            subprocess.run(add, check=True)
    return dict.fromkeys(BUNDLE_VARIABLES, str(home / "roots.pem"))
