"""A lab's daemon, whichever command started it on demand, from the moment that it takes its lock."""

import os
import re
import select
import signal
import subprocess
import time
from pathlib import Path

from ebpf_egress.config import paths
from ebpf_egress.lab import wait_for
from tests.system.resilience.lanes import PATIENCE

QUIET = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)


class Daemon:
    def __init__(self, lab):
        self.start_seconds = 0  # from the lock to the control socket, when last seen
        self._lab = lab
        self._summoner = None
        self._pid = None

    def await_starting(self):
        """One that is there already must be the one last seen: none may die but by `end`."""
        pid = wait_for(self._holder_or_summon, "a daemon", PATIENCE)
        assert self._pid in (None, pid), self.output()
        self._pid = pid
        return pid

    def await_ready(self):
        pid, began = self.await_starting(), time.monotonic()
        if self._lab.daemon_pid() != pid:
            wait_for(lambda: self._lab.daemon_pid() == pid or self._holder() != pid, "its socket", PATIENCE)
            self.start_seconds = time.monotonic() - began
        assert self._holder() == pid, self.output()
        return pid

    def end(self, signal_number):
        process = os.pidfd_open(self._pid)
        try:
            assert self._holder() == self._pid, self.output()
            signal.pidfd_send_signal(process, signal_number)
            gone = select.poll()
            gone.register(process)
            assert gone.poll(PATIENCE * 1000), self.output()
        finally:
            os.close(process)
        self._pid = None

    def output(self):
        return (self._lab.state_dir / paths.DAEMON_OUTPUT).read_text()

    def _holder_or_summon(self):
        if not (pid := self._holder()) and (self._summoner is None or self._summoner.poll() is not None):
            self._summoner = self._lab.egress_popen("revoke", "no-such-run", **QUIET)
        return pid

    def _holder(self):
        lock = self._lab.state_dir / paths.DAEMON_LOCK
        if not lock.exists():
            return None
        file = lock.stat()
        place = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
        # The table is read in pieces, and can lose a line when another lock goes meanwhile.
        for _ in range(3):
            if held := re.search(rf"WRITE +(\d+) {place} ", Path("/proc/locks").read_text()):
                return int(held[1])
        return None
