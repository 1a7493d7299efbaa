"""Decides what the command gets of its caller's environment and descriptors."""

import os
import stat

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.launcher.user import User

# SUDO_COMMAND spells out the budget's flags. The others name local services that the command cannot reach.
_DROPPED = {b"SUDO_COMMAND", b"DBUS_SESSION_BUS_ADDRESS", b"TMUX", b"TMUX_PANE", b"STY"}
_STREAMS = ("input", "output", "error")
_MEMORY_DEVICES = 1  # This is the major number of /dev/null, /dev/zero and /dev/urandom.


def environment(user: User, added: dict[str, str]) -> dict[bytes, bytes]:
    # os.environ would not do, because Python adds LC_CTYPE to it under the C locale.
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    kept = {
        name: value
        for name, equals, value in entries
        if equals and name not in _DROPPED and not name.lower().endswith(b"_proxy")
    }
    if user.uid != 0:
        added = {"HOME": user.home, "USER": user.name, "LOGNAME": user.name} | added
    return kept | {os.fsencode(name): os.fsencode(value) for name, value in added.items()}


def proxy_variable() -> str | None:
    """Give the name of a variable that sends the caller's own clients through a proxy."""
    names = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")
    return next(filter(os.environ.get, names), None)


def check_streams() -> None:
    """Refuse a standard stream that is a way out. Fill a closed one, so that no file of ours lands there.

    Python itself refuses to start with a folder as one.
    """
    for descriptor, name in enumerate(_STREAMS):
        try:
            mode = os.fstat(descriptor).st_mode
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            continue
        if stat.S_ISSOCK(mode) and _unix_peer(descriptor) is None:
            raise CannotEnforce(
                f"standard {name} is a network socket, which the run's hooks would not see; "
                "put a pipe in between"
            )


def close_descriptors(ours: set[int], hidden: list[str]) -> None:
    """Close all but the standard streams, `ours`, and what the caller may pass on."""
    closed_off = tuple(os.path.join(os.path.realpath(path), "") for path in (*hidden, "/proc", "/sys"))
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            target = os.readlink(f"/proc/self/fd/{descriptor}")
        except FileNotFoundError:
            continue  # This was the listing's own descriptor.
        if descriptor < len(_STREAMS) or descriptor in ours:
            continue
        if f"{target}/".startswith(closed_off) or not _may_pass(descriptor, target):
            os.close(descriptor)


def _may_pass(descriptor: int, target: str) -> bool:
    """Pass pipes, files, terminals and socket pairs, not folders, other sockets, taps, namespaces or maps."""
    if not os.get_inheritable(descriptor):
        return False
    found = os.fstat(descriptor)
    if stat.S_ISSOCK(found.st_mode):
        return target.startswith("socket:") and _unix_peer(descriptor) == ""
    if stat.S_ISCHR(found.st_mode):
        return os.isatty(descriptor) or os.major(found.st_rdev) == _MEMORY_DEVICES
    return stat.S_ISFIFO(found.st_mode) or (stat.S_ISREG(found.st_mode) and target.startswith("/"))


def _unix_peer(descriptor: int) -> str | None:
    """Give the peer's name: empty for a socket pair, and None unless this is a connected Unix socket."""
    import socket

    with socket.socket(fileno=os.dup(descriptor)) as sock:
        try:
            return os.fsdecode(sock.getpeername()) if sock.family == socket.AF_UNIX else None
        except OSError:
            return None
