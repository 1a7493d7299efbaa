"""The compatibility suite compares the checkout with what the released commit really does.

It uses only the public surface of each: commands, `client`, `sandbox`, `errors`, `lab` and the files on disk.
"""

import pytest

from tests.support.released import INSTALLED, NEW, OLD

pytest.register_assert_rewrite("tests.system.compat.compare", "tests.system.compat.scenario")


@pytest.fixture(scope="session", autouse=True)
def each_release_runs_its_own_code():
    if not (INSTALLED / "installed").exists():
        pytest.fail("The released commit is not installed: run `make setup-test`.", pytrace=False)
    assert NEW.package == NEW.source / "ebpf_egress"
    assert OLD.package.is_relative_to(INSTALLED / "venv")
    assert _modules(OLD.package) == _modules(OLD.source / "ebpf_egress")


def _modules(package):
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.py")}
