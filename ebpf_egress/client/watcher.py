"""Restarts the daemon for as long as a `run` waits for its command. `run` imports this, so it stays light."""

from __future__ import annotations

import _socket
import _thread
import os
import select
import sys
import time

from ebpf_egress.client.connection import connect, find_state_dir
from ebpf_egress.config import paths
from ebpf_egress.errors import EgressError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

LOOK_AGAIN_SECONDS = 0.2
BACK_OFF_SECONDS = (0.5, 1, 2, 4, 8)
# Whoever started a daemon by hand gets this long to start the next, which saves a handover.
AFTER_CRASH_SECONDS = 0.5
AFTER_STOP_SECONDS = 3
# On a slow node, a rival would delay systemd's own start. This is within the descriptor store's 30 s.
UNDER_SYSTEMD_SECONDS = 20
AT_ONCE_SECONDS = 0.005

# Another release may have been installed since `run` started, so a new process calls what every release has.
# It holds the restart lock as its standard input, through the back-off too, so that all waiters back off.
_RESTART = """
import signal, sys, time
signal.pthread_sigmask(signal.SIG_SETMASK, ())
try:
    from ebpf_egress.node.summon import summon
    summon(None)
except Exception as error:
    print(" ".join(str(error).split()) or repr(error), flush=True)
    time.sleep(float(sys.argv[1]))
"""


class DaemonWatcher:
    """Its thread sleeps until the daemon exits. `say` shows a message to the caller."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._state_dir, self._say = find_state_dir(None), say
        self._failures = 0

    def start(self) -> None:
        """Start the thread, which keeps the caller's signal mask and ends with the process."""
        try:
            _thread.start_new_thread(self._watch, ())
        except RuntimeError as error:
            self._say(f"warning: this run will not restart the daemon if that dies: {error}")

    def _watch(self) -> None:
        time.sleep(LOOK_AGAIN_SECONDS)  # A short command is over by then, and pays nothing.
        pause: float | None = 0
        while pause is not None:
            wait, pause = pause, LOOK_AGAIN_SECONDS
            try:
                if link := self._await_daemon(wait):
                    self._failures = 0
                    pause = self._await_exit(link)
                else:
                    self._restart()
            except ProcessLookupError:
                continue  # The daemon exited just after we connected.
            except (EgressError, OSError) as error:
                pause = self._back_off()
                self._failed(str(error))

    def _await_daemon(self, seconds: float) -> _socket.socket | None:
        """Look for a daemon throughout the pause, so that each of its exits gets a pause of its own."""
        deadline = time.monotonic() + seconds
        while True:
            time.sleep(min(seconds, LOOK_AGAIN_SECONDS))
            if (link := connect(self._state_dir)) or (seconds := deadline - time.monotonic()) <= 0:
                return link

    def _await_exit(self, link: _socket.socket) -> float | None:
        """Wait until the daemon exits, and give the seconds to leave before restarting it.

        Give None if it is outside our PID namespace, since a daemon started in here would not see its runs.
        """
        pid = link.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED)
        link.close()
        if not pid:
            return None
        process = os.pidfd_open(pid)
        try:
            autostarted = b"--on-demand" in _words(f"/proc/{pid}/cmdline")
            supervised = any(word.startswith(b"NOTIFY_SOCKET=") for word in _words(f"/proc/{pid}/environ"))
        except OSError:
            autostarted, supervised = True, False  # It has gone already, or is hidden from us.
        exited = select.poll()
        exited.register(process, select.POLLIN)
        exited.poll()
        os.close(process)
        if autostarted:
            return AT_ONCE_SECONDS
        if supervised:
            return UNDER_SYSTEMD_SECONDS
        crashed = os.path.exists(os.path.join(self._state_dir, paths.CONTROL_SOCKET))
        return AFTER_CRASH_SECONDS if crashed else AFTER_STOP_SECONDS

    def _restart(self) -> None:
        """Start a daemon, unless another waiter is doing so or is backing off."""
        import fcntl

        with open(os.open(f"{self._state_dir}/{paths.RESTART_LOCK}", os.O_CREAT, 0o600)) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            import subprocess

            helper = subprocess.Popen(
                [sys.executable, "-P", "-c", _RESTART, str(self._back_off())],
                stdin=lock,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                errors="replace",
            )
        with helper:
            assert helper.stdout
            if cause := helper.stdout.readline().strip():
                self._failed(cause)
            elif helper.wait():
                self._failed(f"{sys.executable} exited with {helper.returncode}")

    def _back_off(self) -> float:
        return BACK_OFF_SECONDS[min(self._failures, len(BACK_OFF_SECONDS) - 1)]

    def _failed(self, cause: str) -> None:
        if not self._failures:
            self._say(f"lookups and inspected requests are down until the daemon can be restarted: {cause}")
        self._failures += 1


def _words(path: str) -> list[bytes]:
    with open(path, "rb") as file:
        return file.read().split(b"\0")
