import pytest

from ebpf_egress.policy import names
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
