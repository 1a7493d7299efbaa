"""This part of `run` stays outside. It relays signals to the command, and its stops and exit status back."""

import _thread
import errno
import os
import select
import signal
from collections.abc import Callable

from ebpf_egress.errors import CannotEnforce, EgressError
from ebpf_egress.launcher import init, syscalls
from ebpf_egress.launcher.terminal import Terminal

_SI_KERNEL = 0x80
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_WANTS_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)


class Supervisor:
    """This runs one command, and needs a process with one thread to start it.

    `say` shows a message to the caller. The relayed signals stay blocked afterwards,
    so that a late one cannot cut short the run's closing.
    """

    def __init__(self, launch: init.Launch, say: Callable[[str], None]) -> None:
        self._launch, self._say = launch, say
        self._terminal = Terminal()
        self._frozen = False
        self._last_interrupt: int | None = None  # This is the si_code of the last SIGINT.
        self._outcome = -int(signal.SIGKILL)  # This stands unless init lives to report another.
        self._failure = ""
        self._unread = b""

    def run(self, on_started: Callable[[], None]) -> int:
        """Run the command, and give its status as a shell does once no process of the run is left.

        `on_started` is called with the relayed signals blocked, and may start threads.
        """
        self._start()
        try:
            on_started()
            self._watch()
        finally:
            self._terminal.stop_forwarding_interrupts()
            os.kill(self._init, signal.SIGKILL)
            os.waitpid(self._init, 0)
            self._terminal.take_back(reset=self._outcome < 0)
        if self._failure:
            raise CannotEnforce(self._failure)
        return self._outcome if self._outcome >= 0 else 128 - self._outcome

    def on_late_stop(self, act: Callable[[], None]) -> None:
        """Call `act`, in a thread, if we are told to stop after the command has ended by itself."""
        heeded = [number for number in _ENDING if signal.getsignal(number) != signal.SIG_IGN]

        def wait() -> None:
            signal.sigwait(heeded)
            try:
                act()
            except EgressError:
                return  # The call that is waiting for the run reports the same fault.

        if heeded and -self._outcome not in _ENDING:
            try:
                _thread.start_new_thread(wait, ())
            except RuntimeError:
                return  # The caller's limit of tasks may leave no room for it.

    def pass_on_interrupt(self) -> None:
        """If Ctrl-C killed the command, die of it too: only that stops the script or loop that called us."""
        if self._outcome != -signal.SIGINT:
            return
        kept_from_caller = self._last_interrupt is None and self._terminal.interactive and self._terminal.ours
        if kept_from_caller or self._last_interrupt == _SI_KERNEL:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            _signal_self(signal.SIGINT, whole_job=kept_from_caller)

    def _start(self) -> None:
        signal.signal(
            signal.SIGCHLD, signal.SIG_DFL
        )  # If it were ignored, there would be no status to wait for.
        mask: set[int] = set(signal.pthread_sigmask(signal.SIG_BLOCK, init.RELAYED))
        requests, self._requests = os.pipe()
        self._reports, reports = os.pipe()
        os.set_blocking(self._requests, False)
        own_job, foreground = self._terminal.interactive, self._terminal.ours
        try:
            cgroup = os.open(self._launch.cgroup, os.O_PATH)
            self._cgroup_events = os.open("cgroup.events", os.O_RDONLY, dir_fd=cgroup)
            self._init = syscalls.fork_into(cgroup)
        except OSError as error:
            remedy = {
                errno.EPERM: "; that takes root with CAP_SYS_ADMIN",
                errno.ENOSYS: "; that takes the clone3 call, which a container's seccomp profile may refuse",
            }.get(error.errno or 0, "")
            raise CannotEnforce(
                f"cannot start a process in {self._launch.cgroup}: {error.strerror}{remedy}"
            ) from error
        if self._init == 0:
            init.Init(self._launch, requests, reports, mask, own_job, foreground).main()
        for descriptor in (cgroup, requests, reports):
            os.close(descriptor)

    def _watch(self) -> None:
        events = select.poll()
        events.register(self._reports, select.POLLIN)
        events.register(syscalls.signal_descriptor(init.RELAYED), select.POLLIN)
        events.register(self._cgroup_events, select.POLLPRI)
        while True:
            ready = dict(events.poll())
            try:
                self._follow_freezer(b"frozen 1" in os.pread(self._cgroup_events, 256, 0))
            except OSError:  # The cgroup was removed, so init is gone. Its last reports may be unread.
                self._frozen = False
            while received := signal.sigtimedwait(init.RELAYED, 0):
                number = received.si_signo
                if self._frozen and number in _ENDING and signal.getsignal(number) != signal.SIG_IGN:
                    return
                self._relay(number, received.si_code)
            if self._reports in ready and not self._read_reports():
                return

    def _follow_freezer(self, frozen: bool) -> None:
        if frozen == self._frozen:
            return
        self._frozen = frozen
        if frozen:
            self._terminal.forward_interrupts(self._launch.cgroup)
            self._say("the command is frozen until an operator reauthorizes its run; interrupt to give up")
        else:
            self._terminal.stop_forwarding_interrupts()

    def _read_reports(self) -> bool:
        """Act on init's reports, and say whether init is still there."""
        data = os.read(self._reports, select.PIPE_BUF)
        *reports, self._unread = (self._unread + data).split(b"\0")
        for report in map(os.fsdecode, reports):
            kind, detail = report[0], report[1:]
            if kind == init.EXITED:
                self._outcome = int(detail)
            elif kind == init.STOPPED:
                self._stop_with_command(*map(int, detail.split()))
            elif kind == init.CANNOT_EXECUTE:
                self._say(detail)
            else:
                self._failure = detail
        return bool(data)

    def _relay(self, number: int, origin: int) -> None:
        if number == signal.SIGINT:
            self._last_interrupt = origin
        if number == signal.SIGCONT:
            self._continue()
        else:
            self._request(init.SIGNAL_COMMAND, number)

    def _stop_with_command(self, pid: int, number: int) -> None:
        """Stop too, so that the caller's shell gets its prompt back."""
        terminal = self._terminal
        if not terminal.present or not self._is_stopped(pid) or signal.SIGCONT in signal.sigpending():
            return
        if number in _WANTS_TERMINAL and terminal.interactive and terminal.ours:
            self._continue()  # `fg` on a running job hands over the terminal with no signal.
            return
        _signal_self(number if number in _WANTS_TERMINAL else signal.SIGTSTP, whole_job=terminal.interactive)
        # With no shell to continue us, the kernel discards our stop. Then undo the command's.
        if number == signal.SIGTSTP and signal.SIGCONT not in signal.sigpending():
            self._continue()

    def _is_stopped(self, pid: int) -> bool:
        """Check in /proc, since a report can be older than the `fg` that undid it. `pid` is the run's own."""
        try:
            with open(f"/proc/{self._init}/root/proc/{pid}/stat", "rb") as file:
                return file.read().rpartition(b")")[2].startswith(b" T")
        except OSError:
            return False

    def _continue(self) -> None:
        foreground = self._terminal.interactive and self._terminal.ours
        self._request(init.SIGNAL_IN_FOREGROUND if foreground else init.SIGNAL_JOB, signal.SIGCONT)

    def _request(self, request: int, number: int) -> None:
        try:
            os.write(self._requests, bytes((request, number)))
        except (BrokenPipeError, BlockingIOError):
            return  # Init is gone, or frozen with thousands of signals waiting.


def _signal_self(number: int, whole_job: bool) -> None:
    os.kill(0 if whole_job else os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})
