"""The platform wheel builds, and its compiled modules pass the broker's tests."""

import importlib
import inspect
import os
import pkgutil
import runpy
import sys
import tomllib
import zipfile

import pytest

import ebpf_egress
from tests.support.paths import REPOSITORY
from tests.system.packaging.helpers import call, copy_checkout

HOOK = runpy.run_path(str(REPOSITORY / "hatch_build.py"))
# `make test-compiled` runs many more.
TESTS = (
    "tests/unit/broker",
    "tests/unit/policy/matchers",
    "tests/unit/policy/review/test_traps.py",
    "tests/system/broker/test_unusual_requests.py",
    "tests/system/broker/test_clients.py::test_curl_moves_a_large_file_both_ways_by_http2",
)


@pytest.mark.timeout(900)
def test_the_platform_wheel_has_every_hot_module_and_passes_tests(tmp_path):
    source, unpacked = copy_checkout(tmp_path / "source"), tmp_path / "unpacked"
    env = os.environ | {"EBPF_EGRESS_MYPYC": "1", "MYPYC_OPT_LEVEL": "0"}
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source, env=env)
    [wheel] = tmp_path.glob("*-cp3*-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(unpacked)
    assert not list(source.rglob("*.so"))

    env = os.environ | {"PYTHONPATH": str(unpacked)}
    names = [f"ebpf_egress.{name.replace('/', '.')}" for name in HOOK["HOT_MODULES"]]
    script = "import importlib, sys; print(*(importlib.import_module(n).__file__ for n in sys.argv[1:]))"
    files = call(sys.executable, "-P", "-c", script, *names, env=env).split()
    assert all(file.startswith(str(unpacked)) and file.endswith(".so") for file in files), files
    options = "-p", "no:cacheprovider", "-o", f"pythonpath={unpacked} ."
    call(sys.executable, "-P", "-m", "pytest", *options, *TESTS, cwd=REPOSITORY, env=env)


def test_no_other_module_subclasses_a_class_of_a_hot_module():
    """mypyc allows such a class to be defined, and fails only when one is made."""
    hot = {f"ebpf_egress.{name.replace('/', '.')}" for name in HOOK["HOT_MODULES"]}
    names = {module.name for module in pkgutil.walk_packages(ebpf_egress.__path__, "ebpf_egress.")}
    subclasses = [
        cls
        for name in names - hot - {"ebpf_egress.__main__"}
        for _, cls in inspect.getmembers(importlib.import_module(name), inspect.isclass)
        if cls.__module__ == name and any(base.__module__ in hot for base in cls.__mro__)
    ]
    assert hot <= names
    assert subclasses == []


def test_the_build_uses_the_mypy_that_checks_the_source():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert set(HOOK["MYPYC_REQUIREMENTS"]) <= set(project["optional-dependencies"]["dev"])
