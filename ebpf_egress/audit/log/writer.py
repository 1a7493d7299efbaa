"""Writes the audit log as one hash chain across segments and restarts."""

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ebpf_egress.audit.log import records, segments
from ebpf_egress.audit.log.checkpoints import CheckpointSigner
from ebpf_egress.audit.log.index import Indexer
from ebpf_egress.audit.log.records import ChainHead
from ebpf_egress.audit.log.segments import Position
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import Checkpoint, Event, LogPruned, LogRepaired, LogResumed, RunEnded

SEGMENT_BYTES = 64 << 20
SEGMENT_SECONDS = 24 * 3600
CHECKPOINT_SECONDS = 30
_SEGMENTS_UNDER_CAP = 8
_CATCH_UP_RECORDS = 5_000  # One `maintain` indexes at most this many, since it holds up the daemon's loop.
_FRAGMENT_BYTES = 4096
_SIGNED_AT_ONCE = frozenset({RunEnded, LogPruned})


class LogUnwritable(EgressError):
    """The events were not recorded, so what they describe must not go ahead."""


class AuditLog:
    """A record is in the file when `append` returns, and is synced after the next `maintain`."""

    def __init__(
        self,
        folder: str,
        node: str,
        retention: float | None,
        group: int | None = None,
        segment_bytes: int = SEGMENT_BYTES,
        signer: CheckpointSigner | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self.signer = signer
        self.removed_for_size = 0
        """The size cap has removed the records up to this one before their time."""
        self._max_bytes = max_bytes
        self._unsigned_since: float | None = None  # This is on the monotonic clock.
        self.folder, self.node, self._retention = folder, node, retention
        self._group = -1 if group is None else group
        self._segment_bytes = (
            min(segment_bytes, max_bytes // _SEGMENTS_UNDER_CAP) if max_bytes else segment_bytes
        )
        self._file: int | None = None
        self._begun: str | None = None
        self._outage: LogResumed | None = None
        self._own_events: list[Event] = []
        self._syncer = ThreadPoolExecutor(1, "audit-sync")
        self._sync: Future[None] | None = None
        self._unsynced = False
        try:
            self._lock = _lock_folder(folder, self._group)
            self._recover()
        except OSError as error:
            raise LogUnwritable(f"cannot open the audit log in {folder}: {error.strerror}") from error
        self._index = Indexer(folder)
        self._index.update(_CATCH_UP_RECORDS)
        self.opened_at = self._end = Position(self._segment, self._size)
        self._write_own_events()

    @property
    def head(self) -> ChainHead:
        return self._head

    def end(self) -> Position:
        """Give the position after the last record that was written whole. Any thread may call this."""
        return self._end

    @property
    def writable(self) -> bool:
        return self._outage is None

    @property
    def problem(self) -> str | None:
        if self._outage is None:
            return None
        return f"cannot write the audit log in {self.folder}: {self._outage.cause}"

    @property
    def signing_problem(self) -> str | None:
        return self.signer.problem if self.signer else None

    def append(self, event: Event) -> Event:
        return self.extend([event])[0]

    def extend(self, events: Sequence[Event]) -> list[Event]:
        """Record all of the events or none, and give them as recorded."""
        if self._outage is None:
            try:
                return self._write(events)
            except OSError as error:
                self._fail(error)
        assert self._outage is not None
        self._outage.refused += len(events)
        raise LogUnwritable(self.problem)

    def maintain(self) -> None:
        """Index, sign, sync, rotate and prune the log. Call this about once a second."""
        self._write_own_events()
        self._index.update(_CATCH_UP_RECORDS)
        if self._outage is None:
            try:
                self._start_sync()
                self._rotate_if_due()
                self._sign_if_older(CHECKPOINT_SECONDS)
                self._prune()
            except OSError as error:
                self._fail(error)

    def close(self) -> None:
        self._write_own_events()
        if self._outage is None:
            with contextlib.suppress(OSError):  # The next daemon signs them.
                self._sign_if_older(0)
        self._index.update(_CATCH_UP_RECORDS)
        self._index.close()
        self._release_file()
        self._syncer.shutdown()
        os.close(self._lock)

    def _recover(self) -> None:
        """Find the head. Whole lines that are no record stay where they are, for `log verify` to name."""
        known = segments.listed(self.folder)
        self._segment = known[-1] if known else 1
        self._size = os.path.getsize(self._path()) if known else 0
        self._head = records.GENESIS
        for segment in reversed(known):
            for line in segments.lines_backwards(self.folder, segment):
                if segment == self._segment and not line.endswith(b"\n"):
                    self._size -= len(line)
                    fragment = line[:_FRAGMENT_BYTES].decode(errors="backslashreplace")
                    self._own_events.append(LogRepaired(bytes=len(line), fragment=fragment))
                elif record := records.parse_header(line):
                    self._head = ChainHead(max(record.seq, self._segment - 1), record.hash)
                    if record.name != Checkpoint.name:
                        self._unsigned_since = -math.inf
                    return

    def _write_own_events(self) -> None:
        """Write the events about the log itself. After a failure, this also finds out if it is over."""
        events = self._own_events + ([self._outage] if self._outage else [])
        if events:
            try:
                self._write(events)
            except OSError as error:
                self._fail(error)
            else:
                self._own_events, self._outage = [], None

    def _fail(self, error: OSError) -> None:
        self._release_file()
        if self._outage is None:
            since = records.timestamp(time.time())
            self._outage = LogResumed(since=since, cause=error.strerror, refused=0)

    def _sign_if_older(self, seconds: float) -> None:
        if (
            self.signer
            and self._unsigned_since is not None
            and time.monotonic() - self._unsigned_since >= seconds
        ):
            self._write([self._checkpoint()])

    def _checkpoint(self, last_file_ended: str | None = None) -> Checkpoint:
        retention = None if self._retention is None else float(self._retention)
        return Checkpoint(retention=retention, max_bytes=self._max_bytes, last_file_ended=last_file_ended)

    def _with_checkpoints(self, events: Sequence[Event]) -> Sequence[Event]:
        """A checkpoint starts each later file, and follows each run's end and each pruning in one write."""
        if not self._size and (earlier := [s for s in segments.listed(self.folder) if s < self._segment]):
            ended = os.path.getmtime(segments.path(self.folder, earlier[-1]))
            events = [self._checkpoint(records.timestamp(ended)), *events]
        if _SIGNED_AT_ONCE.isdisjoint(map(type, events)):
            return events
        return [*events, self._checkpoint()]

    def _write(self, events: Sequence[Event]) -> list[Event]:
        """Give the events as recorded, without the checkpoints among them."""
        if self._size >= self._segment_bytes:
            self._rotate()
        file = self._open()
        now, (seq, digest) = records.timestamp(time.time()), self._head
        sealed, lines = [], []
        for event in self._with_checkpoints(events) if self.signer else events:
            if isinstance(event, Checkpoint) and not (
                self.signer and self.signer.sign(event, ChainHead(seq, digest), self.node, now)
            ):
                continue
            record, line = records.seal(event, seq + 1, digest, self.node, now)
            seq, digest = record.seq, record.hash
            sealed.append(record)
            lines.append(line)
        data = b"".join(lines)
        try:
            while data:
                data = data[os.write(file, data) :]
        except OSError:
            with contextlib.suppress(OSError):  # `_open` cuts it off if this cannot.
                os.ftruncate(file, self._size)
            raise
        for record, line in zip(sealed, lines, strict=True):
            self._index.note(record, self._segment, self._size, len(line))
            self._size += len(line)
        self._head, self._unsynced = ChainHead(seq, digest), True
        self._end = Position(self._segment, self._size)
        if sealed and isinstance(sealed[-1], Checkpoint):
            self._unsigned_since = None
        elif self._unsigned_since is None:
            self._unsigned_since = time.monotonic()
        return [record for record in sealed if not isinstance(record, Checkpoint)]

    def _path(self) -> str:
        return segments.path(self.folder, self._segment)

    def _open(self) -> int:
        if self._file is None:
            file = os.open(self._path(), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
            try:
                os.fchown(file, -1, self._group)
                os.fchmod(file, 0o640)
                self._size = min(self._size, os.fstat(file).st_size)
                os.ftruncate(file, self._size)
            except OSError:
                os.close(file)
                raise
            self._file = file
            self._syncer.submit(os.fsync, self._lock)
        return self._file

    def _release_file(self) -> None:
        if self._file is not None:
            self._syncer.submit(os.fdatasync, self._file)
            self._syncer.submit(os.close, self._file)
            self._file = None

    def _start_sync(self) -> None:
        if self._sync is not None and self._sync.done():
            finished, self._sync = self._sync, None
            finished.result()
        if self._sync is None and self._unsynced and self._file is not None:
            self._unsynced = False
            self._sync = self._syncer.submit(os.fdatasync, self._file)

    def _rotate(self) -> None:
        self._release_file()
        self._segment, self._size, self._begun = self._head.seq + 1, 0, None

    def _rotate_if_due(self) -> None:
        if not self._size:
            return
        if self._was_tampered_with():
            self._rotate()
            return
        if self._begun is None:
            with open(self._path(), "rb") as file:
                first = records.parse_header(file.readline())
            self._begun = first.ts if first else ""
        longest = min(SEGMENT_SECONDS, self._retention or SEGMENT_SECONDS)
        if self._begun < records.timestamp(time.time() - longest):
            self._rotate()

    def _was_tampered_with(self) -> bool:
        """Records written to a file that was removed or replaced would reach nobody."""
        try:
            named = os.stat(self._path())
        except FileNotFoundError:
            return True
        held = named if self._file is None else os.fstat(self._file)
        return named.st_ino != held.st_ino or named.st_size != self._size

    def _prune(self) -> None:
        """Remove the oldest segment if it is past retention, and as many more as the size cap calls for."""
        known = sorted({*segments.listed(self.folder), self._segment})
        paths = [segments.path(self.folder, segment) for segment in known[:-1]]
        if paths and self._retention and time.time() - os.path.getmtime(paths[0]) > self._retention:
            self._remove(known[0], known[1], "retention")
        elif self._max_bytes:
            sizes = list(map(os.path.getsize, paths))
            # The present file is counted as full, so the log is under the cap until the next one starts.
            while sizes and sum(sizes) + max(self._size, self._segment_bytes) > self._max_bytes:
                self._remove(known[0], known[1], "size")
                self.removed_for_size = known[1] - 1
                del known[0], sizes[0]

    def _remove(self, segment: int, following: int, cause: str) -> None:
        """The removal is logged first, to explain the gap."""
        self._write([LogPruned(from_seq=segment, through_seq=following - 1, cause=cause)])
        os.fdatasync(self._open())
        os.unlink(segments.path(self.folder, segment))
        self._index.forget_before(following)


def _lock_folder(folder: str, group: int) -> int:
    """Make the folder and lock it, since two writers would fork the chain."""
    os.makedirs(folder, 0o750, exist_ok=True)
    os.chown(folder, -1, group)
    os.chmod(folder, 0o750)
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise LogUnwritable(f"another daemon is writing the audit log in {folder}") from None
    return lock
