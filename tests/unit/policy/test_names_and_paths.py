import pytest

from ebpf_egress.policy import names, paths
from ebpf_egress.policy.destinations import parse_destination
from tests.support.policies import policy, reason


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ("API.Example.test.", "api.example.test"),
        ("Bücher.test", "xn--bcher-kva.test"),
        ("bu\u0308cher.test", "xn--bcher-kva.test"),
        ("XN--BCHER-KVA.test", "xn--bcher-kva.test"),
        ("faß.test", "xn--fa-hia.test"),
        ("\uff41pi\u3002test\u3002", "api.test"),
        ("_srv.bücher.test", "_srv.xn--bcher-kva.test"),
        ("[2001:DB8:0::1]", "2001:db8::1"),
        ("::ffff:203.0.113.7", "203.0.113.7"),
    ],
)
def test_a_host_has_one_normal_form(written, normal):
    assert names.normal_host(written) == normal


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..test", "a.test..", "a b.test", "a.test\n", "*.a.test", "a/b.test", "x" * 64 + ".test"),
        *(
            "a." * 127 + "test",
            "2130706433",
            "0x7f.1",
            "203.0.113.007",
            "fe80::1%eth0",
            "a.test:443",
            "a\uff0fb.test",
        ),
    ],
)
def test_what_is_not_a_host_is_refused(text):
    with pytest.raises(ValueError, match=r"\w+"):
        names.normal_host(text)


@pytest.mark.parametrize(
    ("pattern", "matches", "misses"),
    [
        ("example.test", "EXAMPLE.test.", "notexample.test www.example.test example.test.evil.test"),
        ("API.Example.test.", "api.example.test", "example.test"),
        ("bücher.test", "xn--bcher-kva.test BÜCHER.test", "bucher.test"),
        ("*.example.test", "a.example.test", "example.test a.b.example.test notexample.test"),
        ("**.example.test", "a.example.test a.b.example.test", "example.test a.notexample.test"),
        ("cp*.a.test", "cp.a.test cp12.a.test", "xcp.a.test cp1.b.a.test a.test"),
        ("a*b*a.test", "aba.test a1b2a.test", "aa.test ab.test a.test"),
        ("api.*.a.test", "api.eu.a.test", "api.a.test www.eu.a.test"),
        ("*.bücher.test", "a.xn--bcher-kva.test", "bücher.test"),
    ],
)
def test_exact_stays_exact_and_wildcards_miss_the_apex(pattern, matches, misses):
    rules = policy(f"destination: '{pattern}'")
    assert {reason(rules, host) for host in matches.split()} == {"allowed"}
    assert {reason(rules, host) for host in misses.split()} == {"host-not-allowed"}


@pytest.mark.parametrize(
    ("prefix", "path", "expected"),
    [
        *(("/pub", path, "allowed") for path in ("/pub", "/pub/", "/pub/a/../b", "/%70ub/a", "/pub//a")),
        *(
            ("/pub", path, "allowed")
            for path in ("/pub/@scope%2Fname", "/pub/a..b", "/pub/a;v=1", "/pub/5%25")
        ),
        *(
            ("/pub", path, "path-not-allowed")
            for path in ("/public", "/pub/../x", "/pub/%2e%2E/x", "/", "/PUB")
        ),
        *(("/pub", path, "path-not-allowed") for path in ("/pub%2Fx", "/pub;x/a", "/pub/a/../../x")),
        *(
            ("/pub", path, "path-ambiguous")
            for path in ("/pub/..%2fx", "/pub/..\\x", "/pub/..;/x", "//pub/a")
        ),
        *(("/pub", path, "path-ambiguous") for path in ("/pub/%252e%252e/x", "/x/../pub/a", "/pub/..%00/x")),
        *(
            ("/pub", path, "path-ambiguous")
            for path in ("/pub/%c0%ae%c0%ae/x", "/pub/%u002e./x", "/pub/;/../x")
        ),
        ("/pub", "/pub/\uff0e\uff0e/x", "path-ambiguous"),
        ("/pub", "/pub/.%2F/../x", "path-ambiguous"),
        ("/repos/org", "/repos/org-evil", "path-not-allowed"),
        ("/repos/*/issues", "/repos/a/issues/1", "allowed"),
        ("/repos/*/issues", "/repos/a/b/issues", "path-not-allowed"),
        ("/repos/*/issues", "/repos/a%2Fkeys%3F/issues", "path-ambiguous"),
        ("/repos/*/issues", "/repos/..;/issues", "path-ambiguous"),
        ("/repos/*", "/repos/", "path-not-allowed"),
        ("/café/", "/caf%c3%a9/menu", "allowed"),
        ("/", "/../anything", "allowed"),
    ],
)
def test_a_path_must_be_inside_the_prefix_however_it_is_read(prefix, path, expected):
    assert reason(policy(f"destination: 'https://a.test{prefix}'"), f"https://a.test{path}") == expected


def test_an_encoded_question_mark_cannot_end_the_path_inside_a_wildcard():
    rules = policy("destination: 'https://a.test/repos/*/issues'")
    assert reason(rules, "https://a.test/repos/a%3F/issues") == "path-ambiguous"


def test_normal_path():
    assert paths.normal_path("//a/./b/../%7Ec%2f d/") == "/a/~c%2F%20d/"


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
        ("a.test:80-90", "1 to 65535"),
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
