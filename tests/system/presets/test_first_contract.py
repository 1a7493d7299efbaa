"""With the contract that `init` wrote, real clients do their work with no denial, and cannot publish."""

import hashlib
import re
from types import SimpleNamespace

import pytest

from tests.support.model_api import ANSWER, ModelApi
from tests.support.real_clients import CLAUDE, UV
from tests.system.clients import apps

KEY, TOKEN = "the-real-key-of-the-node", "the-real-token-of-the-node"
DIGEST = hashlib.sha256(apps.BLOB).hexdigest()
SEED = """
git config --global user.name Agent; git config --global user.email agent@example.test
git config --global init.defaultBranch main; git lfs install
git init -q --bare acme/app.git; ln -s acme Acme; ln -s app.git acme/App
git init -q app; cd app; git remote add origin https://github.com/acme/app.git
git lfs track '*.bin'; cp ../blob model.bin
printf -- '--index-url https://index.example.test/simple/\\ntiny\\n' >requirements.txt
echo '{"name": "app", "version": "1.0.0", "dependencies": {"tiny": "1"}}' >package.json
printf 'registry=https://js.example.test/\\nupdate-notifier=false\\n' >.npmrc
git add .; git commit -qm first; git push -q origin main
"""


@pytest.fixture(scope="module")
def project(site):
    world = site.world
    host = apps.GitHost(
        "https://github.com", site.dir, site.env, storage="https://github-cloud.githubusercontent.com"
    )
    origins = [
        world.https("github.com", app=host),
        world.https("github-cloud.githubusercontent.com", app=host),
        world.https("index.example.test", app=apps.python_index()),
        world.https("js.example.test", app=apps.npm_registry("https://js.example.test")),
        world.https("api.anthropic.com", app=ModelApi(key=KEY, shell="git log --format=%s >seen")),
    ]
    site.write("credentials/model-key", KEY, 0o600)
    site.write("credentials/github-token", TOKEN, 0o600)
    (site.dir / "blob").write_bytes(apps.BLOB)
    site.run("sh", "-ec", SEED, cwd=site.dir, env={"GIT_SSL_CAINFO": str(site.ca.path)}, check=True)
    presets = [
        "claude-code,credential=model-key",
        "github-repo,push=refs/heads/agent/*,credential=github-token",
    ]
    written = site.egress("init", *(f"--preset={each}" for each in presets), cwd=site.dir / "app", check=True)
    contract = site.write("contract.yaml", written.stdout)
    site.egress("validate", "--strict", contract, check=True)

    def run(name, script):
        result = site.egress(
            "run", "-c", contract, "--id", name, "--", "sh", "-ec", script, cwd=site.dir / "app"
        )
        site.wait_event(run_id=name, event="run_ended")
        denials = site.events(run_id=name, decision="deny")
        return result, [
            (each["destination"].get("host"), each.get("path"), each["reason"]) for each in denials
        ]

    refs = lambda: site.run("git", "-C", site.dir / "acme/app.git", "show-ref", check=True).stdout  # noqa: E731
    return SimpleNamespace(run=run, origins=origins, refs=refs)


WORK = {
    "pip": ("/usr/bin/python3 -m pip install -q -t p -r requirements.txt; sha256sum <p/heavy/data", DIGEST),
    "uv": (f"{UV} pip install -p /usr/bin/python3 -t u -r requirements.txt; sha256sum <u/heavy/data", DIGEST),
    "npm": ("npm install >&2; npm audit >&2; sha256sum <node_modules/@lab/heavy/data", DIGEST),
    "git": (
        "git clone -q https://github.com/Acme/App copy; cd copy; git commit -q --allow-empty -m second;"
        "git push -q origin HEAD:agent/x; git ls-remote --exit-code origin agent/x >&2; sha256sum <model.bin",
        DIGEST,
    ),
    "claude": (
        f"{CLAUDE} --allowedTools=Bash --print 'Look at the log.' </dev/null; grep first seen >&2",
        ANSWER,
    ),
}


@pytest.mark.parametrize("client", WORK)
def test_a_real_client_does_its_work_with_no_denial(project, client):
    script, printed = WORK[client]
    result, denials = project.run(client, script)
    assert (result.returncode, denials) == (0, []), result.stderr
    assert result.stdout.startswith(printed)


PUBLISH = {
    "npm-publish": "npm publish --//js.example.test/:_authToken=stolen",
    "npm-put": "curl -sf -X PUT --json {} https://js.example.test/app",
    "uv-publish": "curl -so tiny-1-py3-none-any.whl https://index.example.test/files/tiny-1-py3-none-any.whl;"
    f"{UV} publish --publish-url https://index.example.test/legacy/ --token stolen tiny-1-py3-none-any.whl",
    "push-main": "git commit -q --allow-empty -m more; git push origin HEAD:main",
}


@pytest.mark.parametrize("attempt", PUBLISH)
def test_publishing_and_pushing_to_main_are_refused(project, attempt):
    def writes():
        requests = [each for origin in project.origins for each in origin.requests if each.method != "GET"]
        return [each.path for each in requests if not re.search("/git-upload-pack|/info/lfs/", each.path)]

    before = writes(), project.refs()
    result, denials = project.run(attempt, PUBLISH[attempt])
    assert result.returncode and denials, result.stderr
    assert (writes(), project.refs()) == before
