import pytest

from ebpf_egress.config.servers import parse_server


@pytest.mark.parametrize(
    ("text", "server"),
    [
        ("203.0.113.53", ("203.0.113.53", 53)),
        ("203.0.113.53:5353", ("203.0.113.53", 5353)),
        ("2001:db8::53", ("2001:db8::53", 53)),
        ("[2001:db8::53]", ("2001:db8::53", 53)),
        ("[2001:db8::53]:5353", ("2001:db8::53", 5353)),
        ("fe80::1%lo", ("fe80::1%lo", 53)),
    ],
)
def test_an_address_may_have_a_port(text, server):
    assert parse_server(text) == server


@pytest.mark.parametrize(
    "text", ["", "dns.example.test", "203.0.113", "203.0.113.53:0", "203.0.113.53:65536", "fe80::1%absent0"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="write an address"):
        parse_server(text)
