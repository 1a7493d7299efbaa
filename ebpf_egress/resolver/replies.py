"""The upstream's side of the protocol: our queries out, its replies in. No I/O."""

import ipaddress
import re
from enum import Enum
from typing import NamedTuple

import dnslib

from ebpf_egress.resolver import wire

MAX_RECORDS = 512
MAX_ADDRESSES = 256
MAX_DATA_BYTES = 16 << 10
MAX_ALIASES = 16
MAX_TTL = 3600
MAX_NEGATIVE_TTL = 30
# Many forwarders send no SOA with "no address of that family"; each A lookup would cost an AAAA query.
BARE_EMPTY_TTL = 5

_HOST_NAME = re.compile(r"(?=.{1,253}\Z)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
# What is asked for is called a family: 4 or 6 for addresses, and for other records the number of their type.
_TYPES = {4: wire.A, 6: wire.AAAA, wire.TXT: wire.TXT, wire.SRV: wire.SRV}
_SRV_NUMBERS_BYTES = 6
_ADDRESS_BYTES = {wire.A: 4, wire.AAAA: 16}
_SHORTEST_SOA = 22


class UpstreamQuery(NamedTuple):
    """This is all that goes into an upstream query. Nothing else of the sandbox's message leaves the node."""

    id: int
    name: str
    family: int
    edns: bool = True


class UpstreamReply(NamedTuple):
    rcode: int
    addresses: list[str]
    ttl: int
    aliases: int = 0
    # Where a CNAME chain broke off, if the server left the rest to us.
    next_name: str | None = None
    records: tuple[bytes, ...] = ()  # the data of SRV or TXT records, with no compressed name


class Unusable(Enum):
    STRAY = "not a reply to this query"
    TRUNCATED = "ask again over TCP"
    NO_EDNS = "ask again without EDNS"
    FAILED = "ask another server"


def is_host_name(name: str) -> bool:
    return _HOST_NAME.fullmatch(name) is not None


def write_query(asked: UpstreamQuery) -> bytes:
    question = dnslib.DNSQuestion(asked.name.encode(), _TYPES[asked.family])
    options = [dnslib.EDNS0(udp_len=wire.EDNS_BYTES)] if asked.edns else []
    return bytes(dnslib.DNSRecord(dnslib.DNSHeader(asked.id), q=question, ar=options).pack())


def read_reply(asked: UpstreamQuery, message: bytes) -> UpstreamReply | Unusable:
    try:
        reader = wire.MessageReader(message)
    except wire.MalformedMessage:
        return Unusable.STRAY
    header = reader.header
    if header.id != asked.id or not header.qr or header.opcode or header.q > 1:
        return Unusable.STRAY
    try:
        if header.q:
            labels, type_, class_ = reader.question()
            if (wire.spell(labels), type_, class_) != (asked.name, _TYPES[asked.family], wire.IN):
                return Unusable.STRAY
        # Some servers leave the question out of these three, none of which admits anything.
        if header.tc:
            return Unusable.TRUNCATED
        if header.rcode in (wire.FORMERR, wire.NOTIMP) and asked.edns:
            return Unusable.NO_EDNS
        if header.rcode not in (wire.NOERROR, wire.NXDOMAIN):
            return Unusable.FAILED
        return _follow(asked, reader) if header.q else Unusable.STRAY
    except wire.MalformedMessage:
        return Unusable.FAILED


def _follow(asked: UpstreamQuery, reader: wire.MessageReader) -> UpstreamReply | Unusable:
    """Walk from the name asked for to its addresses. Records off that path count for nothing."""
    header, type_ = reader.header, _TYPES[asked.family]
    records = [reader.record() for _ in range(min(header.a + header.auth, MAX_RECORDS))]
    answers: dict[tuple[str, int], list[wire.ResourceRecord]] = {}
    for record in records[: header.a]:
        if record.class_ == wire.IN and record.type in (type_, wire.CNAME):
            answers.setdefault((wire.spell(record.labels), record.type), []).append(record)

    name, ttl, aliases = asked.name, MAX_TTL, 0
    while alias := answers.get((name, wire.CNAME)):
        aliases += 1
        if aliases > MAX_ALIASES:
            return Unusable.FAILED
        name, ttl = wire.spell(reader.target(alias[0])), min(ttl, _ttl(alias[0].ttl))

    if header.rcode == wire.NOERROR and (found := answers.get((name, type_))):
        if type_ not in _ADDRESS_BYTES:
            data = tuple(dict.fromkeys(_data(reader, record) for record in found))
            if sum(map(len, data)) > MAX_DATA_BYTES:
                return Unusable.FAILED
            ttl = min(ttl, *(_ttl(record.ttl) for record in found))
            return UpstreamReply(wire.NOERROR, [], ttl, aliases, records=data)
        if any(len(record.data) != _ADDRESS_BYTES[type_] for record in found):
            return Unusable.FAILED
        packed = list(dict.fromkeys(record.data for record in found))[:MAX_ADDRESSES]
        ttl = min(ttl, *(_ttl(record.ttl) for record in found))
        return UpstreamReply(wire.NOERROR, [str(ipaddress.ip_address(data)) for data in packed], ttl, aliases)

    for record in records[header.a :]:
        if record.type == wire.SOA and len(record.data) >= _SHORTEST_SOA:
            minimum = int.from_bytes(record.data[-4:])
            return UpstreamReply(
                header.rcode, [], min(ttl, _ttl(record.ttl), minimum, MAX_NEGATIVE_TTL), aliases
            )
    if header.rcode == wire.NXDOMAIN:
        return UpstreamReply(wire.NXDOMAIN, [], 0, aliases)
    if aliases:
        return UpstreamReply(wire.NOERROR, [], ttl, aliases, name) if is_host_name(name) else Unusable.FAILED
    if not (header.ra or header.aa):
        return Unusable.FAILED  # A referral from a server that does not recurse.
    return UpstreamReply(wire.NOERROR, [], BARE_EMPTY_TTL)


def _data(reader: wire.MessageReader, record: wire.ResourceRecord) -> bytes:
    if record.type != wire.SRV:
        return record.data
    labels = (*reader.target(record, _SRV_NUMBERS_BYTES), b"")
    return record.data[:_SRV_NUMBERS_BYTES] + b"".join(bytes([len(label)]) + label for label in labels)


def _ttl(stated: int) -> int:
    """RFC 2181 reads a TTL with its top bit set as zero."""
    return 0 if stated >> 31 else stated
