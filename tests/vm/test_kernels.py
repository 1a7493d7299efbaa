"""The enforcement tests, run on each kernel that we support rather than on this machine's."""

import shlex
import sys
from xml.etree import ElementTree

import pytest

from tests.vm.guest import HOST, Guest
from tests.vm.kernels import META_PACKAGES, REPOSITORY

SUITES = ("tests/kernel", "tests/enforcement", "tests/deploy")
SECONDS = 3600


@pytest.mark.vm
@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.parametrize("series", META_PACKAGES)
def test_enforcement(series):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--timeout=900",
        "--junit-xml=/share/report.xml",
        *SUITES,
    ]
    with Guest(series, HOST) as guest:
        result = guest.run(f"cd {shlex.quote(str(REPOSITORY))}; {shlex.join(command)}", SECONDS)
        assert result.status == 0, result.output
        suite = ElementTree.parse(guest.share / "report.xml").find("testsuite")
    assert int(suite.get("tests")) > 0 and int(suite.get("skipped")) == 0, result.output
    print(result.output.splitlines()[-1])
