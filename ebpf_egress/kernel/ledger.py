"""Runs' budgets in the kernel. Once a ledger is made, only the control program changes it."""

import ctypes
import functools
import struct
import time
from collections.abc import Iterable, Iterator
from ctypes import c_uint32
from typing import NamedTuple

from ebpf_egress.kernel import libbpf, structs
from ebpf_egress.kernel.structs import NEVER, NO_COUNT_LIMIT, NO_LIMIT, Operation, RunState, TallyKind
from ebpf_egress.model.reasons import Reason

REQUEST_AT = 16  # as in bpf/control.h
# structs.Request again, since packing is several times faster than setting ctypes fields.
REQUEST = struct.Struct("=IIQ II16sHH4x Q4xI16x")
OUTCOME = struct.Struct("=48x Q8xIIQ")

_REASONS = {int(reason): reason for reason in Reason}
_NO_ADDRESS = bytes(16)

Remaining = dict[str, int | None]


def boot_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


class Limits(NamedTuple):
    """None is unlimited."""

    bytes_out: int | None
    destinations: int | None
    names: int | None
    deadline: int | None  # on the boot clock, in nanoseconds

    @classmethod
    def of(cls, entry: structs.Ledger) -> "Limits":
        return cls(
            None if entry.bytes_limit == NO_LIMIT else entry.bytes_limit,
            None if entry.destinations_limit == NO_COUNT_LIMIT else entry.destinations_limit,
            None if entry.names_limit == NO_COUNT_LIMIT else entry.names_limit,
            None if entry.deadline == NEVER else entry.deadline,
        )

    def remaining(self, bytes_used: int, destinations_used: int, now: int) -> Remaining:
        bytes_out, destinations, _, deadline = self
        return {
            "bytes_out": None if bytes_out is None else bytes_out - bytes_used,
            "destinations": None if destinations is None else destinations - destinations_used,
            "window": None if deadline is None else max(deadline - now, 0) // 1_000_000_000,
        }


class Debit(NamedTuple):
    reason: Reason
    bytes_out: int
    destinations: int
    remaining: Remaining


def _at_most(limit: int | None, most: int) -> int:
    return most if limit is None else min(limit, most)


class Ledger:
    def __init__(self, folder: str) -> None:
        self._ledgers = libbpf.pinned_map(folder, "ledgers", c_uint32, structs.Ledger)
        self._rules = libbpf.pinned_map(folder, "rules", structs.RuleKey, structs.Rule)
        self._tallies = libbpf.pinned_map(folder, "tallies", structs.TallyKey, structs.Tally)
        self._control = libbpf.Runner(
            f"{folder}/programs/control", REQUEST_AT + ctypes.sizeof(structs.Request)
        )
        self.limits = functools.lru_cache(maxsize=4096)(self._limits)

    @classmethod
    def open(cls, pin_dir: str) -> "Ledger":
        return cls(pin_dir)

    def create(self, run: int, limits: Limits) -> None:
        entry = structs.Ledger(
            bytes_limit=_at_most(limits.bytes_out, NO_LIMIT),
            destinations_limit=_at_most(limits.destinations, NO_COUNT_LIMIT),
            names_limit=_at_most(limits.names, NO_COUNT_LIMIT),
            deadline=_at_most(limits.deadline, NEVER),
        )
        self._ledgers.put(c_uint32(run), entry, libbpf.NOEXIST)

    def read(self, run: int) -> structs.Ledger | None:
        return self._ledgers.get(c_uint32(run), libbpf.LOCK)

    def runs(self) -> set[int]:
        return {key.value for key in self._ledgers}

    def debit(
        self, run: int, *, name: int = 0, address: str | None = None, port: int, rule: int = 0, bytes_out: int
    ) -> Debit:
        """Pay, before they leave, for bytes to a name's number or else to an address."""
        packed = _NO_ADDRESS if name or address is None else structs.pack_address(address)
        return self._debit(run, name, packed, port, TallyKind.DESTINATION, bytes_out, rule)

    def debit_lookup(self, run: int, name: int, length: int) -> Debit:
        """Pay for looking a name up. Only the run's first lookup of it costs anything."""
        return self._debit(run, name, _NO_ADDRESS, 0, TallyKind.LOOKUP, length, 0)

    def remaining(self, run: int) -> Remaining:
        entry = self.read(run) or structs.Ledger()
        return Limits.of(entry).remaining(entry.bytes_used, entry.destinations_used, boot_ns())

    def end(self, run: int, state: RunState) -> None:
        """End a run that is still active. One past its deadline expires; ACTIVE asks for only that."""
        self._operate(Operation.END, run, state=state)

    def add_rule(self, run: int, rule: int, expires: int | None, share: int | None) -> None:
        key = structs.RuleKey(run, rule)
        if self._rules.get(key) is None:
            entry = structs.Rule(_at_most(expires, NEVER), 0, _at_most(share, NO_LIMIT))
            self._rules.put(key, entry, libbpf.NOEXIST)

    def rules_by_run(self) -> dict[int, set[int]]:
        found: dict[int, set[int]] = {}
        for key in self._rules:
            found.setdefault(key.run, set()).add(key.rule)
        return found

    def drop_rule(self, run: int, rule: int) -> None:
        self._operate(Operation.SET_EXPIRY, run, rule=rule)

    def tallies(self, entry: structs.Ledger) -> Iterator[tuple[structs.TallyKey, structs.Tally]]:
        """The tallies that a run had when `entry` was read, newest first."""
        key = entry.newest
        while key.kind != TallyKind.NONE and (tally := self._tallies.get(key)) is not None:
            yield key, tally
            key = tally.older

    def remove(self, run: int, rules: Iterable[int]) -> None:
        for rule in rules:
            self._rules.discard(structs.RuleKey(run, rule))
        if (entry := self.read(run)) is not None:
            self._ledgers.discard(c_uint32(run))
            for key, _ in self.tallies(entry):
                self._tallies.discard(key)

    def sweep(self, runs: set[int]) -> None:
        """Remove what a daemon that died half-way left of any other run."""
        for run in self.runs() - runs:
            self._ledgers.discard(c_uint32(run))
        for rule in [key for key in self._rules if key.run not in runs]:
            self._rules.discard(rule)
        for tally in [key for key in self._tallies if key.run not in runs]:
            self._tallies.discard(tally)

    def _limits(self, run: int) -> Limits:
        return Limits.of(self.read(run) or structs.Ledger())

    def _operate(self, operation: Operation, run: int, state: int = 0, rule: int = 0) -> None:
        REQUEST.pack_into(self._control.packet, REQUEST_AT, operation, state, 0, run, 0, b"", 0, 0, 0, rule)
        self._control()

    def _debit(
        self, run: int, name: int, address: bytes, port: int, kind: int, count: int, rule: int
    ) -> Debit:
        packet = self._control.packet
        REQUEST.pack_into(
            packet, REQUEST_AT, 0, 0, 0, run, name, address, port, kind, min(count, NO_LIMIT), rule
        )
        if reason := self._control():
            return Debit(_REASONS[reason], 0, 0, self.remaining(run))
        charged, first, destinations_used, bytes_used = OUTCOME.unpack_from(packet, REQUEST_AT)
        remaining = self.limits(run).remaining(bytes_used, destinations_used, boot_ns())
        return Debit(Reason.ALLOWED, charged, first if kind == TallyKind.DESTINATION else 0, remaining)
