"""A process that can be known again: a pid alone is soon somebody else's."""

import contextlib


def identify(pid: int) -> list[int] | None:
    """Its pid and start time, or None if it has exited."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else [pid, int(fields[19])]
    return None


def is_alive(process: list[int]) -> bool:
    return identify(process[0]) == process
