"""Wraps the system calls that `os` lacks. Each raises OSError."""

import ctypes
import errno
import os
import signal
import struct

# PyDLL keeps the interpreter lock across a call, so the child of clone3 wakes up holding it.
_libc = ctypes.PyDLL(None, use_errno=True)

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_BIND, MS_REC, MS_SLAVE = 1 << 12, 1 << 14, 1 << 19

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38

# Calls added since Linux 5.1 have one number on all architectures.
_CLONE3, _MOUNT_SETATTR, _LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 435, 442, 444, 446
_LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET = 1
_CLONE_NEWNS, _CLONE_NEWPID, _CLONE_INTO_CGROUP = 1 << 17, 1 << 29, 1 << 33
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522


def _checked(result: int, path: str | None = None) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), path)
    return result


def _words(*values: int | bytes) -> list[object]:
    """Widen variadic arguments, since ctypes would pass a bare integer as 32 bits."""
    return [ctypes.c_long(value) if isinstance(value, int) else value for value in values]


def fork_into(cgroup: int) -> int:
    """Fork into new PID and mount namespaces and the open cgroup. The caller must have one thread.

    Moving a process by `cgroup.procs` instead would wait for an RCU grace period.
    """
    flags = _CLONE_NEWNS | _CLONE_NEWPID | _CLONE_INTO_CGROUP
    clone_args = struct.pack("11Q", flags, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, 0, 0, cgroup)
    return _checked(_libc.syscall(*_words(_CLONE3, clone_args, len(clone_args))))


def prctl(option: int, first: int | bytes, second: int | bytes = 0) -> None:
    _checked(_libc.prctl(option, *_words(first, second, 0, 0)))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = _words(os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())
    _checked(_libc.mount(*arguments), target)


def make_read_only(target: str) -> None:
    """Make the mount at `target` read-only, and all below it."""
    change = struct.pack("4Q", MS_RDONLY, 0, 0, 0)
    arguments = _words(_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(target), _AT_RECURSIVE, change, len(change))
    _checked(_libc.syscall(*arguments), target)


def clear_capabilities() -> None:
    """Empty the effective, permitted and inheritable sets, and with them the ambient one."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    _checked(_libc.capset(header, bytes(24)))


def load_seccomp(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    sock_fprog = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    prctl(PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, sock_fprog)


def scope_abstract_sockets() -> None:
    """Cut this process and its children off from others' abstract Unix sockets, which no mount can hide.

    That takes Landlock on Linux 6.12. Elsewhere it does nothing, and the gap is a documented one.
    """
    ruleset = struct.pack("3Q", 0, 0, _LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET)
    descriptor = _libc.syscall(*_words(_LANDLOCK_CREATE_RULESET, ruleset, len(ruleset), 0))
    if descriptor < 0 and ctypes.get_errno() in (errno.ENOSYS, errno.EOPNOTSUPP, errno.E2BIG):
        return
    _checked(_libc.syscall(*_words(_LANDLOCK_RESTRICT_SELF, _checked(descriptor), 0)))
    os.close(descriptor)


def signal_descriptor(numbers: set[int]) -> int:
    """Open a descriptor that polls readable while one of these blocked signals is pending."""
    mask = struct.pack("Q120x", sum(1 << (number - 1) for number in numbers))
    return _checked(_libc.signalfd(-1, mask, os.O_CLOEXEC))


def execute(command: list[str], environment: dict[bytes, bytes]) -> None:
    """Unlike `os.execvpe`, this runs a script that has no #! line, as a shell does, and imports nothing."""

    def vector(items: list[bytes]) -> object:
        return (ctypes.c_char_p * (len(items) + 1))(*items)

    words = [os.fsencode(word) for word in command]
    variables = [name + b"=" + value for name, value in environment.items()]
    _checked(_libc.execvpe(words[0], vector(words), vector(variables)))


def erase_command_line() -> None:
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])
    ctypes.memset(start, 0, end - start)
