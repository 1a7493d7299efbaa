"""Supplies the system calls that `os` and `signal` lack in a Python that was built against an old libc.

conda-forge builds its Python that way, so that it runs on old distributions.
"""

import os
import signal

# Calls added since Linux 5.1 have one number on all architectures.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1


def memfd_create(name: str, flags: int = _MFD_CLOEXEC) -> int:
    return _libc("memfd_create", os.fsencode(name), flags)


def pidfd_open(pid: int, flags: int = 0) -> int:
    return _libc("syscall", _PIDFD_OPEN, pid, flags)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _libc("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def supply_missing_calls() -> None:
    for module, call in (os, memfd_create), (os, pidfd_open), (signal, pidfd_send_signal):
        vars(module).setdefault(call.__name__, call)


def _libc(function: str, *arguments: int | bytes) -> int:
    import ctypes

    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = ctypes.CDLL(None, use_errno=True)[function](*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
