import json
import os
import subprocess

import pytest
import yaml

from tests.support.policies import load, reason

SECRET = "s3cr3tT0kenValue42"


@pytest.fixture
def init(cli, tmp_path, monkeypatch):
    """Run `init` for a user with no settings but those in `files`, under home/."""
    for name in [
        name for name in os.environ if name.upper().startswith(("PIP_", "UV_", "NPM_", "GO", "XDG_"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "home/pip.conf"))
    (tmp_path / "app").mkdir()

    def run(*words, files=None, remote=None):
        if remote:
            subprocess.run(["git", "init", "-q", "app"], check=True)
            subprocess.run(["git", "-C", "app", "config", "remote.origin.url", remote], check=True)
        result = cli("init", "app", *words, files=files)
        assert SECRET not in result.out + result.err
        return result

    return run


def includes(result):
    assert result.status == 0, result.err
    return [(each["preset"], each["with"]) for each in yaml.safe_load(result.out).get("include", ())]


def test_it_finds_the_repository_and_registries_and_prints_no_secret(init):
    lock = {"packages": {"node_modules/a": {"resolved": f"https://cdn.test/a/-/a-1.tgz?token={SECRET}"}}}
    files = {
        "app/requirements.txt": "requests\n",
        "home/pip.conf": f"[global]\nindex-url = https://me:{SECRET}@index.test/team/simple/\n",
        "app/package.json": "{}",
        "app/package-lock.json": json.dumps(lock),
        "app/.npmrc": f"\ufeffregistry = https://js.test/\r\n@acme:registry=https://own.test/{SECRET}/npm/\r\n",
        "home/.npmrc": f"registry=https://overridden.test/\n//js.test/:_authToken={SECRET}\n",
    }
    result = init(
        "--preset",
        "claude-code,credential=model-key",
        files=files,
        remote=f"https://{SECRET}@github.com/acme/app.git",
    )

    found = [each for each in includes(result) if ".test" in each[1].get("registry", ".test")]
    assert found == [
        ("github-repo@1", {"repo": "acme/app"}),
        ("pypi@1", {"registry": "https://index.test/team/simple"}),
        ("npm@1", {"registry": "https://js.test", "files": "https://cdn.test"}),
        ("npm@1", {"registry": "https://own.test/*/npm"}),
        ("claude-code@1", {"credential": "model-key"}),
    ]
    assert result.out.count("It takes a login") == 2
    policy = load(result.out)
    assert reason(policy, "index.test/team/packages/a.whl", download=True) == "allowed"
    assert reason(policy, "PUT js.test/a") != "allowed"


def test_a_lock_file_gives_the_index_and_the_host_of_its_files(init):
    lock = """
        [[package]]
        source = { registry = "https://index.test/simple" }
        wheels = [{ url = "https://files.test/packages/ab/a-1-py3-none-any.whl" }]
    """
    wanted = ("pypi@1", {"registry": "https://index.test/simple", "files": "https://files.test"})
    assert wanted in includes(init(files={"app/uv.lock": lock}))


def test_rust_and_java_projects(init):
    files = {
        "app/Cargo.toml": "",
        "app/.cargo/config.toml": '[source.mirror]\nregistry = "sparse+https://crates.test/index/"\n',
        "app/pom.xml": "<project/>",
        "home/.m2/settings.xml": f"""<settings xmlns="urn:x">
            <servers><server><password>{SECRET}</password></server></servers>
            <mirrors><mirror><url>https://java.test/maven2/</url></mirror></mirrors></settings>""",
    }
    found = includes(init(files=files))
    assert ("crates@1", {"registry": "https://crates.test/index"}) in found
    assert ("maven@1", {"registry": "https://java.test/maven2"}) in found


def test_a_flag_gives_arguments_to_a_preset_that_was_found(init):
    flag = "github-repo,push=refs/heads/agent/*,credential=token"
    assert includes(init("--preset", flag, remote="git@git.test:acme/app.git")) == [
        (
            "github-repo@1",
            {
                "repo": "acme/app",
                "push": "refs/heads/agent/*",
                "credential": "token",
                "host": "https://git.test",
            },
        )
    ]


def test_another_git_server_gets_a_rule_that_only_fetches(init):
    policy = load(init(remote="https://git.test/group/team/app.git").out)
    assert reason(policy, "git.test/group/team/app.git/info/refs?service=git-upload-pack") == "allowed"
    assert reason(policy, "git.test/group/team/app.git/info/refs?service=git-receive-pack") != "allowed"


@pytest.mark.parametrize(
    "files",
    [
        {"app/package.json": "{}", "app/.npmrc": f"registry=https://me:1/{SECRET[:9]}-{SECRET[9:]}@js.test/"},
        {"app/package.json": "{}", "app/.npmrc": f"registry=me:{SECRET}@js.test"},
        {"app/Cargo.toml": "", "app/.cargo/config.toml": f"token = {SECRET}"},
    ],
)
def test_what_cannot_be_read_is_named_but_not_quoted(init, files):
    result = init(files=files)
    assert result.status == 0 and list(files)[-1].removeprefix("app/") in result.err
    assert SECRET[9:] not in result.out + result.err


def test_bad_arguments_print_no_contract(init, cli):
    for result in (init("--preset", "claude-code"), init("--preset", "pypi"), cli("init", "nowhere")):
        assert (result.status, result.out) == (2, "")


def test_an_empty_folder_gives_a_contract_that_allows_nothing(init):
    result = init()
    assert load(result.out).rules == () and "found no git remote" in result.err
