"""Runs the descriptor store, which keeps a daemon's sockets open until the next daemon takes them.

It does what systemd's file descriptor store does, for a daemon that is started in any way. It never reads
the sockets, so queries and connections wait in the kernel's queues. It runs as a script, to stay small.

Standard input is a link to the daemon that started it, and standard output is the socket on which the next
daemon calls. The store says `LISTENING` once a call would succeed. Each message to it is a key, a newline
and a value, with descriptors attached. A key by itself drops that entry. The next daemon connects before it
takes the daemon's lock, and sends `TAKE` once it has it. It gets a copy of each entry and then `END`, and
kills this process when its own store holds them.
"""

import contextlib
import fcntl
import os
import select
import socket
import struct
import sys
import time

# The number is the protocol's version. A store that is sent anything else exits.
TAKE = b"take 1"
END = b"end"
LISTENING = b"listening"
# The store outlives its daemon only if it has an entry whose key begins with this.
SANDBOX = b"sandbox "
# The value of this entry is a command, with NUL between its words, that starts another daemon.
RESTART = b"restart"

HOLD_SECONDS = 30
REPLY_SECONDS = 2
RESTART_SECONDS = 1
POLL_MILLISECONDS = 10
MESSAGE_BYTES = 16384
MOST_DESCRIPTORS = 253  # The kernel passes no more in one message.

Entry = tuple[bytes, list[int]]


def send_entry(link: socket.socket, key: bytes, entry: Entry) -> None:
    socket.send_fds(link, [key + b"\n" + entry[0]], entry[1])


def receive_entry(link: socket.socket, entries: dict[bytes, Entry]) -> bytes:
    """Apply one message to `entries`, and return its key. The key is empty once the link has closed."""
    message, descriptors, flags, _ = socket.recv_fds(link, MESSAGE_BYTES, MOST_DESCRIPTORS)
    key, put, value = message.partition(b"\n")
    close_entry(entries.pop(key, None))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if put and not flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
        entries[key] = value, descriptors
    else:
        close_entry((value, descriptors))
    return key


def close_entry(entry: Entry | None) -> None:
    for descriptor in entry[1] if entry else ():
        os.close(descriptor)


def peer_of(link: socket.socket) -> tuple[int, int]:
    """Return the pid and uid of the process at the other end."""
    pid, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


class FdStoreProcess:
    def __init__(self, daemon: socket.socket, listener: socket.socket, lock_path: str) -> None:
        self._daemon, self._listener = daemon, listener
        self._lock = os.open(lock_path, os.O_RDONLY)
        self._entries: dict[bytes, Entry] = {}
        self._callers: list[socket.socket] = []
        self._restarting: int | None = None
        self._next_restart = 0.0
        listener.listen()
        with contextlib.suppress(BrokenPipeError):
            daemon.send(LISTENING)

    def serve(self) -> None:
        """Follow the daemon for as long as it lives, and then wait for the next one."""
        while receive_entry(self._daemon, self._entries):
            pass
        if not any(key.startswith(SANDBOX) for key in self._entries):
            return
        self._await_unlock(self._daemon)
        deadline = time.monotonic() + HOLD_SECONDS
        while time.monotonic() < deadline:
            locked = self._is_locked()  # This comes first, because a daemon connects before it locks.
            links = {link.fileno(): link for link in (self._listener, *self._callers)}
            if ready := _readable(list(links)):
                self._answer(links[ready[0]])
            elif locked and not self._callers:
                return  # That daemon knows nothing of us, so it could not narrow or end what a worker serves.
            elif not self._callers:
                self._restart_daemon()

    def _answer(self, link: socket.socket) -> None:
        if link is self._listener:
            caller, _ = link.accept()
            caller.settimeout(REPLY_SECONDS)
            if peer_of(caller)[1]:
                caller.close()
            else:
                self._callers.append(caller)
            return
        with contextlib.suppress(OSError):
            if request := link.recv(MESSAGE_BYTES):
                if request != TAKE:
                    sys.exit()
                for key, entry in self._entries.items():
                    send_entry(link, key, entry)
                link.send(END)
                return
        self._callers.remove(link)
        self._await_unlock(link)

    def _await_unlock(self, link: socket.socket) -> None:
        """Close a daemon's link, and wait until the lock is free or is some other daemon's."""
        with link, contextlib.suppress(ProcessLookupError):
            process = os.pidfd_open(peer_of(link)[0])
            for _ in range(REPLY_SECONDS * 1000 // POLL_MILLISECONDS):
                if not self._is_locked() or _readable([process]):
                    break
            os.close(process)

    def _is_locked(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        return False

    def _restart_daemon(self) -> None:
        if self._restarting and os.waitpid(self._restarting, os.WNOHANG)[0]:
            self._restarting = None
        if RESTART in self._entries and not self._restarting and time.monotonic() >= self._next_restart:
            self._next_restart = time.monotonic() + RESTART_SECONDS
            command = self._entries[RESTART][0].split(b"\0")
            with contextlib.suppress(OSError):
                self._restarting = os.posix_spawn(command[0], command, os.environ)


def _readable(descriptors: list[int]) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(POLL_MILLISECONDS)]


def _take_standard(descriptor: int) -> socket.socket:
    """Move a socket off a standard descriptor, so that the restart command does not inherit it."""
    link = socket.socket(fileno=os.dup(descriptor))
    link.setblocking(True)
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), descriptor)
    return link


if __name__ == "__main__":
    FdStoreProcess(_take_standard(0), _take_standard(1), sys.argv[1]).serve()
