import json

import pytest

from ebpf_egress.config import settings
from ebpf_egress.config.credential_files import (
    NearMiss,
    UnusableCredential,
    read_credential,
    survey,
    write_credential,
)
from ebpf_egress.config.sources import PolicyError

SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    "identity", ["user:Alice", "USER:ALICE", "user: alice", "user:al\u200bice", "user:alice/"]
)
def test_a_near_miss_does_not_get_the_shared_file(tmp_path, identity):
    write_credential(str(tmp_path), None, "token", b"everyones")
    write_credential(str(tmp_path), "user:alice", "token", b"alices")
    with pytest.raises(NearMiss, match="user:alice/token is a near miss"):
        read_credential(str(tmp_path), identity, "token", "text")
    owners = [
        read_credential(str(tmp_path), who, "token", "text").owner for who in ("user:alice", "user:bob")
    ]
    assert owners == ["user:alice", "shared"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (f"Bearer {SECRET}", "starts with a word"),
        (f"TOKEN={SECRET}", "assignment"),
        (f"export API_KEY='{SECRET}'", "assignment"),
        (f'"{SECRET}"', "in quotes"),
        (f"\u201c{SECRET}\u201d", "in quotes"),
        (f"{SECRET}\u200b", "zero-width"),
        ("abc", "too short"),
        (f"{SECRET}\n{SECRET}", "several lines"),
        (f"-----BEGIN PRIVATE KEY-----\n{SECRET}", "not a PEM certificate chain"),
        (json.dumps({"SecretAccessKey": SECRET}), 'no usable "AccessKeyId"'),
        (f"\ufeff{SECRET}\r\n", None),
        ("QUJDREVGRw==", None),
        ("ABCDEFGHIJK=", None),
    ],
)
def test_a_suspect_file_is_named_and_never_shown(tmp_path, content, said):
    (tmp_path / "token").write_text(content)
    found = list(survey(str(tmp_path)))
    assert [said in problem and SECRET not in problem for problem in found] == [True] * bool(said)


def test_a_file_must_have_the_format_that_its_rule_needs(tmp_path):
    (tmp_path / "aws").write_text(f"[default]\naws_secret_access_key = {SECRET}")
    with pytest.raises(UnusableCredential, match="not the JSON of `credential_process`"):
        read_credential(str(tmp_path), None, "aws", "aws")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("{ttl: 5m}", "give either exec"),
        ("{exec: [token]}", "starts with a whole path"),
        ("{exec: [/bin/token], timeout: 1h}", "at most 120s"),
        ("{oauth2: {token_url: 'http://a.test', client_id: a, client_secret_file: f}}", "https://"),
        ("{oauth2: {token_url: 'https://a.test', client_id: a}}", '"client_secret_file" is missing'),
    ],
)
def test_a_bad_source_is_named_with_its_line(tmp_path, source, said):
    (tmp_path / "node.yaml").write_text(f"credentials:\n  token: {source}\n")
    with pytest.raises(PolicyError, match=f"node.yaml:2: .*{said}"):
        settings.load(str(tmp_path / "node.yaml"))
