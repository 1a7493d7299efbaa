import base64

import pytest
import yaml

from ebpf_egress.policy.credentials import PLACEHOLDER
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.review.diff import diff
from ebpf_egress.policy.stored_credential import written_path_fields
from tests.support.policies import NOW, contract, error, load, policy, reason

SIGNED = "credential: {name: aws, sigv4: {service: s3, region: eu-west-1}}"
FORMS = [
    "t",
    "[{name: t, header: X-Key}, {name: u, header: X-App}]",
    "[{name: t, header: X-Key}, {name: u, header: X-Other}]",
    "{name: t, query: key}",
    "{name: t, sigv4: {service: s3, region: eu-west-1}}",
    "{name: t, sigv4: {service: iam, region: eu-west-1}}",
    "[t, {name: u, client_cert: true}]",
    "{name: t, env: [A_KEY, B_KEY]}",
    "{name: t, replaces: X-Api-Key}",
]


def with_credential(stated, **flags):
    return policy(f"destination: 'https://a.test/v1', credential: {stated}", **flags)


@pytest.mark.parametrize("stated", FORMS)
def test_each_form_is_stored_whole_and_diff_tells_it_from_the_others(stated):
    loaded = with_credential(stated)
    assert Policy.from_stored(loaded.to_stored()).rules == loaded.rules
    for other in set(FORMS) - {stated}:
        changes = diff(with_credential(other), loaded, NOW).widened
        assert any(change.aspect == "credential" and change.old != change.new for change in changes), other


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ("[]", "list 1 to 8"),
        ("[t, own]", "`own` cannot be one"),
        ("[t, u]", "two would go in the header Authorization"),
        ("[t, {name: u, sigv4: {service: s3, region: r}}]", "two would go in the header Authorization"),
        ("{name: t, query: key, header: X-Key}", "one of query, path"),
        ("{name: t, path: true}", "write {credential} once"),
        ("{name: t, client_cert: false}", "write true, or remove the key"),
        ("{name: t, sigv4: {service: s3}}", '"region" is missing'),
        ("{name: t, env: [KEY=value]}", "only the variable's name"),
        ("{name: t, env: LD_PRELOAD}", "does not hold a credential"),
        ("{name: t, replaces: [content_encoding]}", "cannot be removed"),
        ("{env: [KEY]}", "write {name, header, prefix}"),
    ],
)
def test_a_mistake_is_named_with_its_line(stated, message):
    said = error(with_credential, stated)
    assert message in said and said.startswith("c.yaml:4: ")


def test_every_credential_of_a_rule_must_be_in_the_budget():
    stated = "[t, {name: u, header: X-App}]"
    assert with_credential(stated).budget.credentials == ("t", "u")
    assert (
        reason(with_credential(stated, credentials=["t"]), "GET https://a.test/v1")
        == "credential-not-budgeted"
    )


def test_a_dropped_rule_still_hides_the_callers_variable():
    rules = ("destination: b.test", "destination: a.test, credential: {name: t, env: KEY}")
    assert policy(*rules, reach=["r1"]).placeholders == {"KEY": PLACEHOLDER}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (f"Authorization: Bearer {PLACEHOLDER}", "allowed"),
        (f"Authorization: Basic {base64.b64encode(f'me:{PLACEHOLDER}'.encode()).decode()}", "allowed"),
        ("X-Api-Key: anything", "allowed"),
        ("X-Auth-Token: anything", "allowed"),
        ("Authorization: Bearer mine", "credential-not-allowed"),
        (f"Cookie: id={PLACEHOLDER}", "credential-not-allowed"),
    ],
)
def test_only_a_placeholder_or_a_replaced_header_passes(header, expected):
    loaded = with_credential("{name: t, header: X-Api-Key, replaces: [X-Auth-Token]}")
    assert reason(loaded, "GET https://a.test/v1", header) == expected


def test_the_marked_segment_takes_any_placeholder_and_is_written_back_as_it_was():
    rule = {
        "destination": "https://a.test/v1/bot{credential}/send",
        "credential": {"name": "t", "path": True},
    }
    loaded = load({"version": 1, "agent": "a", "rules": [{"id": "r", **rule}]})
    assert reason(loaded, "GET https://a.test/v1/botx/send") == "allowed"
    assert reason(loaded, "GET https://a.test/v1/botx/delete") == "path-not-allowed"
    (stored,) = Policy.from_stored(loaded.to_stored()).rules
    assert yaml.safe_load(yaml.safe_dump(written_path_fields(stored))) == rule


@pytest.mark.parametrize("excepted", ["/bot{credential}/delete", "/botx/delete"])
def test_another_placeholder_does_not_get_past_except(excepted):
    stated = "credential: {name: t, path: true}"
    loaded = policy(f"destination: 'a.test/bot{{credential}}', except: ['{excepted}'], {stated}")
    assert reason(loaded, "GET https://a.test/boty/send") == "allowed"
    assert reason(loaded, "GET https://a.test/boty/delete") == "path-not-allowed"


@pytest.mark.parametrize(
    ("destination", "target", "source", "allowed"),
    [
        ("store.test/mine", "/mine/b", "mine/a", True),
        ("store.test/mine", "/mine/b", "/mine/a%20b?versionId=3", True),
        ("store.test/mine", "/mine/b", "mine%2Fa", True),
        ("store.test/mine", "/mine/b", "theirs/a", False),
        ("store.test/mine", "/mine/b", "mine/../theirs/a", False),
        ("store.test/mine", "/mine/b", "mine/%2e%2e/theirs/a", False),
        ("store.test/mine", "/mine/b", "arn:aws:s3:r:1:accesspoint/mine/object/a", False),
        ("store.test/mine/out", "/mine/out/b", "mine/private", False),
        ("mine.store.test", "/b", "mine/a", True),
        ("mine.store.test", "/b", "theirs/a", False),
        ("mine.s3.eu-west-1.amazonaws.com", "/b", "mine/a", True),
        ("mine.s3.eu-west-1.amazonaws.com", "/b", "theirs/a", False),
        ("mine.s3.amazonaws.com/out", "/out/b", "out/a", False),
        ("s3.amazonaws.com/mine", "/mine/b", "mine/a", True),
        ("s3.amazonaws.com/mine", "/mine/b", "s3/mine/a", False),
    ],
)
def test_a_copy_source_must_be_inside_the_rule(destination, target, source, allowed):
    loaded = policy(f"destination: '{destination}', methods: [PUT], justification: j, {SIGNED}")
    line = f"PUT https://{destination.partition('/')[0]}{target}"
    expected = "allowed" if allowed else "resource-not-allowed"
    assert reason(loaded, line, f"x-amz-copy-source: {source}") == expected
    assert reason(loaded, f"{line}?X-Amz-Copy-Source={source.replace('%', '%25')}") == expected
    assert reason(loaded, line, "x-amz-grant-read: id=1234") == "resource-not-allowed"


def test_a_webhooks_secret_in_a_destination_is_warned_of_and_not_repeated(cli):
    text = contract("destination: 'https://hooks.a.test/services/T01/B02/s3cr3tvalue'")
    result = cli("validate", "c.yaml", files={"c.yaml": text})
    assert "seems to hold a secret" in result.out + result.err
    assert "s3cr3t" not in result.out + result.err
