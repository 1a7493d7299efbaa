"""The setting `audit_stdout` turns this sink on."""

import os
from collections.abc import Sequence

from ebpf_egress.audit.log.segments import Position


class StdoutSink:
    """Copies to standard output the records that this daemon writes."""

    def start(self, opened_at: Position) -> Position:
        return opened_at

    def write(self, lines: Sequence[bytes], cursor: Position) -> None:
        # A pipe keeps a short write whole, so a line is not mixed with what goes to standard error.
        for line in lines:
            while line:
                line = line[os.write(1, line) :]
