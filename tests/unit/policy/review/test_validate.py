import re

import yaml

from tests.support.paths import REPOSITORY
from tests.support.policies import EXAMPLES, contract

AT = ("--at", "2027-01-01")


def test_exit_codes(cli):
    files = {"ok.yaml": contract("destination: a.test/x"), "warn.yaml": contract("destination: a.test")}
    assert cli("validate", "--strict", "ok.yaml", files=files) == (0, "1 file, 0 errors, 0 warnings\n", "")
    assert cli("validate", "ok.yaml", "warn.yaml").status == 0
    strict = cli("validate", "--strict", "warn.yaml")
    assert strict.status == 1
    assert strict.err.startswith('warn.yaml:4: warning: rule "r1": ')


def test_every_files_errors_are_reported_together(cli):
    files = {
        "a.yaml": contract("destination: a.test, method: [GET]"),
        "s.yaml": "version: 1\ncontract: gone.yaml",
    }
    result = cli("validate", "--json", "a.yaml", "missing.yaml", "s.yaml", files=files)
    assert (result.status, result.json["valid"]) == (2, False)
    places = [(error["file"], error["line"]) for error in result.json["errors"]]
    assert places == [("a.yaml", 4), ("missing.yaml", None), ("s.yaml", 2)]


def test_a_spec_is_checked_against_its_contract(cli):
    files = {
        "d/c.yaml": contract("destination: a.test/x", top="budget: {window: 1m}"),
        "d/s.yaml": "version: 1\ncontract: c.yaml\nbudget: {window: 1h}",
    }
    result = cli("validate", "d/s.yaml", files=files)
    assert result.status == 2
    assert result.err.startswith("d/s.yaml:3: window: 1h is more than the 1m")


def test_an_exception_is_checked_with_its_agents_contract(cli):
    files = {
        "d/c.yaml": contract(top="payload_classes: {small: {max_bytes: 1KiB}}"),
        "d/x.yaml": "requesting_agent: a\ndestination: a.test\npayload_class: small",
    }
    for arguments in (["d"], ["d/x.yaml", "d/c.yaml"]):
        result = cli("validate", *arguments, files=files)
        assert result.status == 0
        assert "an exception should have a ticket and an expiry" in result.err


def test_a_contracts_text_cannot_drive_the_terminal(cli):
    result = cli("validate", "c.yaml", files={"c.yaml": contract('destination: a.test, "\\e[2J\\nx": 1')})
    assert "\x1b" not in result.err
    assert result.err.count("\n") == 1


def test_the_pre_commit_hook_takes_the_examples_and_passes_them(cli):
    (hook,) = yaml.safe_load((REPOSITORY / ".pre-commit-hooks.yaml").read_text())
    files = sorted(path for path in EXAMPLES.rglob("*") if re.search(hook["files"], str(path)))
    assert files == sorted(path for path in EXAMPLES.rglob("*.yaml") if path.parent.name != "manifests")
    result = cli(*hook["entry"].split()[1:], *files, *AT, "--json")
    assert result.status == 0
    assert [w["message"] for w in result.json["warnings"]] == [
        'rule "web": very broad: https://** is any public host'
    ]
