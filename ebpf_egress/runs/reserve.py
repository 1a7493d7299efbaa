"""Keeps the ends of runs in space that was set aside, while the disk is too full for their records.

The ledger in the kernel has such an end too, but not its reason, and not after a reboot.
"""

import contextlib
import os

import msgspec

from ebpf_egress.model.status import BudgetUsage
from ebpf_egress.runs.lifecycle import End
from ebpf_egress.runs.run import Run

# This holds about 800 ends. Past that, only the kernel has them.
RESERVED_BYTES = 256 << 10


class ReservedEnd(msgspec.Struct):
    number: int
    end: End
    exit_status: int | None
    budget: BudgetUsage | None
    denials: int


class EndReserve:
    """The file is written in place, which needs no new blocks unless the file system copies on write."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
        with contextlib.suppress(OSError):  # The disk may be full already.
            os.posix_fallocate(self._file, 0, RESERVED_BYTES)
        self.ends: dict[int, ReservedEnd] = {}
        for line in os.pread(self._file, RESERVED_BYTES, 0).partition(b"\0")[0].splitlines():
            with contextlib.suppress(msgspec.DecodeError):  # A power cut can tear a line.
                end = msgspec.json.decode(line, type=ReservedEnd)
                self.ends[end.number] = end

    def note(self, run: Run) -> None:
        if not (end := run.life.stated_end):
            return
        totals = run.record.totals
        budget, denials = (totals["budget"], totals["denials"]) if totals else (None, 0)
        noted = ReservedEnd(run.number, end, run.record.exit_status, budget, denials)
        if self.ends.get(run.number) != noted:
            self.ends[run.number] = noted
            self._write()

    def forget(self, run: Run) -> None:
        """Call this once the run's record has its end. The file may keep it, which does no harm."""
        self.ends.pop(run.number, None)

    def _write(self) -> None:
        lines = msgspec.json.Encoder().encode_lines(self.ends.values())
        with contextlib.suppress(OSError):
            os.pwrite(self._file, lines[: RESERVED_BYTES - 1] + b"\0", 0)
            os.fdatasync(self._file)
