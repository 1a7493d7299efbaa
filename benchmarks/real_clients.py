"""Time real clients at work under presets, at a round trip of 40 ms, beside the same work unenforced.

The packages come from this machine's own registries before the lab is made, and nginx serves them in it.
"""

import gzip
import json
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Plan, Row
from benchmarks.harness.servers import nginx, use_openssl_defaults
from ebpf_egress.lab import Lab, Reply
from ebpf_egress.lab.impairment import impaired
from ebpf_egress.lab.origins import Request

REPOSITORY = Path(__file__).parents[1]
PACKAGES = REPOSITORY / ".cache/bench-packages"
PYTHON_PACKAGES, NODE_PACKAGE = ("flask", "requests"), "express"
INDEX, REGISTRY, GIT, MODEL = (f"{name}.example.test" for name in ("index", "js", "git", "model"))
RTT_SECONDS, MOST_ROUNDS = 0.04, 5
EVENTS, EVENT_SECONDS = 20, 0.005  # A real model takes far longer, which would hide our cost.
CONVERSATION = f"""
import anthropic
client, turns = anthropic.Anthropic(base_url="https://{MODEL}", max_retries=0), []
for _ in range(20):
    turns.append({{"role": "user", "content": [{{"type": "text", "text": "a line of a file\\n" * 250}}]}})
    events = client.messages.create(model="model", max_tokens=99, messages=turns, stream=True)
    answer = "".join(event.delta.text for event in events)
    assert len(answer) == 5 * {EVENTS}
    turns.append({{"role": "assistant", "content": [{{"type": "text", "text": answer}}]}})
"""
TIMED = """
import subprocess, sys, time
began = time.monotonic()
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(time.monotonic() - began)
"""
PIP = f"install --isolated --no-cache-dir --disable-pip-version-check -t . -i https://{INDEX}/simple/"
NPM = f"install --prefix . --cache cache --no-audit --no-update-notifier --registry https://{REGISTRY}"
WORK = {
    "`git clone`": (
        f"github-repo,repo=acme/app,host=https://{GIT}",
        ["git", "clone", f"https://{GIT}/acme/app"],
    ),
    "`pip install`": (
        f"pypi,registry=https://{INDEX}/simple/",
        [
            sys.executable,
            "-m",
            "pip",
            *PIP.split(),
            "--cert=/etc/ssl/certs/ca-certificates.crt",
            *PYTHON_PACKAGES,
        ],
    ),
    "`npm install`": (f"npm,registry=https://{REGISTRY}", ["npm", *NPM.split(), NODE_PACKAGE]),
    "A streamed conversation of 20 turns": (
        f"anthropic,url=https://{MODEL},credential=model-key",
        [sys.executable, "-c", CONVERSATION],
    ),
}


def rows(plan: Plan) -> Iterator[Row]:
    _fetch_packages()
    with Lab() as lab:
        use_openssl_defaults(lab)
        _serve(lab)
        lab.write("credentials/model-key", "the-key-of-the-node", 0o600)
        for host in (lab, lab.world):
            host.sysctl("net.ipv4.tcp_no_metrics_save", 1)
        lab.start_daemon()
        env = dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(lab.ca.path))
        env |= {
            "ANTHROPIC_API_KEY": "the-key-of-the-node",
            "PATH": f"{Path(shutil.which('npm') or '').parent}:{lab.env['PATH']}",
        }

        def seconds(command: list[str], preset: str | None) -> float:
            shutil.rmtree(folder := lab.scratch / "work", ignore_errors=True)
            folder.mkdir()
            enforced = [*lab.program, "run", "--fail-on-deny", f"--preset={preset}", "--"] if preset else []
            words = *enforced, sys.executable, "-IS", "-c", TIMED, *command
            return float(lab.run(*words, cwd=folder, env=env, check=True).stdout)

        with impaired(lab, rtt=RTT_SECONDS):
            for work, (preset, command) in WORK.items():
                found = Plan(min(plan.rounds, MOST_ROUNDS), plan.seconds).interleave(
                    ours=partial(seconds, command, preset), bare=partial(seconds, command, None)
                )
                yield Row(f"{work}, at 40 ms", "s", found["ours"], "unenforced", found["bare"], at_most=1.05)


def _fetch_packages() -> None:
    if not (PACKAGES / "fetched").exists():
        pip = sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "-d"
        subprocess.run([*pip, PACKAGES / "wheels", *PYTHON_PACKAGES], check=True)
        subprocess.run(
            ["npm", "install", "--silent", "--ignore-scripts", "--prefix", PACKAGES, NODE_PACKAGE], check=True
        )
        (PACKAGES / "fetched").touch()


def _serve(lab: Lab) -> None:
    for wheel in (PACKAGES / "wheels").iterdir():
        folder = f"www/simple/{wheel.name.partition('-')[0].lower().replace('_', '-')}"
        lab.write(f"{folder}/{wheel.name}", wheel.read_bytes())
        lab.write(f"{folder}/index.html", f'<!DOCTYPE html><a href="{wheel.name}">{wheel.name}</a>')
    versions: dict[str, dict[str, object]] = {}
    for folder_name in filter(None, json.loads((PACKAGES / "package-lock.json").read_text())["packages"]):
        facts = json.loads((PACKAGES / folder_name / "package.json").read_text())
        path = f"{facts['name']}/-/{facts['version']}.tgz"
        with tarfile.open(lab.write(f"www/{path}", b""), "w:gz") as archive:
            own = lambda member: None if "/node_modules" in member.name else member  # noqa: E731
            archive.add(PACKAGES / folder_name, "package", filter=own)
        facts["dist"] = {"tarball": f"https://{REGISTRY}/{path}"}
        versions.setdefault(facts["name"], {})[facts["version"]] = facts
    for name, listed in versions.items():
        lab.write(
            f"www/{name}.json", json.dumps({"name": name, "dist-tags": {}, "versions": listed}).encode()
        )
    types = "types { text/html html; application/json json; application/octet-stream whl tgz; }"
    for name in (INDEX, REGISTRY):
        nginx(lab, name, directives=f"{types} location / {{ try_files $uri.json $uri $uri/ =404; }}")
    bare = lab.dir / "app.git"
    trusted = ("-c", f"safe.directory={REPOSITORY}/.git", "-c", f"safe.directory={REPOSITORY}")
    subprocess.run(
        ["git", *trusted, "clone", "--quiet", "--bare", "--no-local", REPOSITORY, bare], check=True
    )
    subprocess.run(["git", "-C", bare, "repack", "-adbq"], check=True)
    lab.world.https(GIT, app=partial(_upload_pack, bare))
    lab.world.https(MODEL, app=lambda _: Reply(_answer(), headers={"Content-Type": "text/event-stream"}))


def _upload_pack(repository: Path, request: Request) -> Reply:
    kind, flags = ("advertisement", ["--advertise-refs"]) if request.method == "GET" else ("result", [])
    body = gzip.decompress(request.body) if request.headers.get("Content-Encoding") else request.body
    command = ["git", "upload-pack", "--stateless-rpc", *flags, str(repository)]
    answer = subprocess.check_output(
        command, input=body, env={"GIT_PROTOCOL": "version=2", "PATH": "/usr/bin"}
    )
    return Reply(answer, headers={"Content-Type": f"application/x-git-upload-pack-{kind}"})


def _answer() -> Iterator[bytes]:
    delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "word "}}
    for _ in range(EVENTS):
        time.sleep(EVENT_SECONDS)
        yield f"event: content_block_delta\ndata: {json.dumps(delta)}\n\n".encode()
