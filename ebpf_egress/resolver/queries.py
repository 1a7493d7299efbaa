"""The sandbox's side of the protocol: its queries in, our answers out. No I/O."""

import ipaddress
from collections.abc import Sequence
from typing import NamedTuple

import dnslib

from ebpf_egress.resolver import wire

PLAIN_UDP_BYTES = 512
TCP_BYTES = 65535
# A query has room for an OPT record and a signature.
MAX_EXTRA_RECORDS = 2

_OPCODE_RD_CD = 0x7910
_QR = 0x8000
_QR_RA = 0x8080
_TC = 0x0200
_OPT_BYTES = 11
_FAMILIES = {wire.A: 4, wire.AAAA: 6, wire.TXT: wire.TXT, wire.SRV: wire.SRV}


class Query(NamedTuple):
    id: int
    flags: int
    question: wire.WireQuestion | None = None
    edns_bytes: int | None = None
    # Other than NOERROR, this is the whole answer and the name is not looked at.
    error: int = wire.NOERROR

    @property
    def name(self) -> str:
        return wire.spell(self.question.labels if self.question else ())

    @property
    def family(self) -> int | None:
        """It is 4 or 6 for addresses, the type for SRV and TXT, and None for what is never forwarded."""
        if self.question is None or self.question.class_ != wire.IN:
            return None
        return _FAMILIES.get(self.question.type)

    @property
    def datagram_bytes(self) -> int:
        return min(max(self.edns_bytes or 0, PLAIN_UDP_BYTES), wire.EDNS_BYTES)


def read_query(message: bytes) -> Query | None:
    """Give None for what must get no answer: a fragment, or a response, which could start a loop."""
    try:
        reader = wire.MessageReader(message)
    except wire.MalformedMessage:
        return None
    header = reader.header
    if header.qr:
        return None
    query = Query(header.id, header.bitmap)
    if header.opcode:
        return query._replace(error=wire.NOTIMP)
    extra = header.a + header.auth + header.ar
    if header.q != 1 or extra > MAX_EXTRA_RECORDS:
        return query._replace(error=wire.FORMERR)
    try:
        question = reader.question()
        options = [record for record in (reader.record() for _ in range(extra)) if record.type == wire.OPT]
    except wire.MalformedMessage:
        return query._replace(error=wire.FORMERR)
    if not options:
        return Query(query.id, query.flags, question)
    if len(options) > 1 or options[0].labels:
        return Query(query.id, query.flags, question, error=wire.FORMERR)
    version = options[0].ttl >> 16 & 0xFF
    return Query(
        query.id, query.flags, question, options[0].class_, wire.BADVERS if version else wire.NOERROR
    )


def write_failure(message: bytes) -> bytes | None:
    """Turn a query into SERVFAIL without parsing it. Give None for a fragment or a response."""
    flags = int.from_bytes(message[2:4])
    if len(message) < wire.HEADER_BYTES or flags & _QR:
        return None
    return message[:2] + (flags & _OPCODE_RD_CD | _QR_RA | wire.SERVFAIL).to_bytes(2) + message[4:]


def write_answer(
    query: Query, rcode: int, answers: Sequence[str | bytes] = (), ttl: int = 0, limit: int = TCP_BYTES
) -> bytes:
    """Each of `answers` is an address, or the data of another record.

    A truncated answer keeps those that fit, for clients that cannot retry over TCP.
    """
    header = dnslib.DNSHeader(query.id, query.flags & _OPCODE_RD_CD | _QR_RA | rcode & 0xF)
    answer = dnslib.DNSRecord(header)
    if query.edns_bytes is not None:
        answer.ar.append(dnslib.EDNS0(udp_len=wire.EDNS_BYTES, ext_rcode=rcode >> 4))
    if query.question is not None:
        labels, type_, class_ = query.question
        name = dnslib.DNSLabel(labels)
        answer.questions.append(dnslib.DNSQuestion(name, type_, class_))
        room = limit - (wire.HEADER_BYTES + len(name) + 6 + _OPT_BYTES * len(answer.ar))
        for each in answers:
            packed = each if isinstance(each, bytes) else ipaddress.ip_address(each).packed
            room -= 12 + len(packed)
            if room < 0:
                header.bitmap |= _TC
                break
            answer.rr.append(dnslib.RR(name, type_, wire.IN, ttl, dnslib.RD(packed)))
    return bytes(answer.pack())
