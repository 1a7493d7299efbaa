"""Any bytes, read both as a sandbox's query and as an upstream's reply."""

import ipaddress
import re

from dnslib import EDNS0, DNSRecord, EDNSOption

from ebpf_egress.resolver import wire
from ebpf_egress.resolver.queries import read_query, write_answer
from ebpf_egress.resolver.replies import (
    MAX_ADDRESSES,
    MAX_DATA_BYTES,
    MAX_TTL,
    UpstreamQuery,
    UpstreamReply,
    read_reply,
    write_query,
)
from tests.support.dns import reply_to

NAME = "a.test"
ADDRESSES = {4: [f"203.0.113.{n}" for n in range(40)], 6: [f"2001:db8::{n}" for n in range(50)], None: []}
ADDRESSES |= {wire.TXT: [b"\xff" + bytes(255)] * 6, wire.SRV: [bytes(6) + b"\1s\4test\0"] * 60}
RECORDS = {4: "A 203.0.113.1", 6: "AAAA 2001:db8::1", wire.TXT: 'TXT "a=b"', wire.SRV: "SRV 0 5 80 s.a.test."}


def _seeds():
    for family, data in RECORDS.items():
        query = DNSRecord.parse(write_query(UpstreamQuery(7, NAME, family)))
        yield reply_to(query, f"{NAME}. 60 {data}")
        yield reply_to(query, f"{NAME}. 60 CNAME b.test.\nb.test. 9 CNAME c.b.test.\nc.b.test. 60 {data}")
        yield reply_to(query, f"{NAME}. 60 CNAME b.test.")
        yield reply_to(query, authority="test. 60 SOA ns.test. root.test. 1 1 1 1 20", rcode=3)
        yield bytes(query.pack())
        query.ar = [EDNS0(udp_len=700, opts=[EDNSOption(10, b"12345678")])]
        yield bytes(query.pack())
    yield bytes(DNSRecord.question(".".join(["x" * 61] * 4)).pack())


SEEDS = list(_seeds())


def check(data):
    check_query(data)
    for family in RECORDS:
        check_reply(data, family)


def check_query(data):
    if (query := read_query(data)) is None:
        return
    assert re.fullmatch(r"[a-z0-9_.\\-]+", query.name)
    addresses = [] if query.error else ADDRESSES[query.family]
    answer = write_answer(query, query.error, addresses, 60, query.datagram_bytes)
    assert len(answer) <= query.datagram_bytes
    assert answer[:2] == data[:2]
    assert read_query(answer) is None
    if query.question:
        reader = wire.MessageReader(answer)
        assert reader.question() == query.question
        assert all(reader.record().labels == query.question.labels for _ in range(reader.header.a))


def check_reply(data, family):
    found = read_reply(UpstreamQuery(7, NAME, family), data)
    if not isinstance(found, UpstreamReply):
        return
    assert data[:2] == b"\x00\x07"
    assert data[12:20].lower() == b"\x01a\x04test\x00" or max(data[12:20]) >= 0xC0
    assert 0 <= found.ttl <= MAX_TTL
    assert len(found.addresses) <= MAX_ADDRESSES
    assert sum(map(len, found.records)) <= MAX_DATA_BYTES and not (found.records and family in (4, 6))
    for address in map(ipaddress.ip_address, found.addresses):
        assert (found.rcode, address.version) == (wire.NOERROR, family)
        assert len(address.packed).to_bytes(2) + address.packed in data
    if found.next_name:
        assert read_query(write_query(UpstreamQuery(7, found.next_name, family))).name == found.next_name
