"""Remembers how to put the old programs back, should an upgrade fail half-way."""

import contextlib
import os

from ebpf_egress.kernel import libbpf


class Rollback(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[int, int] = {}

    def keep(self, program: int) -> int:
        """Take over a program's descriptor, and give one that stays open until the upgrade is over.

        Every sandbox has the same old programs, so the upgrade holds one descriptor for each, not thousands.
        """
        try:
            identity = libbpf.program_id(program)
            if identity not in self._kept:
                self._kept[identity] = os.dup(program)
                self.callback(os.close, self._kept[identity])
            return self._kept[identity]
        finally:
            os.close(program)
