"""Manages the controlling terminal, which `run` shares with its command.

The command normally stays in our process group, so that a pipeline or a script is one job, as it would be
without us. But that group has no number inside the PID namespace, and a shell needs one for job control.
So with the terminal on both standard input and output, the command is a job of its own.
"""

import os
import signal
import termios

from ebpf_egress.launcher import syscalls

_LOCAL_MODES = 3


class Terminal:
    """Use it with SIGTTOU blocked. With no terminal, or after a hang-up, nothing here has any effect."""

    def __init__(self) -> None:
        try:
            self._descriptor = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            self._descriptor = -1
        self.present = self._descriptor >= 0
        self.interactive = _foreground_job(0) is not None and os.isatty(1)
        self._modes_at_start = self._modes() if self.ours else None
        self._forwarder = 0
        self._restore_raw_keys = False

    @property
    def ours(self) -> bool:
        return _foreground_job(self._descriptor) == os.getpgrp()

    def take_back(self, reset: bool) -> None:
        """Take the terminal once the sandbox is gone. `reset` undoes the modes that a killed program left."""
        job = _foreground_job(self._descriptor)
        try:
            if job and not _exists(job):
                os.tcsetpgrp(self._descriptor, os.getpgrp())
            if reset and self.interactive and self.ours and self._modes_at_start:
                termios.tcsetattr(self._descriptor, termios.TCSANOW, self._modes_at_start)
        except (OSError, termios.error):
            return

    def forward_interrupts(self, cgroup: str) -> None:
        """While a frozen job has the terminal, have its Ctrl-C sent to us as well.

        Taking the terminal instead would fail the read that a thawed shell resumes before we could give it
        back. So a child of ours joins that job.
        """
        job = _foreground_job(self._descriptor)
        if not job or not (self.ours or _has_member(cgroup, job)):
            return
        self._restore_raw_keys = self._switch_signal_keys(True)
        if self.ours:
            return
        supervisor = os.getpid()
        self._forwarder = os.fork()
        if self._forwarder == 0:
            try:
                syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
                os.setpgid(0, job)
                if os.getppid() == supervisor:
                    os.kill(supervisor, signal.sigwait({signal.SIGINT, signal.SIGHUP}))
            finally:
                os._exit(0)

    def stop_forwarding_interrupts(self) -> None:
        """End the forwarder. The PID namespace cannot end while that is in one of its process groups."""
        if self._forwarder:
            os.kill(self._forwarder, signal.SIGKILL)
            os.waitpid(self._forwarder, 0)
        if self._restore_raw_keys:
            self._switch_signal_keys(False)
        self._forwarder, self._restore_raw_keys = 0, False

    def _modes(self) -> "termios._AttrReturn | None":
        try:
            return termios.tcgetattr(self._descriptor)
        except termios.error:
            return None

    def _switch_signal_keys(self, on: bool) -> bool:
        """Set ISIG, which a full-screen program clears to read Ctrl-C, and say whether that changed it."""
        modes = self._modes()
        if modes is None or bool(modes[_LOCAL_MODES] & termios.ISIG) == on:
            return False
        modes[_LOCAL_MODES] ^= termios.ISIG
        termios.tcsetattr(self._descriptor, termios.TCSANOW, modes)
        return True


def _foreground_job(descriptor: int) -> int | None:
    try:
        return os.tcgetpgrp(descriptor)
    except OSError:
        return None


def _exists(job: int) -> bool:
    try:
        os.killpg(job, 0)
    except ProcessLookupError:
        return False
    return True


def _has_member(cgroup: str, job: int) -> bool:
    try:
        with open(f"{cgroup}/cgroup.procs", "rb") as members:
            return any(os.getpgid(int(pid)) == job for pid in members)
    except OSError:
        return False  # The cgroup is being killed.
