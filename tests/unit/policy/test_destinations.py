from random import Random

import pytest

from ebpf_egress.policy import names, paths
from ebpf_egress.policy.destinations import parse_destination


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ("a.test", "https://a.test"),
        ("HTTPS://A.test:443/V1/", "https://a.test/V1"),
        ("a.test:8443", "https://a.test:8443"),
        ("http://a.test:80", "http://a.test"),
        ("tcp://203.0.113.0/24:22", "tcp://203.0.113.0/24:22"),
        ("tcp://203.0.113.9/32:22", "tcp://203.0.113.9:22"),
        ("udp://[2001:DB8::0:1]:123", "udp://[2001:db8::1]:123"),
        ("tcp://[2001:db8::/32]:22", "tcp://[2001:db8::]/32:22"),
        ("https://203.0.113.9/24/", "https://203.0.113.9/24/"),
    ],
)
def test_destinations(written, normal):
    assert str(parse_destination(written)) == normal
    assert parse_destination(normal) == parse_destination(written)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("htps://a.test", 'did you mean "https"'),
        ("https:/a.test", "two slashes"),
        ("https//a.test", "two slashes"),
        ("tcp://a.test", "port is missing"),
        ("tcp://a.test:22/x", "no path"),
        ("a.test:0", "1 to 65535"),
        ("a.test:80-90", "takes one port"),
        ("a.test, b.test", "as a list"),
        ("https://u:p@a.test", "no user name"),
        ("https://a.test/x?y=1", "no query"),
        ("https://a.test/x/**", "prefix already"),
        ("https://a.test/*.json", "whole segment"),
        ("https://a.test/x/../y", '".." segment'),
        (".a.test", '"**.a.test"'),
        ("*", '"**"'),
        ("a.**.test", "first label"),
        ("203.0.113.*", "CIDR"),
        ("203.0.113.0/24", "tcp://CIDR:PORT"),
        ("tcp://203.0.113.9/24:22", "203.0.113.0/24"),
        ("tcp://2001:db8::1:22", "brackets"),
        ("tcp://**:22", "only for https"),
    ],
)
def test_a_bad_destination_says_why(written, cause):
    with pytest.raises(ValueError) as caught:
        parse_destination(written)
    assert cause in str(caught.value)


NAME_PIECES = [
    *"aB.-_*ßü\u3002\u0130\u212a\u00ad7",
    ".",
    "**.",
    ".test",
    "xn--",
    "::",
    "[",
    "]",
    "203.0.113.0",
    "/24",
]
PATH_PIECES = [*"//a.%;\\ é*2eE5F", "..", "%2e", "%2F", "%25", "%7e", "%c3"]


@pytest.mark.parametrize(
    ("normalise", "start", "pieces"),
    [
        (names.normal_host, [""], NAME_PIECES),
        (names.normal_pattern, [""], NAME_PIECES),
        (paths.normal_path, ["/"], PATH_PIECES),
        (lambda text: str(parse_destination(text)), ["a.test/", "203.0.113.9/"], PATH_PIECES),
        (lambda text: str(parse_destination(text)), ["", "HTTP://", "tcp://"], [*NAME_PIECES, ":80", ":443"]),
    ],
)
def test_normalising_twice_changes_nothing(normalise, start, pieces):
    random, changed = Random(0), 0
    for _ in range(20_000):
        text = random.choice(start) + "".join(random.choices(pieces, k=random.randint(1, 7)))
        try:
            once = normalise(text)
        except ValueError:
            continue
        assert normalise(once) == once, text
        changed += once != text
    assert changed > 500
