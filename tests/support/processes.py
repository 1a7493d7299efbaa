"""Looks at processes that are not the test's own children."""

import contextlib
import os
import signal
import threading
from pathlib import Path


def has_exited(pid):
    """An orphan stays a zombie until the machine's init reaps it, so that counts as an exit too."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@contextlib.contextmanager
def stalled(lab):
    """Within the block the daemon lives and holds its sockets, but does nothing."""
    pid = lab.daemon_pid()
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def short_of_cpu(pid):
    """Within the block the process runs for 5 ms in every 25, as it might on a busy node."""
    over = threading.Event()

    def interrupt():
        while not over.wait(0.005):
            os.kill(pid, signal.SIGSTOP)
            over.wait(0.02)
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=interrupt)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
