"""Real git and git-lfs, under a `git` rule, against a real Gitea."""

import json
import os
import secrets
from types import SimpleNamespace

import pytest

from tests.support.contracts import contract_flags
from tests.support.paths import REPOSITORY

GITEA = REPOSITORY / ".cache/gitea/bin/gitea"
HOST = "git.example.test"
URL = f"https://{HOST}/acme/app"
CREDENTIAL = {"name": "git-password", "basic_user": "acme"}
FETCH = {"id": "source", "destination": URL, "git": "fetch", "credential": CREDENTIAL}
PUSH = FETCH | {"git": {"push": ["refs/heads/agent/*"]}, "ignore_case": True, "justification": "test"}
SETTINGS = """
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
RUN_USER = root
WORK_PATH = {folder}
[server]
PROTOCOL = https
HTTP_ADDR = {address}
HTTP_PORT = 443
ROOT_URL = https://{host}/
CERT_FILE = {certificate}
KEY_FILE = {certificate}
DISABLE_SSH = true
OFFLINE_MODE = true
LFS_START_SERVER = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[repository]
ENABLE_PUSH_CREATE_USER = true
[cron.update_checker]
ENABLED = false
"""
PREPARE = """
set -e
git config --global user.name Agent
git config --global user.email agent@example.test
git config --global init.defaultBranch main
git init -q seed && cd seed
git commit -q --allow-empty -m created && git push -q "$0" main
git lfs install
git lfs track '*.bin' && echo seeded > model.bin && git add . && git commit -qm first
git push -q "$0" main main:refs/heads/agent/old
"""


@pytest.fixture(scope="module")
def gitea(site):
    folder, password = site.dir / "gitea", secrets.token_hex()
    address, certificate = site.world.place(HOST), site.ca.issue(HOST).both
    settings = SETTINGS.format(folder=folder, address=address, host=HOST, certificate=certificate)
    program = [GITEA, "--config", site.write("app.ini", settings)]
    site.world.run(*program, "migrate", check=True)
    user = ["--username=acme", f"--password={password}", "--email=acme@example.test"]
    site.world.run(*program, "admin", "user", "create", *user, "--must-change-password=false", check=True)
    site.world.serve(*program, "web", port=443)
    direct = {"GIT_SSL_CAINFO": str(site.ca.path)}
    site.run("sh", "-c", PREPARE, f"https://acme:{password}@{HOST}/acme/app.git", env=direct, check=True)
    site.write("credentials/git-password", password, 0o600)
    store = folder / "data/gitea-repositories/acme/app.git"
    return SimpleNamespace(refs=lambda: site.run("git", "-C", store, "show-ref", check=True).stdout)


@pytest.fixture
def work(site, gitea):
    """Give a function that runs a script in a fresh clone with one new commit."""

    def work(rule, script, url=URL):
        name = secrets.token_hex(4)
        start = f"git clone -q {url} {name} && cd {name} && git commit -q --allow-empty -m {name}"
        policy = contract_flags(site, rule)
        result = site.egress("run", *policy, "--id", name, "--", "sh", "-ec", f"{start} && {script}")
        site.wait_event(run_id=name, event="run_ended")
        return result, site.events(run_id=name, event="decision", layer="http")

    return work


def operations(events, decision):
    return {name for event in events if event["decision"] == decision for name in event.get("operation", ())}


def test_a_large_push_with_lfs_lands_and_can_be_proposed(site, gitea, work):
    site.write("large.txt", os.urandom(3 << 20).hex())
    script = "cp ../large.txt . && echo new > new.bin && git add . && git commit -qm large"
    result, events = work(
        PUSH, f"cat model.bin && {script} && git push origin HEAD:agent/x", f"https://{HOST}/Acme/App.git"
    )
    assert (result.returncode, result.stdout[:7]) == (0, "seeded\n"), result.stderr
    assert "refs/heads/agent/x" in gitea.refs()
    assert {"fetch", "lfs download", "lfs upload", "push refs/heads/agent/x"} <= operations(events, "allow")
    assert [event for event in events if event["decision"] == "deny"] == []
    assert site.egress("reconcile", events[0]["run_id"]).returncode == 0
    proposed = json.loads(site.egress("propose", "--agent", "tester", "--json", check=True).stdout)
    assert {"push": ["refs/heads/agent/*"]} in [rule.get("git") for rule in proposed["rules"]]
    assert site.egress("validate", site.write("proposed.yaml", json.dumps(proposed))).returncode == 0


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("git push origin HEAD:main", "push refs/heads/main"),
        ("git push origin :agent/old", "delete refs/heads/agent/old"),
        ("git tag v1 && git push origin v1", "push refs/tags/v1"),
        ("git push origin HEAD:refs/heads/agent/y HEAD:main", "push refs/heads/main"),
        ("git push -o repo.private=false origin HEAD:agent/z", "push-option repo.private=false"),
        (
            "head -c 4M /dev/urandom > f && git add f && git commit -qm f && git push origin HEAD:main",
            "push refs/heads/main",
        ),
    ],
)
def test_a_refused_push_changes_nothing_and_git_says_why(gitea, work, script, why):
    before = gitea.refs()
    result, events = work(PUSH, script)
    assert result.returncode != 0
    said = [line for line in result.stderr.splitlines() if line.startswith("remote: ")]
    assert f"operation-not-allowed: {why}" in "".join(said), result.stderr
    assert why in operations(events, "deny")
    assert gitea.refs() == before


def test_a_fetch_rule_clones_with_lfs_and_cannot_push(gitea, work):
    before = gitea.refs()
    result, _ = work(FETCH, "cat model.bin && git push origin HEAD:agent/f")
    assert result.stdout == "seeded\n"
    assert "operation-not-allowed" in result.stderr
    assert gitea.refs() == before
