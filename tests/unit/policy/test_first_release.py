import pytest

from tests.support.policies import policy


@pytest.mark.parametrize(
    ("rule", "top", "version"),
    [
        ("destination: a.test/a, credential: {name: t, header: X-Key}, budget: {bytes_out: 9}", "", 1),
        ("destination: a.test, payload_class: p", "payload_classes: {p: {json_schema: {title: exact}}}", 1),
        (
            "destination: a.test/a, exact: false, cookies: deny",
            "inbound: [{port: 80, from: 192.0.2.0/24}]",
            1,
        ),
        ("destination: a.test/a, exact: true", "", 2),
        ("destination: a.test/a, git: fetch", "", 2),
        ("destination: 'a.test/*%2F*/a'", "", 2),
        ("destination: a.test/a, budget: {requests: 1}", "", 2),
        ("destination: a.test/a, credential: [{name: s, header: A}, {name: t, header: B}]", "", 2),
        ("destination: a.test", "payload_classes: {p: {redact: [secrets]}}", 2),
    ],
)
def test_only_a_policy_with_something_new_has_the_later_version(rule, top, version):
    assert policy(rule, top=top).to_stored().version == version
