"""The other presets' real clients fetch from a stand-in, with no denial."""

import hashlib
import io
import json
import os
import re
import tarfile
import zipfile

import pytest

from ebpf_egress.lab import Reply
from tests.support.model_api import ANSWER, ModelApi
from tests.support.paths import REPOSITORY

TOOLCHAINS = REPOSITORY / ".cache/preset-clients"
PATH = f"{TOOLCHAINS}/conda/bin:{TOOLCHAINS}/node_modules/.bin:{os.environ['PATH']}"
BINARY = {"Content-Type": "application/octet-stream"}


def serve(site, host, files, headers=BINARY, scheme="https"):
    def app(request):
        body = files.get(request.path.partition("?")[0])
        return (
            Reply(b"", 404)
            if body is None
            else body
            if isinstance(body, Reply)
            else Reply(body, 200, headers)
        )

    return getattr(site.world, scheme)(host, app=app)


@pytest.fixture
def work(site, request):
    """Run a script under a preset, in a new home that has these files, and return what it prints."""
    name = request.node.name.replace("_", "-")

    def run(preset, script, files=()):
        for path, text in dict(files).items():
            site.write(f"{name}/{path}", text)
        (home := site.dir / name).mkdir(exist_ok=True)
        command = ("env", f"HOME={home}", f"PATH={PATH}", "sh", "-ec", script)
        result = site.egress("run", "--id", name, "--preset", preset, "--", *command, cwd=home, timeout=120)
        site.wait_event(run_id=name, event="run_ended")
        denials = [
            (e["destination"], e.get("path"), e["reason"]) for e in site.events(run_id=name, decision="deny")
        ]
        assert (result.returncode, denials) == (0, []), result.stdout + result.stderr
        return result.stdout.strip()

    return run


def test_apt(site, work):
    package = b"not really a package"
    index = (
        "Package: tiny\nVersion: 1\nArchitecture: all\nFilename: pool/main/t/tiny_1_all.deb\n"
        f"Size: {len(package)}\nSHA256: {hashlib.sha256(package).hexdigest()}\n"
    ).encode()
    digest = hashlib.sha256(index).hexdigest()
    release = f"Suite: stable\nSHA256:\n {digest} {len(index)} main/binary-amd64/Packages\n"
    files = {
        "/debian/dists/stable/Release": release.encode(),
        "/debian/dists/stable/main/binary-amd64/Packages": index,
        "/debian/pool/main/t/tiny_1_all.deb": package,
    }
    serve(site, "deb.example.test", files, scheme="http")
    script = """
        mkdir -p var/lib/apt/lists var/cache/apt; export APT_CONFIG=$PWD/apt.conf
        echo "Dir \\"$PWD\\"; APT::Sandbox::User root; APT::Architecture amd64;" >apt.conf
        apt-get -q update >&2; apt-get -q download tiny >&2; cat tiny_1_all.deb
    """
    sources = {"etc/apt/sources.list": "deb [trusted=yes] http://deb.example.test/debian stable main\n"}
    assert work("apt,registry=http://deb.example.test/debian", script, sources) == package.decode()


