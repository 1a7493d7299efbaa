"""Installed into a clean virtual environment, away from the checkout, `run` and `demo` work."""

import shutil
import sys

import pytest

from tests.system.packaging.helpers import call, copy_checkout

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_run_and_demo_work_once_installed(origin, request, tmp_path, lab, world):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    install = (sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile")
    if origin == "wheel":
        call(*install, request.getfixturevalue("wheel"))
    else:
        source = copy_checkout(tmp_path / "source")
        call(*install, f"git+{source.as_uri()}")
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
