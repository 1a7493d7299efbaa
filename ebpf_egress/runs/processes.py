"""Tells whether a process is still the same one. Its pid alone is soon somebody else's."""

import contextlib
from typing import NamedTuple


class ProcessId(NamedTuple):
    pid: int
    started: int  # in clock ticks since boot


def identify(pid: int) -> ProcessId | None:
    """Give None if the process has exited."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else ProcessId(pid, int(fields[19]))
    return None


def is_alive(process: ProcessId) -> bool:
    return identify(process.pid) == process
