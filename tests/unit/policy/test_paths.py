import pytest

from ebpf_egress.policy import paths
from tests.support.policies import policy, reason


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
