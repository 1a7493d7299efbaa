import struct

import pytest
from dnslib import EDNS0, RCODE, DNSRecord

from ebpf_egress.resolver import wire
from ebpf_egress.resolver.queries import read_query, write_answer, write_failure
from ebpf_egress.resolver.replies import Unusable, UpstreamQuery, UpstreamReply, read_reply, write_query
from tests.support.dns import addresses_in, reply_to

NAME = "api.example.test"
ASKED = UpstreamQuery(7, NAME, 4)
QUERY = DNSRecord.parse(write_query(ASKED))
QUESTION = b"\x03api\x07example\x04test\x00\x00\x01\x00\x01"
OPT = b"\x00\x00\x29\x10\x00\x00\x00\x00\x00\x00\x00"
SOA = "example.test. 60 SOA ns.example.test. root.example.test. 1 1 1 1 20"
ONE = ["203.0.113.10"]


def header(flags=0x0100, questions=1, answers=0, extra=0):
    return struct.pack("!6H", 7, flags, questions, answers, 0, extra)


def record(type_=1, data=bytes([203, 0, 113, 10]), ttl=60, class_=1, name=b"\xc0\x0c"):
    return name + struct.pack("!HHIH", type_, class_, ttl, len(data)) + data


def raw_reply(*records):
    return header(0x8180, answers=len(records)) + QUESTION + b"".join(records)


BAD_QUERIES = {
    "no question": (header(questions=0), wire.FORMERR),
    "two questions": (header(questions=2) + QUESTION * 2, wire.FORMERR),
    "update": (header(0x2800) + QUESTION, wire.NOTIMP),
    "pointer to itself": (header() + b"\xc0\x0c\x00\x01\x00\x01", wire.FORMERR),
    "pointer loop": (header() + b"\x01a\xc0\x0c\x00\x01\x00\x01", wire.FORMERR),
    "pointer into the header": (header() + b"\xc0\x04\x00\x01\x00\x01", wire.FORMERR),
    "label of 64": (header() + b"\x40" + b"a" * 64 + b"\x00\x00\x01\x00\x01", wire.FORMERR),
    "name of 257": (header() + b"\x01a" * 128 + b"\x00\x00\x01\x00\x01", wire.FORMERR),
    "65535 records": (header(extra=65535) + QUESTION, wire.FORMERR),
    "two OPTs": (header(extra=2) + QUESTION + OPT * 2, wire.FORMERR),
    "EDNS version 1": (header(extra=1) + QUESTION + OPT[:6] + b"\x01" + OPT[7:], wire.BADVERS),
}


@pytest.mark.parametrize(("message", "rcode"), BAD_QUERIES.values(), ids=BAD_QUERIES)
def test_a_bad_query_gets_its_error(message, rcode):
    query = read_query(message)
    answer = DNSRecord.parse(write_answer(query, query.error))
    assert answer.header.id == 7
    assert answer.header.rcode + sum(option.edns_rcode << 4 for option in answer.ar) == rcode


def test_a_response_gets_no_answer():
    assert read_query(raw_reply(record())) is None


def test_no_prefix_of_a_query_is_taken_for_one():
    message = header(extra=1) + QUESTION + OPT
    assert read_query(message).name == NAME
    for length in range(len(message)):
        query = read_query(message[:length])
        assert query is None if length < 12 else query.error == wire.FORMERR


@pytest.mark.parametrize(
    ("name", "spelt"),
    [
        (b"\x03API\x04Test", "api.test"),
        (b"\x08api.test", "api\\046test"),
        (b"\x03\xff\x1b*\x04test", "\\255\\027\\042.test"),
        (b"\x04\\046", "\\092046"),
        (b"", "."),
        (b"\x01a" * 127, ".".join("a" * 127)),
    ],
)
def test_a_name_has_one_spelling_and_is_echoed_as_sent(name, spelt):
    message = header() + name + b"\x00\x00\x01\x00\x01"
    query = read_query(message)
    assert query.name == spelt
    assert write_answer(query, wire.NXDOMAIN)[12:] == message[12:]


@pytest.mark.parametrize(("edns", "limit"), [(None, 512), (0, 512), (800, 800), (4096, 1232)])
@pytest.mark.parametrize(("type_", "prefix", "size"), [("A", "203.0.113.", 16), ("AAAA", "2001:db8::", 28)])
def test_a_truncated_answer_holds_all_that_fit(edns, limit, type_, prefix, size):
    sent = DNSRecord.question(NAME, type_)
    if edns is not None:
        sent.add_ar(EDNS0(udp_len=edns))
    query = read_query(bytes(sent.pack()))
    addresses = [f"{prefix}{n}" for n in range(1, 101)]
    message = write_answer(query, wire.NOERROR, addresses, 60, query.datagram_bytes)
    answer = DNSRecord.parse(message)
    assert limit - size < len(message) <= limit
    assert (answer.header.tc, len(answer.ar)) == (1, len(sent.ar))
    fitting = addresses[: len(answer.rr)]
    assert addresses_in(answer) == fitting
    assert not DNSRecord.parse(write_answer(query, wire.NOERROR, fitting, 60, limit)).header.tc


