"""This follows a lab's autostarted daemon from the moment that it takes its lock, whoever started it."""

import os
import re
import select
import signal
import subprocess
import time
from pathlib import Path

from ebpf_egress.lab import wait_for
from tests.support.internals import DAEMON_LOCK, DAEMON_OUTPUT
from tests.system.resilience.workloads import TIMEOUT

QUIET = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)


class WatchedDaemon:
    def __init__(self, lab):
        self.start_seconds = 0  # This is how long the last start took, from the lock to the control socket.
        self._lab = lab
        self._starter = None
        self._pid = None

    def await_starting(self):
        """Wait until a daemon holds the lock. It must be the one last seen, since only `end` may stop one."""
        pid = wait_for(self._holder_or_autostart, "a daemon", TIMEOUT)
        assert self._pid in (None, pid), self.output()
        self._pid = pid
        return pid

    def await_ready(self):
        pid, began = self.await_starting(), time.monotonic()
        if self._lab.daemon_pid() != pid:
            wait_for(lambda: self._lab.daemon_pid() == pid or self._holder() != pid, "its socket", TIMEOUT)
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
            assert gone.poll(TIMEOUT * 1000), self.output()
        finally:
            os.close(process)
        self._pid = None

    def output(self):
        return (self._lab.state_dir / DAEMON_OUTPUT).read_text()

    def _holder_or_autostart(self):
        if not (pid := self._holder()) and (self._starter is None or self._starter.poll() is not None):
            self._starter = self._lab.egress_popen("revoke", "no-such-run", **QUIET)
        return pid

    def _holder(self):
        lock = self._lab.state_dir / DAEMON_LOCK
        if not lock.exists():
            return None
        file = lock.stat()
        inode = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
        # The table is read in pieces, and can lose a line when another lock goes meanwhile.
        for _ in range(3):
            if held := re.search(rf"WRITE +(\d+) {inode} ", Path("/proc/locks").read_text()):
                return int(held[1])
        return None
