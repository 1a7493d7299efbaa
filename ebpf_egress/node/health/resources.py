"""Checks the disk under `state_dir`, and the file descriptors of the daemon and its workers."""

import contextlib
import os
import resource
from collections.abc import Iterable, Iterator

from ebpf_egress.node.health.findings import WARNING_SHARE, HealthFinding
from ebpf_egress.text import size

LOW_BYTES = 256 << 20
LOW_INODES = 1000

_FREE_SPACE = (
    "free some: while the log cannot be written, new runs, grants and inspected requests are refused"
)
_MORE_DESCRIPTORS = "raise its limit (LimitNOFILE in the unit, or `prlimit --pid`), or end some runs"


def disk(folder: str) -> Iterator[HealthFinding]:
    try:
        held = os.statvfs(folder)
    except OSError as error:
        yield HealthFinding("fail", f"cannot use {folder}: {error.strerror}", "restore that folder", "folder")
        return
    place = f"the disk under {folder}"
    if held.f_flag & os.ST_RDONLY:
        yield HealthFinding("fail", f"{place} is read-only", "mount it for writing", "folder")
    # A file system that has no fixed number of blocks or inodes gives a total of 0.
    if held.f_blocks and not held.f_bfree:
        yield HealthFinding("fail", f"{place} has no space left", _FREE_SPACE, "space")
    elif held.f_blocks and (free := held.f_bavail * held.f_frsize) < LOW_BYTES:
        yield HealthFinding("warn", f"{place} has only {size(free)} of space left", _FREE_SPACE, "space")
    if held.f_files and not held.f_ffree:
        yield HealthFinding("fail", f"{place} has no inodes left", _FREE_SPACE, "inodes")
    elif held.f_files and held.f_favail < LOW_INODES:
        yield HealthFinding("warn", f"{place} has only {held.f_favail} inodes left", _FREE_SPACE, "inodes")


def no_descriptors() -> HealthFinding:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    cause = f"the daemon has no file descriptors left (its limit is {limit}), so lookups and new runs fail"
    return HealthFinding("fail", cause, _MORE_DESCRIPTORS, "daemon")


def descriptors(workers: Iterable[int]) -> Iterator[HealthFinding]:
    """Compare the number of open descriptors with the limit, in this process and in these."""
    processes = [("daemon", "the daemon", os.getpid())]
    processes += [("worker", f"the broker worker with pid {pid}", pid) for pid in workers]
    for subject, name, pid in processes:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A worker has just exited.
            limit, _ = resource.prlimit(pid, resource.RLIMIT_NOFILE)
            # From Linux 6.2 the folder's size is the count, which saves listing it.
            used = os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
            if used >= limit:
                cause = f"{name} has no file descriptors left (its limit is {limit})"
                yield HealthFinding("fail", cause, _MORE_DESCRIPTORS, subject)
            elif used >= WARNING_SHARE * limit:
                cause = f"{name} has {used} file descriptors open, and its limit is {limit}"
                yield HealthFinding("warn", cause, _MORE_DESCRIPTORS, subject)
