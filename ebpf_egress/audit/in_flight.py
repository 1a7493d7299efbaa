"""Keeps each brokered request on record from before it leaves until its event is in the audit log.

A worker has one file, which it maps into memory, so a record costs no system call and outlives the process.
The worker holds a lock on the file while it lives. What a file with no lock still holds, the daemon logs.

The file is a header and then slots. Each is a few 64-bit words, and in a slot the event's JSON follows.
A word is stored in one instruction, so a process that is killed at any moment leaves every slot readable.
"""

import contextlib
import fcntl
import mmap
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import msgspec

from ebpf_egress.audit.log import query, records
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import BrokerEvent, Charge, DecisionEvent, FlowSent

FILE_BYTES = 64 << 20
OUTCOME_UNKNOWN = "outcome-unknown"
_SUFFIX = ".v1"
_GROWTH_BYTES = 64 << 10
_SMALLEST_SLOT_BYTES = 1024
# The header's one word is a `seq`. If the event of a slot in use is in the log, it comes after that record.
_LOGGED_AFTER, _FIRST_SLOT = 0, 1
# These are the words of a slot. A length of zero marks a free one.
_SIZE, _LENGTH, _TIME, _BYTES_OUT, _DESTINATIONS, _JSON = range(6)

_decode = msgspec.json.Decoder(BrokerEvent).decode


class InFlightFile:
    """This is a worker's side. A slot is given by the index of its first word, which is never zero."""

    _map: mmap.mmap
    _words: memoryview

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._file: int | None = None
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._used, self._allocated = 8 * _FIRST_SLOT, 0

    def put(self, event: BrokerEvent, bytes_out: int, destinations: int) -> int:
        """Record an event and give its slot, or 0 if there is no room for it."""
        data = records.encode(event)
        length = len(data)
        size = max(_SMALLEST_SLOT_BYTES, 1 << (8 * _JSON + length).bit_length())
        free = self._free[size]
        slot = free.pop() if free else self._new_slot(size)
        if slot:
            start, words = 8 * (slot + _JSON), self._words
            self._map[start : start + length] = data
            words[slot + _TIME] = time.time_ns()
            words[slot + _BYTES_OUT] = bytes_out
            words[slot + _DESTINATIONS] = destinations
            words[slot + _LENGTH] = length
        return slot

    def set_debit(self, slot: int, bytes_out: int, destinations: int) -> None:
        self._words[slot + _BYTES_OUT] = bytes_out
        self._words[slot + _DESTINATIONS] = destinations

    def release(self, slots: list[int], logged_after: int | None = None) -> None:
        """Free these slots. The event of no other slot is in the log at or before record `logged_after`."""
        words, free = self._words, self._free
        for slot in slots:
            words[slot + _LENGTH] = 0
            free[words[slot + _SIZE]].append(slot)
        if logged_after is not None:
            words[_LOGGED_AFTER] = logged_after

    def _new_slot(self, size: int) -> int:
        end = self._used + size
        if end + _GROWTH_BYTES > FILE_BYTES:
            return 0
        try:
            file = self._file or self._create()
            # Writing to a page that has no disk block would kill the process if the disk were full.
            if end + 8 > self._allocated:
                os.posix_fallocate(file, 0, end + _GROWTH_BYTES)
                self._allocated = end + _GROWTH_BYTES
        except OSError:
            return 0
        slot, self._used = self._used // 8, end
        self._words[slot + _SIZE] = size
        return slot

    def _create(self) -> int:
        """The file gets its name only once it is locked, or the daemon could take it for a dead worker's."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        path = os.path.join(self._folder, os.urandom(8).hex())
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            os.ftruncate(file, FILE_BYTES)
            self._map = mmap.mmap(file, FILE_BYTES)
            os.rename(path, path + _SUFFIX)
        except OSError:
            os.close(file)
            os.unlink(path)
            raise
        self._file, self._words = file, memoryview(self._map).cast("Q")
        return file


def recover(folder: str, log_folder: str, log: Callable[[list[BrokerEvent], int], bool]) -> None:
    """Give `log` the events that dead workers left and the log lacks, and how many more were unreadable.

    It says whether they reached the log. Until they have, their file is kept.
    """
    with contextlib.suppress(OSError):  # The next call tries again.
        for name in os.listdir(folder):
            if name.endswith(_SUFFIX):
                with open(path := os.path.join(folder, name), "rb") as file:
                    if _is_abandoned(file.fileno()):
                        if not log(*_unlogged(file.fileno(), log_folder)):
                            return
                        os.unlink(path)


def _is_abandoned(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlogged(file: int, log_folder: str) -> tuple[list[BrokerEvent], int]:
    found: dict[tuple[object, object], BrokerEvent] = {}
    unreadable = 0
    for event in _events(file):
        if event is None:
            unreadable += 1
        # A request that waited for its connection is recorded again, and for an instant has two slots.
        elif (key := (event.flow, event.part)) not in found or event.debit.bytes_out:
            found[key] = event
    after_seq = int.from_bytes(os.pread(file, 8, 8 * _LOGGED_AFTER), sys.byteorder)
    for run in {event.run_id for event in found.values()}:
        with contextlib.suppress(EgressError):  # If the log is damaged, a repeat is better than a gap.
            for logged in query.events(log_folder, run=run, after_seq=after_seq):
                if isinstance(logged, DecisionEvent | FlowSent):
                    found.pop((logged.flow, logged.part), None)
    return sorted(found.values(), key=lambda event: event.ts), unreadable


def _events(file: int) -> Iterator[BrokerEvent | None]:
    """Give the event of each slot in use, or None for one that is damaged, as after a power cut."""
    offset = 8 * _FIRST_SLOT
    while len(head := os.pread(file, 8 * _JSON, offset)) == 8 * _JSON:
        size, length, nanoseconds, bytes_out, destinations = memoryview(head).cast("Q")
        if not _SMALLEST_SLOT_BYTES <= size <= FILE_BYTES or length > size:
            if size:
                yield None
            return
        if length:
            try:
                event: BrokerEvent = _decode(os.pread(file, length, offset + 8 * _JSON))
            except records.NOT_JSON:
                yield None
            else:
                event.ts, event.error = records.timestamp(nanoseconds / 1e9), OUTCOME_UNKNOWN
                event.debit = Charge(bytes_out, destinations)
                yield event
        offset += size
