import pytest

from ebpf_egress.broker.downstream.client_hello import HelloState, read_hello
from ebpf_egress.model.reasons import Reason
from tests.support.client_hellos import extension, message, openssl_hello, records, server_name, vector

NAME = server_name(b"api.example.test")


def padded(size):
    return message(extension(21, bytes(size - len(message(NAME)) - 4)), NAME)


PARSED = {
    "openssl": (openssl_hello("api.example.test"), "api.example.test"),
    "openssl, no name": (openssl_hello(None), None),
    "case and one dot": (records(message(server_name(b"API.Example.test."))), "api.example.test"),
    "two dots": (records(message(server_name(b"a.test.."))), "a.test."),
    "a record for each byte": (records(message(NAME), 1), "api.example.test"),
    "post-quantum": (records(message(extension(51, bytes(1900)), NAME), 700), "api.example.test"),
    "at the cap": (records(padded(16384), 5000), "api.example.test"),
}
INVALID = {
    "http": (b"GET / HTTP/1.1\r\n", Reason.NOT_TLS),
    "another version": (b"\x16\x02", Reason.NOT_TLS),
    "an empty record": (b"\x16\x03\x01\0\0", Reason.NOT_TLS),
    "a server's hello": (b"\x16\x03\x01\0\x10\x02", Reason.NOT_TLS),
    "data between records": (records(message(NAME)[:20]) + b"\x17\x03\x03\0\x01x", Reason.NOT_TLS),
    "two extensions": (records(message(NAME, NAME)), Reason.NOT_TLS),
    "two entries": (records(message(server_name(b"a.test", b"b.test"))), Reason.NOT_TLS),
    "an empty name": (records(message(server_name(b""))), Reason.NOT_TLS),
    "another name type": (records(message(extension(0, vector(b"\1" + vector(b"a", 2), 2)))), Reason.NOT_TLS),
    "an extension too long": (records(message(NAME, b"\0\x15\0\x09x")), Reason.NOT_TLS),
    "past the cap": (records(padded(16385))[:9], Reason.HELLO_TOO_LONG),
}


@pytest.mark.parametrize("case", PARSED)
def test_a_hello_is_incomplete_until_its_last_byte_whatever_follows(case):
    stream, name = PARSED[case]
    for cut in range(0, len(stream), 1 + len(stream) // 2000):
        hello = read_hello(stream[:cut])
        assert hello.state is HelloState.INCOMPLETE
        assert cut < hello.wanted <= len(stream)
    assert read_hello(stream)[:2] == read_hello(stream + b"\x17early data")[:2] == (HelloState.PARSED, name)


@pytest.mark.parametrize("case", INVALID)
def test_what_is_no_hello_is_invalid(case):
    stream, reason = INVALID[case]
    assert read_hello(stream)[:3] == (HelloState.INVALID, None, reason)