def other_question(name, type_="A", class_="IN"):
    query = DNSRecord.question(name, type_, class_)
    return reply_to(query, f"{NAME}. 60 A 203.0.113.66", id=7)


REPLIES = {
    "address": (raw_reply(record()), UpstreamReply(0, ONE, 60)),
    "repeated address": (raw_reply(record(), record(ttl=9)), UpstreamReply(0, ONE, 9)),
    "TTL of a week": (raw_reply(record(ttl=604800)), UpstreamReply(0, ONE, 3600)),
    "negative TTL": (raw_reply(record(ttl=1 << 31)), UpstreamReply(0, ONE, 0)),
    "unknown type": (raw_reply(record(65280, b"\xc0\xff"), record()), UpstreamReply(0, ONE, 60)),
    "empty record": (raw_reply(record(10, b""), record()), UpstreamReply(0, ONE, 60)),
    "broken HTTPS record": (raw_reply(record(65, b"\x00"), record()), UpstreamReply(0, ONE, 60)),
    "chain out of order, in mixed case": (
        reply_to(QUERY, f"C.test. 60 A {ONE[0]}\nb.test. 8 CNAME c.TEST.\n{NAME}. 60 CNAME b.test."),
        UpstreamReply(0, ONE, 8, 2),
    ),
    "address of another name": (reply_to(QUERY, "other.test. 60 A 203.0.113.66"), UpstreamReply(0, [], 5)),
    "address of another class": (raw_reply(record(class_=3)), UpstreamReply(0, [], 5)),
    "address of the other family": (raw_reply(record(28, bytes(16))), UpstreamReply(0, [], 5)),
    "address as authority": (
        reply_to(QUERY, authority=f"{NAME}. 60 A 203.0.113.66"),
        UpstreamReply(0, [], 5),
    ),
    "address with NXDOMAIN": (reply_to(QUERY, f"{NAME}. 60 A {ONE[0]}", rcode=3), UpstreamReply(3, [], 0)),
    "no such name": (reply_to(QUERY, authority=SOA, rcode=RCODE.NXDOMAIN), UpstreamReply(3, [], 20)),
    "chain to no address": (reply_to(QUERY, f"{NAME}. 60 CNAME b.test.", SOA), UpstreamReply(0, [], 20, 1)),
    "unfinished chain": (reply_to(QUERY, f"{NAME}. 60 CNAME b.test."), UpstreamReply(0, [], 60, 1, "b.test")),
    "chain to an odd name": (raw_reply(record(5, b"\x03a b\x00")), Unusable.FAILED),
    "chain in a loop": (raw_reply(record(5, b"\xc0\x0c")), Unusable.FAILED),
    "alias past its record": (raw_reply(record(5, b"\x01b"), record()), Unusable.FAILED),
    "address of 5 bytes": (raw_reply(record(data=bytes(5))), Unusable.FAILED),
    "address of 16 bytes": (raw_reply(record(data=bytes(16))), Unusable.FAILED),
    "pointer loop": (raw_reply(record(name=b"\x01a\xc0\x22")), Unusable.FAILED),
    "referral": (reply_to(QUERY, authority="test. 60 NS ns.test.", ra=0, aa=0), Unusable.FAILED),
    "truncated, no question": (header(0x8380, questions=0), Unusable.TRUNCATED),
    "FORMERR, no question": (header(0x8181, questions=0), Unusable.NO_EDNS),
    "address, no question": (header(0x8180, 0, 1) + record(name=QUESTION[:-4]), Unusable.STRAY),
    "our own query": (write_query(ASKED), Unusable.STRAY),
    "another id": (b"\x00\x08" + raw_reply(record())[2:], Unusable.STRAY),
    "another name": (other_question("other.test"), Unusable.STRAY),
    "another type": (other_question(NAME, "AAAA"), Unusable.STRAY),
    "another class": (other_question(NAME, "A", "CH"), Unusable.STRAY),
}


@pytest.mark.parametrize(("message", "expected"), REPLIES.values(), ids=REPLIES)
def test_replies(message, expected):
    assert read_reply(ASKED, message) == expected


def test_no_prefix_of_a_reply_admits_anything():
    message = REPLIES["chain out of order, in mixed case"][0]
    assert all(isinstance(read_reply(ASKED, message[:length]), Unusable) for length in range(len(message)))


def test_a_huge_reply_is_cut_to_the_limit():
    message = raw_reply(*(record(data=n.to_bytes(4)) for n in range(4000)))
    assert len(read_reply(ASKED, message).addresses) == 256


def test_a_failure_keeps_the_id_and_question_and_answers_no_fragment_or_response():
    failure = write_failure(header(extra=1) + QUESTION + OPT)
    parsed = DNSRecord.parse(failure)
    assert (parsed.header.id, parsed.header.qr, parsed.header.rcode) == (7, 1, RCODE.SERVFAIL)
    assert parsed.q == QUERY.q
    assert write_failure(failure) is write_failure(header()[:-1]) is None
