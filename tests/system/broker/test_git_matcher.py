"""Real git and git-lfs, under a `git` rule, against a real Gitea."""

import json
import secrets
from types import SimpleNamespace

import pytest

from tests.support.contracts import contract_flags
from tests.support.paths import REPOSITORY
from tests.support.processes import short_of_cpu
from tests.system.broker.helpers import broker_pids

GITEA = REPOSITORY / ".cache/gitea/bin/gitea"
HOST = "git.example.test"
URL = f"https://{HOST}/acme/app"
CREDENTIAL = {"name": "git-password", "basic_user": "acme"}
FETCH = {"id": "source", "destination": URL, "git": "fetch", "credential": CREDENTIAL}
PUSH = FETCH | {"git": {"push": ["refs/heads/agent/*"]}, "ignore_case": True, "justification": "test"}
# By HTTP/2, Debian 12's git hangs with any server if the window closes in the last 2 KiB of a push that does
# not state its length. So a push that can fill a window either states its length or uses HTTP/1.1.
LARGE_PUSHES = ["git -c http.postBuffer=64m push", "git -c http.version=HTTP/1.1 push"]
COMMIT_NOISE = "head -c {} /dev/urandom > noise && git -c core.compression=0 add . && git commit -qm noise"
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
        start = (
            f"git clone -q --single-branch {url} {name} && cd {name} && git commit -q --allow-empty -m {name}"
        )
        policy = contract_flags(site, rule)
        result = site.egress("run", *policy, "--id", name, "--", "sh", "-ec", f"{start} && {script}")
        site.wait_event(run_id=name, event="run_ended")
        return result, site.events(run_id=name, event="decision", layer="http")

    return work


def operations(events, decision):
    return {name for event in events if event["decision"] == decision for name in event.get("operation", ())}


def test_a_streamed_push_with_lfs_lands_and_can_be_proposed(site, gitea, work):
    commit = f"echo new > new.bin && {COMMIT_NOISE.format('200K')}"
    push = "git -c http.postBuffer=64k push origin HEAD:agent/x"
    result, events = work(PUSH, f"cat model.bin && {commit} && {push}", f"https://{HOST}/Acme/App.git")
    assert (result.returncode, result.stdout[:7]) == (0, "seeded\n"), result.stderr
    assert "refs/heads/agent/x" in gitea.refs()
    assert {"fetch", "lfs download", "lfs upload", "push refs/heads/agent/x"} <= operations(events, "allow")
    assert [event for event in events if event["decision"] == "deny"] == []
    assert site.egress("reconcile", events[0]["run_id"]).returncode == 0
    proposed = json.loads(site.egress("propose", "--agent", "tester", "--json", check=True).stdout)
    assert {"push": ["refs/heads/agent/*"]} in [rule.get("git") for rule in proposed["rules"]]
    assert site.egress("validate", site.write("proposed.yaml", json.dumps(proposed))).returncode == 0


@pytest.mark.parametrize("push", LARGE_PUSHES)
def test_a_large_push_lands_whole_when_the_worker_is_short_of_cpu(site, gitea, work, push):
    """The worker's socket then fills while the HTTP/2 window is still open."""
    work(FETCH, "true")
    [worker] = broker_pids(site)
    branch = f"agent/{secrets.token_hex(4)}"
    with short_of_cpu(worker):
        result, _ = work(
            PUSH, f"{COMMIT_NOISE.format('24M')} && {push} origin HEAD:{branch} && git rev-parse HEAD"
        )
    assert result.returncode == 0, result.stderr
    assert f"{result.stdout.split()[-1]} refs/heads/{branch}" in gitea.refs()


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("git push origin HEAD:main", "push refs/heads/main"),
        ("git push origin :agent/old", "delete refs/heads/agent/old"),
        ("git tag v1 && git push origin v1", "push refs/tags/v1"),
        ("git push origin HEAD:refs/heads/agent/y HEAD:main", "push refs/heads/main"),
        ("git push -o repo.private=false origin HEAD:agent/z", "push-option repo.private=false"),
        *(
            (f"{COMMIT_NOISE.format('4M')} && {push} origin HEAD:main", "push refs/heads/main")
            for push in LARGE_PUSHES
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
