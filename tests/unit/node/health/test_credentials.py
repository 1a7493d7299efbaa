import dataclasses
import os

import pytest

from ebpf_egress.config.settings import Settings
from ebpf_egress.node.credentials.issuer import node_issuer
from ebpf_egress.node.health.credentials import CredentialCheck
from ebpf_egress.runs.lifecycle import Lifecycle
from ebpf_egress.runs.records import RunRecord
from ebpf_egress.runs.run import Run
from tests.support.policies import policy

SECRET = "s3cr3t"
RULE = "destination: 'https://a.test/a', credential: token"


def run_of(number, rule=RULE, **flags):
    record = RunRecord(f"r-{number}", "a", "kill", [], number=number)
    return Run(record, policy(rule, **flags), Lifecycle())


def check_of(folder):
    return CredentialCheck(str(folder), node_issuer(Settings()))


def causes(folder, *runs):
    return [finding.cause for finding in check_of(folder).findings(runs)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda file: None, "is missing"),
        (lambda file: file.symlink_to(file), "cannot be read (Too many levels"),
        (lambda file: file.mkdir(), "is not a regular file"),
        (os.mkfifo, "is not a regular file"),
        (lambda file: file.write_text("\ufeff \r\n"), "is empty"),
        (lambda file: file.write_text(f"{SECRET}\n{SECRET}"), "has several lines"),
        (lambda file: file.write_text(SECRET, "utf-16"), "has several lines or a control character"),
        (lambda file: file.write_text(SECRET * 2000), "is larger than 8 KiB"),
    ],
)
def test_each_fault_is_named_with_its_file_and_run_but_never_the_value(tmp_path, make, cause):
    make(tmp_path / "token")
    (found,) = causes(tmp_path, run_of(1))
    assert f"{tmp_path}/token {cause}" in found and "run r-1" in found
    assert SECRET not in found


def test_an_identitys_own_file_comes_first_and_a_shared_fault_is_found_once(tmp_path):
    runs = [run_of(number, identity=f"user:{number}") for number in (1, 2, 3)]
    (tmp_path / "user:1").mkdir()
    (tmp_path / "user:1/token").write_text(SECRET)
    (found,) = causes(tmp_path, *runs)
    assert "run r-2 and 1 more" in found

    (tmp_path / "token").write_text(SECRET)
    assert causes(tmp_path, *runs) == []
    (tmp_path / "user:1/token").write_text("")
    (found,) = causes(tmp_path, *runs)
    assert "user:1/token is empty" in found


def test_a_credential_that_no_live_rule_would_inject_is_not_needed(tmp_path):
    assert causes(tmp_path, run_of(1, "destination: 'https://a.test/a', credential: own")) == []
    run, check = run_of(2), check_of(tmp_path)
    needing = run.policy
    expired = dataclasses.replace(needing.rules[0], expires_at=1.0)
    unbudgeted = dataclasses.replace(needing.budget, credentials=())
    for change in {"rules": (), "dropped": needing.rules}, {"rules": (expired,)}, {"budget": unbudgeted}:
        run.set_policy(needing)
        assert list(check.findings([run]))
        run.set_policy(dataclasses.replace(needing, **change))
        assert not list(check.findings([run]))
