"""The core enforcement tests run on each kernel that we support rather than on this machine's.

Starting a daemon is slow on an emulated CPU, so this is one test for each use of the kernel.
"""

import shlex
import sys
from xml.etree import ElementTree

import pytest

from tests.support.paths import REPOSITORY
from tests.support.vm.guest import HOST, Guest
from tests.support.vm.kernels import META_PACKAGES

ON_EACH_HOOK = (
    "test_reach.py::test_unlisted_addresses_get_nothing",
    "test_reach.py::test_an_inspected_rule_is_reached_only_through_the_broker",
    "test_budget.py::test_the_last_byte_of_the_budget_leaves_and_the_next_does_not",
    "test_server_name.py::test_of_two_hosts_on_one_address_only_the_listed_one_is_reached",
    "test_budget.py::test_a_revoked_run_is_closed_at_once",
)
TESTS = (
    "tests/system/enforcement/test_run.py::test_the_very_first_connect_is_enforced",
    "tests/system/deploy/test_doctor.py::test_a_link_on_which_we_cannot_be_first_is_named",
    "tests/system/deploy/test_containers.py::test_dockers_resolver_serves_listed_names_and_forwards_no_others",
    "tests/system/enforcement/test_daemon_killed.py::test_denials_hold[veth]",
    *(f"tests/system/enforcement/{test}[{kind}]" for test in ON_EACH_HOOK for kind in ("cgroup", "veth")),
)
SECONDS = 3600


@pytest.mark.vm
@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.parametrize("series", META_PACKAGES)
def test_enforcement(series):
    command = [sys.executable, "-m", "pytest", "-v", "--timeout=900", "--junit-xml=/share/report.xml", *TESTS]
    with Guest(series, HOST, steady=True) as guest:
        result = guest.run(f"cd {shlex.quote(str(REPOSITORY))}; {shlex.join(command)}", SECONDS)
        print(result.output)
        assert result.status == 0
        suite = ElementTree.parse(guest.share / "report.xml").find("testsuite")
    assert (int(suite.get("tests")), int(suite.get("skipped"))) == (len(TESTS), 0)
