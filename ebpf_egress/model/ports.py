"""Ranges of ports, and the aligned blocks in which the kernel's maps hold them.

A map is searched by exact key. A block of level N is 16**N ports that start at a multiple of that, so a
range takes at most about a hundred entries, and any port one lookup for each level.
"""

from collections.abc import Iterator
from typing import NamedTuple

EVERY_PORT = range(1, 65536)
LEVELS = 5
# A block's key has its level above the protocol's number. `bpf/lib/verdict.h` builds the same keys.
_LEVEL_SHIFT = 12


class PortBlock(NamedTuple):
    first: int
    level: int = 0

    def holds(self, port: int) -> bool:
        return self.first <= port < self.first + _size(self.level)

    def tagged(self, protocol: int) -> int:
        return protocol | self.level << _LEVEL_SHIFT


def blocks_of(ports: range) -> Iterator[PortBlock]:
    """Cover exactly these ports. A block may also hold port 0, which the kernel never looks up."""
    if len(ports) == 1:
        yield PortBlock(ports.start)
        return
    first = 0 if ports.start == 1 and ports.stop >= _size(1) else ports.start
    while first < ports.stop:
        level = max(n for n in range(LEVELS) if not first % _size(n) and first + _size(n) <= ports.stop)
        yield PortBlock(first, level)
        first += _size(level)


def blocks_around(port: int) -> list[PortBlock]:
    return [PortBlock(port - port % _size(level), level) for level in range(LEVELS)]


def spell_ports(ports: range) -> str:
    if len(ports) == 1:
        return str(ports.start)
    return "*" if ports == EVERY_PORT else f"{ports.start}-{ports[-1]}"


def shared_ports(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _size(level: int) -> int:
    return 1 << 4 * level
