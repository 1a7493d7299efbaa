"""Installed into a clean virtual environment, away from the checkout, `run` and `demo` work."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[3]

pytestmark = pytest.mark.timeout(600)


def call(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A git repository of the working tree, without what git ignores, such as the compiled programs."""
    git = (
        "git",
        "-c",
        f"safe.directory={CHECKOUT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.test",
    )
    copy = tmp_path / "source"
    for name in call(
        *git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    ).split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "--no-verify", "-m", "Copy")):
        call(*git, *step, cwd=copy)
    return copy


def from_wheel(source):
    """By way of the source distribution, which must therefore be whole too."""
    call(sys.executable, "-m", "build", "--no-isolation", source)
    [wheel] = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("ebpf_egress/kernel/egress.bpf.o").startswith(b"\x7fELF")
    return wheel


def from_git(source):
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [from_wheel, from_git])
def test_run_and_demo_work_once_installed(package, source, tmp_path, lab, world):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--no-compile",
        package(source),
    )
    shutil.rmtree(source)
    assert not list(venv.glob("lib/*/site-packages/ziglang")), "a node must not need the compiler"
    program = venv / "bin/ebpf-egress"
    lab.env.pop("PYTHONPATH", None)

    api, portal = world.https("api.test"), world.https("portal.test")
    script = "curl -s https://api.test/ && curl -s https://portal.test/"
    done = lab.run(program, "run", "--user", "nobody", "--allow", "api.test", "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (6, "ok\n"), done.stderr
    assert (len(api.requests), portal.connections) == (1, [])

    shown = call(program, "demo", cwd=tmp_path, env={"PATH": "/usr/bin:/bin"})
    for result in ("billing question", "20000000\n", "egress_denied", "exit status 123", " 0 packets"):
        assert result in shown
