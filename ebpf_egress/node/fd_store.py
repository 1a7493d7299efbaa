"""Takes the sockets that the last daemon left in its descriptor store, and keeps ours in a new one."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator

from ebpf_egress.config import paths
from ebpf_egress.config.settings import Settings
from ebpf_egress.ipc import fd_store
from ebpf_egress.ipc.fd_store import Entry

SOCKET = "store.sock"
START_SECONDS = 10
TAKE_SECONDS = 5
# This runs whichever release is installed by then, so it imports a name that every release has.
_RESTART = """
import fcntl, sys
with open(sys.argv[1], "a") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    from ebpf_egress.node.summon import summon
    summon(sys.argv[2] or None)
"""

logger = logging.getLogger(__name__)


class FdStore:
    """The store only saves agents a failure. The daemon works without it, and `problem` then says why."""

    def __init__(self, settings: Settings, autostarted: bool) -> None:
        """Make this before taking the daemon's lock. The old store exits if a stranger takes that."""
        self.problem: str | None = None
        self._state_dir = settings.state_dir
        self._entries: dict[bytes, Entry] = {}
        self._inherited: dict[bytes, Entry] = {}
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._old: tuple[int, socket.socket] | None = None  # This is the old store's pidfd and our link.
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure, self._socket_path() as path:
            link = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            link.settimeout(TAKE_SECONDS)
            link.connect(path)
            self._old = os.pidfd_open(fd_store.peer_of(link)[0]), link
            on_failure.pop_all()
        if autostarted:
            lock = os.path.join(settings.state_dir, paths.RESTART_LOCK)
            command = sys.executable, "-P", "-c", _RESTART, lock, settings.file or ""
            self._entries[fd_store.RESTART] = b"\0".join(map(os.fsencode, command)), []

    def inherit(self) -> None:
        """Copy the old store's entries. It keeps its own until `start`, in case this daemon fails to."""
        if not self._old:
            return
        link = self._old[1]
        with contextlib.suppress(OSError):
            link.send(fd_store.TAKE)
            while key := fd_store.receive_entry(link, self._inherited):
                if key == fd_store.END:
                    return
        self._discard_old()

    def claim(self, key: bytes) -> Entry | None:
        """Return an entry that the last daemon left. Its descriptors are now the caller's."""
        return self._inherited.pop(key, None)

    def start(self) -> None:
        """Start our own store, and close all that the last daemon left and nobody has claimed."""
        self.maintain()
        self._discard_old()

    def put(self, key: bytes, value: bytes, descriptors: list[int]) -> bool:
        """Say whether the store now has copies. The caller keeps the descriptors open until `drop`."""
        self._entries[key] = value, descriptors
        return self._send(key)

    def drop(self, key: bytes) -> None:
        if self._entries.pop(key, None):
            self._send(key)

    def cancel_restart(self) -> None:
        """Keep the store from starting another daemon when this one exits."""
        self.drop(fd_store.RESTART)

    def maintain(self) -> None:
        """Start a store and give it every entry, unless one is running."""
        if self._running:
            exit_code = self._running[0].poll()
            if exit_code is None:
                self.problem = None
                return
            self._fail(f"it exited with {exit_code}")
        try:
            self._running = self._spawn()
            # A daemon that is waiting to take over calls at once, and would get nothing if refused.
            self._running[1].settimeout(START_SECONDS)
            self._running[1].recv(len(fd_store.LISTENING))
            self._running[1].settimeout(fd_store.REPLY_SECONDS)
        except OSError as error:
            self._fail(error.strerror or str(error))
        for key in self._entries:
            self._send(key)

    def stop(self) -> None:
        """End the store, when it has nothing to keep for another daemon."""
        self._kill()
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._state_dir, SOCKET))

    def close(self) -> None:
        """Leave the store to wait for the next daemon. Call this just before giving up the daemon's lock."""
        if self._running:
            self._running[1].close()

    def _spawn(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        lock = os.path.join(self._state_dir, paths.DAEMON_LOCK)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with (
            contextlib.ExitStack() as on_failure,
            theirs,
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
            self._socket_path() as path,
        ):
            on_failure.enter_context(ours)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            listener.bind(path)  # The store calls listen(), so that the next daemon learns its pid.
            os.chmod(path, 0o600)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", fd_store.__file__, lock],
                stdin=theirs.fileno(),
                stdout=listener.fileno(),
                stderr=subprocess.DEVNULL,  # Whoever reads the daemon's output must see it end.
                cwd="/",
                start_new_session=True,
            )
            on_failure.pop_all()
        return process, ours

    def _send(self, key: bytes) -> bool:
        if not self._running:
            return False
        try:
            if entry := self._entries.get(key):
                fd_store.send_entry(self._running[1], key, entry)
            else:
                self._running[1].send(key)
        except OSError as error:
            self._fail(error.strerror or str(error))
        return self._running is not None

    def _fail(self, cause: str) -> None:
        self._kill()  # A store that missed a message could keep a socket that we have closed.
        problem = f"the descriptor store is down ({cause}), so a restart would cut service"
        if problem != self.problem:
            logger.warning(problem)
        self.problem = problem

    def _kill(self) -> None:
        if self._running:
            (process, link), self._running = self._running, None
            process.kill()
            process.wait()
            link.close()

    def _discard_old(self) -> None:
        while self._inherited:
            fd_store.close_entry(self._inherited.popitem()[1])
        if self._old:
            (process, link), self._old = self._old, None
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(process, signal.SIGKILL)
            os.close(process)
            link.close()

    @contextlib.contextmanager
    def _socket_path(self) -> Iterator[str]:
        """Give a path to the store's socket that is short enough for any state_dir."""
        folder = os.open(self._state_dir, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{SOCKET}"
        finally:
            os.close(folder)
