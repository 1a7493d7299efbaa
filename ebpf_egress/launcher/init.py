"""Runs as process 1 of the run: it starts the command, reaps orphans, and ends all the others as it exits.

The supervisor sends it requests down one pipe, two bytes each: whom to signal, and with which signal.
It sends reports up another, each ending in a zero byte: a letter, then the detail.
"""

from __future__ import annotations

import os
import select
import signal

from ebpf_egress.errors import EgressError
from ebpf_egress.launcher import inheritance, syscalls, trust, view
from ebpf_egress.launcher.user import User

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ebpf_egress.model.replies import LaunchReply

SIGNAL_COMMAND, SIGNAL_JOB, SIGNAL_IN_FOREGROUND = range(3)
STOPPED, EXITED, CANNOT_ENFORCE, CANNOT_EXECUTE = "S", "X", "E", "C"

_STOPS: set[int] = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
RELAYED: set[int] = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGWINCH, signal.SIGCONT, *_STOPS),
}


class Launch:
    """This holds the command to start, its user, and the daemon's terms for confining it."""

    def __init__(self, command: list[str], user: User, reply: LaunchReply) -> None:
        self.command, self.user, self.cgroup = command, user, reply["cgroup"]
        self.environment = inheritance.environment(user, reply["env"])
        self.added = reply["env"]
        self.files, self.mounts, self.hide = reply["files"], reply["mounts"], reply["hide"]
        self.seccomp = bytes.fromhex(reply["seccomp"])


class Init:
    """`own_job` gives the command a process group; `foreground` gives that the terminal on standard input."""

    def __init__(
        self, launch: Launch, requests: int, reports: int, mask: set[int], own_job: bool, foreground: bool
    ) -> None:
        self._launch, self._requests, self._reports = launch, requests, reports
        self._mask, self._own_job, self._foreground = mask, own_job, foreground
        self._command = 0

    def main(self) -> None:
        """Call this in the new process, with RELAYED blocked. It never returns."""
        try:
            self._prepare()
            self._command = os.fork()
            if self._command == 0:
                self._execute()
            else:
                self._serve()
        except EgressError as error:
            self._report(CANNOT_ENFORCE, error)
        except Exception as error:
            self._report(CANNOT_ENFORCE, f"cannot confine the command: {error}")
        finally:
            os._exit(1)

    def _report(self, kind: str, detail: object) -> None:
        os.write(self._reports, os.fsencode(f"{kind}{detail}")[: select.PIPE_BUF - 1] + b"\0")

    def _prepare(self) -> None:
        # Had the supervisor died before this line, the end of the request pipe would show that.
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
        launch = self._launch
        inheritance.close_descriptors({self._requests, self._reports}, launch.hide)
        view.build(launch.user, launch.hide, launch.files, launch.mounts)
        # Our arguments hold the budget. And a signal sent to `run` by name must not come here too,
        # where it would pass for one sent to the whole process group.
        syscalls.erase_command_line()
        syscalls.prctl(syscalls.PR_SET_NAME, b"egress-init")
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)

    def _execute(self) -> None:
        launch = self._launch
        if self._own_job:
            os.setpgid(0, 0)
            if self._foreground:
                os.tcsetpgrp(0, os.getpid())
        launch.user.become()
        launch.environment |= trust.trust_variables(launch.environment, launch.added)
        syscalls.scope_abstract_sockets()
        syscalls.load_seccomp(launch.seccomp)
        # Undo what Python did to these at its start.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        try:
            syscalls.execute(launch.command, launch.environment)
        except OSError as error:
            name = launch.command[0]
            # A folder of PATH that this user may not search gives EACCES too.
            folders = os.environ.get("PATH", os.defpath).split(":")
            missing = "/" not in name and not any(os.path.isfile(os.path.join(f, name)) for f in folders)
            self._report(CANNOT_EXECUTE, f"{name}: {'command not found' if missing else error.strerror}")
            os._exit(127 if missing or isinstance(error, FileNotFoundError) else 126)

    def _serve(self) -> None:
        while signal.sigtimedwait(RELAYED, 0):
            pass  # These were sent before there was a command to get them.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
        events = select.poll()
        events.register(syscalls.signal_descriptor({signal.SIGCHLD}), select.POLLIN)
        events.register(self._requests, select.POLLIN)
        while self._reap():
            if self._requests in dict(events.poll()):
                request = os.read(self._requests, 2)
                if not request:
                    return
                self._deliver_signal(*request)

    def _reap(self) -> bool:
        """Collect the children that have exited or stopped, and say whether the command is still there."""
        signal.sigtimedwait({signal.SIGCHLD}, 0)
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            if pid == 0:
                return True
            if pid == self._command and os.WIFSTOPPED(status):
                self._report(STOPPED, f"{pid} {os.WSTOPSIG(status)}")
            elif pid == self._command:
                self._report(EXITED, os.waitstatus_to_exitcode(status))
                return False

    def _deliver_signal(self, request: int, number: int) -> None:
        # We stay in the supervisor's process group, so a copy here means that the signal went to all of
        # that group. The kernel signals a group's newest members first: ours came before the supervisor's.
        sent_to_group = signal.sigtimedwait({number}, 0) is not None
        job = os.getpgid(self._command)
        if job == os.getpgrp():
            if not sent_to_group and not _overtaken(number):
                os.kill(self._command, number)
            return
        if request == SIGNAL_IN_FOREGROUND:
            try:  # noqa: SIM105 (contextlib is too slow to import)
                os.tcsetpgrp(0, job)
            except OSError:
                pass  # The terminal hung up, or the command left its session.
        if sent_to_group or request != SIGNAL_COMMAND:
            os.killpg(job, number)
        else:
            os.kill(self._command, number)


def _overtaken(number: int) -> bool:
    """Say whether the group has since got this signal's opposite. SIGCONT and the stops erase each other."""
    pending = signal.sigpending()
    if number == signal.SIGCONT:
        return not _STOPS.isdisjoint(pending)
    return number in _STOPS and signal.SIGCONT in pending