@pytest.mark.toolchain
def test_crates(site, work):
    manifest, crate = b'[package]\nname = "tiny"\nversion = "1.0.0"\n', io.BytesIO()
    with tarfile.open(fileobj=crate, mode="w:gz") as archive:
        for name, content in ("Cargo.toml", manifest), ("src/lib.rs", b"// fetched"):
            member = tarfile.TarInfo(f"tiny-1.0.0/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    digest = hashlib.sha256(crate.getvalue()).hexdigest()
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": digest}
    index = {
        "/config.json": b'{"dl": "https://dl.example.test/c"}',
        "/ti/ny/tiny": json.dumps(entry).encode(),
    }
    serve(site, "crates.example.test", index)
    serve(site, "dl.example.test", {"/c/tiny/1.0.0/download": crate.getvalue()})
    files = {
        "Cargo.toml": '[package]\nname = "app"\n[dependencies]\ntiny = {version = "1", registry = "lab"}\n',
        "src/lib.rs": "",
        ".cargo/config.toml": '[registries.lab]\nindex = "sparse+https://crates.example.test/"\n',
    }
    script = "CARGO_HOME=$PWD/c cargo fetch; cat c/registry/src/*/tiny-1.0.0/src/lib.rs"
    assert work("crates,registry=crates.example.test,files=dl.example.test/c", script, files) == "// fetched"


@pytest.mark.toolchain
def test_go(site, work):
    module, source = b"module code.test/tiny\n", io.BytesIO()
    with zipfile.ZipFile(source, "w") as archive:
        archive.writestr("code.test/tiny@v1.0.0/go.mod", module)
    versions = {"list": b"v1.0.0\n", "v1.0.0.info": b'{"Version": "v1.0.0"}', "v1.0.0.mod": module}
    versions["v1.0.0.zip"] = source.getvalue()
    serve(site, "go.example.test", {f"/code.test/tiny/@v/{name}": body for name, body in versions.items()})
    script = """
        export GOPROXY=https://go.example.test GOSUMDB=off GOFLAGS=-modcacherw GOMODCACHE=$PWD/m
        go mod download code.test/tiny@latest; cat m/code.test/tiny@v1.0.0/go.mod
    """
    assert work("go,registry=go.example.test", script) == "module code.test/tiny"


@pytest.mark.toolchain
def test_maven(site, work):
    name = "<groupId>test.lab</groupId><artifactId>base</artifactId><version>1</version>"
    start = "<project><modelVersion>4.0.0</modelVersion>"
    parent = f"{start}{name}<packaging>pom</packaging></project>".encode()
    path = "/maven2/test/lab/base/1/base-1.pom"
    serve(
        site, "java.example.test", {path: parent, f"{path}.sha1": hashlib.sha1(parent).hexdigest().encode()}
    )
    mirror = "<id>lab</id><mirrorOf>*</mirrorOf><url>https://java.example.test/maven2</url>"
    files = {
        "pom.xml": f"{start}<parent>{name}<relativePath/></parent><artifactId>app</artifactId></project>",
        "settings.xml": f"<settings><mirrors><mirror>{mirror}</mirror></mirrors></settings>",
    }
    script = """
        MAVEN_OPTS=-Djavax.net.ssl.trustStore=/run/ebpf-egress/cacerts \
            mvn -q -s settings.xml -Dmaven.repo.local=m validate >&2
        cat m/test/lab/base/1/base-1.pom
    """
    assert work("maven,registry=java.example.test/maven2", script, files) == parent.decode()


@pytest.mark.toolchain
def test_huggingface(site, work):
    commit, weights = "c" * 40, b"the weights"
    listing = {"id": "acme/tiny", "sha": commit, "siblings": [{"rfilename": "model.bin"}]}
    tree = [{"type": "file", "path": "model.bin", "size": len(weights), "oid": commit}]
    described = {"X-Repo-Commit": commit, "X-Linked-Etag": '"e"', "X-Linked-Size": str(len(weights))}
    files = {
        "/api/models/acme/tiny/revision/main": json.dumps(listing).encode(),
        f"/api/models/acme/tiny/tree/{commit}": json.dumps(tree).encode(),
        f"/acme/tiny/resolve/{commit}/model.bin": Reply(
            b"", 302, described | {"Location": "https://cdn.example.test/e"}
        ),
    }
    serve(site, "hub.example.test", files, {"Content-Type": "application/json"})
    serve(site, "cdn.example.test", {"/e": weights})
    script = """
        export HF_ENDPOINT=https://hub.example.test HF_HUB_DISABLE_XET=1 HF_HUB_DISABLE_TELEMETRY=1
        folder=$(python3 -c 'import huggingface_hub as hub; print(hub.snapshot_download("acme/tiny"))')
        cat "$folder/model.bin"
    """
    preset = "huggingface,registry=hub.example.test,files=cdn.example.test,repo=acme/tiny"
    assert work(preset, script) == weights.decode()


@pytest.mark.toolchain
def test_codex(site, work):
    site.write("credentials/model-key", "the-real-key-of-the-node", 0o600)
    site.world.https("api.openai.com", app=ModelApi(key="the-real-key-of-the-node"))
    script = "codex exec --skip-git-repo-check 'Say hello.' </dev/null"
    [settings] = re.findall(r"```toml\n(.*?)```", (REPOSITORY / "docs/presets.md").read_text(), re.DOTALL)
    assert work("codex,credential=model-key", script, {".codex/config.toml": settings}) == ANSWER
