"""Fuzzes the broker's ClientHello reader."""

from ebpf_egress.broker.downstream.client_hello import HelloState, read_hello
from tests.support.client_hellos import extension, message, openssl_hello, records, server_name

SEEDS = [
    openssl_hello("api.example.test"),
    records(message(extension(21, bytes(9)), server_name(b"A.test.")), 7),
    records(message(server_name(b"a.test", b"b.test"))),
]


def check(data):
    """A verdict, once given, stands whatever else arrives; and none comes before the length asked for."""
    whole = read_hello(data)
    part = read_hello(data[: sum(data[-2:]) % (len(data) + 1)])
    if part.state is not HelloState.INCOMPLETE:
        assert part == whole
    elif whole.state is HelloState.PARSED:
        assert part.wanted <= len(data)
    if whole.name is not None:
        name = whole.name.encode("latin-1")
        assert name == name.lower() and len(name) <= 255
