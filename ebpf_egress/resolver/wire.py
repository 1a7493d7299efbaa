"""Reads DNS messages that cannot be trusted.

dnslib writes all our messages, but its record parser is not fit for hostile input: it recurses through
compression pointers without limit, accepts labels past 63 bytes, lets a record's data disagree with its
stated length, and rejects a whole message over a record that we would never look at.
"""

from typing import NamedTuple

from dnslib import DNSHeader
from dnslib.buffer import Buffer
from dnslib.buffer import BufferError as ShortBuffer

HEADER_BYTES = 12
MAX_NAME_BYTES = 255
MAX_POINTERS = 16
# The most that we send or ask for over UDP: it fits the smallest IPv6 MTU unfragmented.
EDNS_BYTES = 1232

NOERROR, FORMERR, SERVFAIL, NXDOMAIN, NOTIMP, BADVERS = 0, 1, 2, 3, 4, 16
A, CNAME, SOA, TXT, AAAA, SRV, OPT = 1, 5, 6, 16, 28, 33, 41
IN = 1

Labels = tuple[bytes, ...]

_SPELLING = [
    chr(byte) if byte in b"abcdefghijklmnopqrstuvwxyz0123456789-_" else f"\\{byte:03d}" for byte in range(256)
]


class MalformedMessage(Exception):
    """The peer's message breaks the wire format or one of our limits."""


class WireQuestion(NamedTuple):
    labels: Labels
    type: int
    class_: int


class ResourceRecord(NamedTuple):
    labels: Labels
    type: int
    class_: int
    ttl: int
    data: bytes
    data_offset: int


def spell(labels: Labels) -> str:
    """Give a name its one spelling: lower case, with odd bytes, and dots inside a label, as \\DDD."""
    return ".".join(label.lower().decode("latin-1").translate(_SPELLING) for label in labels) or "."


class MessageReader:
    """It walks one message from its start. Every method raises MalformedMessage, and nothing else."""

    def __init__(self, message: bytes) -> None:
        if len(message) < HEADER_BYTES:
            raise MalformedMessage("shorter than a header")
        self._message = message
        self._buffer = Buffer(message)
        self.header = DNSHeader.parse(self._buffer)

    def question(self) -> WireQuestion:
        labels, self._buffer.offset = self._name(self._buffer.offset)
        try:
            return WireQuestion(labels, *self._buffer.unpack("!HH"))
        except ShortBuffer:
            raise MalformedMessage("the question is cut short") from None

    def record(self) -> ResourceRecord:
        labels, self._buffer.offset = self._name(self._buffer.offset)
        try:
            type_, class_, ttl, length = self._buffer.unpack("!HHIH")
            offset = self._buffer.offset
            return ResourceRecord(labels, type_, class_, ttl, self._buffer.get(length), offset)
        except ShortBuffer:
            raise MalformedMessage("a record is cut short") from None

    def target(self, alias: ResourceRecord, offset: int = 0) -> Labels:
        """Give the name that ends a record's data, and starts at this offset in it."""
        labels, end = self._name(alias.data_offset + offset)
        if end != alias.data_offset + len(alias.data):
            raise MalformedMessage("an alias does not fill its record")
        return labels

    def _name(self, at: int) -> tuple[Labels, int]:
        """Give the name at an offset, and the offset after it."""
        message, labels, size, pointers, end = self._message, [], 1, 0, 0
        try:
            while length := message[at]:
                if length >= 0xC0:
                    target = (length & 0x3F) << 8 | message[at + 1]
                    pointers += 1
                    if not HEADER_BYTES <= target < at or pointers > MAX_POINTERS:
                        raise MalformedMessage("a bad compression pointer")
                    end, at = end or at + 2, target
                    continue
                size += length + 1
                if length > 63 or size > MAX_NAME_BYTES:
                    raise MalformedMessage("a name or label is too long")
                labels.append(message[at + 1 : at + 1 + length])
                at += 1 + length
        except IndexError:
            raise MalformedMessage("a name is cut short") from None
        return tuple(labels), end or at + 1
