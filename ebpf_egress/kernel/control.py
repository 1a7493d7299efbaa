"""Runs the control program, which is how user space debits a ledger or changes its state under its lock."""

import ctypes
import struct
import time
from typing import Final, NamedTuple

from ebpf_egress.kernel import libbpf, structs
from ebpf_egress.kernel.structs import NEVER, NO_LIMIT, COperation, CTallyKind
from ebpf_egress.model.events import Remaining
from ebpf_egress.model.reasons import Reason

REQUEST_AT: Final = 16  # This is as in bpf/lib/control.h.
# These repeat the layout of CControlRequest, since packing is several times faster than setting its fields.
REQUEST: Final = struct.Struct("=IIQ II16sHH4x Q4xI4xI 24x")
OUTCOME: Final = struct.Struct("=48x Q8xI4x QQQ")

REASONS: Final = {int(reason): reason for reason in Reason}
_DESTINATION: Final = int(CTallyKind.DESTINATION)


def boot_ns() -> int:
    """Read the clock that the hooks use. It keeps running while the node is suspended."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


class Debit(NamedTuple):
    """This is the kernel's answer to a debit, with what it charged."""

    reason: Reason
    bytes_out: int
    destinations: int
    remaining: Remaining


class ControlProgram:
    def __init__(self, folder: str) -> None:
        size = REQUEST_AT + ctypes.sizeof(structs.CControlRequest)
        self._run = libbpf.ProgramRunner(f"{folder}/programs/control", size)
        self._packet = self._run.packet

    def operate(self, operation: COperation, run: int, state: int = 0, rule: int = 0) -> None:
        REQUEST.pack_into(self._packet, REQUEST_AT, operation, state, 0, run, 0, b"", 0, 0, 0, rule, 0)
        self._run()

    def remaining(self, run: int) -> Remaining:
        self.operate(COperation.READ_LEFT, run)
        return _remaining(*OUTCOME.unpack_from(self._packet, REQUEST_AT)[2:])

    def debit(
        self, run: int, name: int, address: str | None, port: int, count: int, rule: int, requests: int
    ) -> Debit:
        packed = b"" if name or address is None else structs.pack_address(address)
        return self._debit(run, name, packed, port, _DESTINATION, count, rule, requests)

    def debit_lookup(self, run: int, name: int, length: int) -> Debit:
        return self._debit(run, name, b"", 0, CTallyKind.LOOKUP, length, 0, 0)

    def _debit(
        self, run: int, name: int, address: bytes, port: int, kind: int, count: int, rule: int, requests: int
    ) -> Debit:
        packet, count = self._packet, min(count, NO_LIMIT)
        REQUEST.pack_into(packet, REQUEST_AT, 0, 0, 0, run, name, address, port, kind, count, rule, requests)
        reason = REASONS[self._run()]
        charged, first, bytes_left, destinations_left, deadline = OUTCOME.unpack_from(packet, REQUEST_AT)
        left = _remaining(bytes_left, destinations_left, deadline)
        return Debit(reason, charged, first if kind == _DESTINATION else 0, left)


def _remaining(bytes_left: int, destinations_left: int, deadline: int) -> Remaining:
    return {
        "bytes_out": None if bytes_left == NO_LIMIT else bytes_left,
        "destinations": None if destinations_left == NO_LIMIT else destinations_left,
        "window": None if deadline == NEVER else max(deadline - boot_ns(), 0) // 1_000_000_000,
    }
