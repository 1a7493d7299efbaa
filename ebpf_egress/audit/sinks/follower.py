"""Defines the `Sink` interface, and the thread that feeds one sink from the log.

The log itself is the sink's buffer, so a sink that is slow or stalled delays nothing else and loses nothing
until retention removes it.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from ebpf_egress.audit.log import segments
from ebpf_egress.audit.log.segments import Position

BATCH_RECORDS = 500
_POLL_SECONDS = 0.2
_CLOSE_SECONDS = 1


class Sink(Protocol):
    """A sink is given each line of the log in order. Both methods are called on a thread of its own."""

    def start(self, opened_at: Position) -> Position:
        """Give the position to read from: a cursor that the sink stored, or where this daemon began."""

    def write(self, lines: Sequence[bytes], cursor: Position) -> None:
        """Deliver the lines, blocking for as long as that and any retries take. An OSError ends the copy.

        A sink that stores `cursor` afterwards, and starts from it, delivers each line at least once.
        """


class SinkFollower:
    """Feeds a sink with the records up to `end()`, since those of a write in progress may be taken back."""

    def __init__(self, sink: Sink, folder: str, opened_at: Position, end: Callable[[], Position]) -> None:
        self._sink, self._folder, self._end = sink, folder, end
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, args=(opened_at,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Give the sink a moment to take what is left, but do not wait for one that has stalled."""
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    def _follow(self, opened_at: Position) -> None:
        with contextlib.suppress(OSError):
            cursor, closing = self._sink.start(opened_at), False
            while not closing:
                closing = self._closing.wait(_POLL_SECONDS)
                while cursor < self._end():
                    lines, cursor = self._read(cursor)
                    if not lines:
                        break
                    self._sink.write(lines, cursor)

    def _read(self, cursor: Position) -> tuple[list[bytes], Position]:
        end = self._end()
        lines: list[bytes] = []
        with contextlib.suppress(OSError):  # The next poll tries again.
            for segment, offset, line in segments.lines(self._folder, cursor):
                if (segment, offset) >= end or len(lines) == BATCH_RECORDS:
                    break
                lines.append(line)
                cursor = Position(segment, offset + len(line))
        return lines, cursor
