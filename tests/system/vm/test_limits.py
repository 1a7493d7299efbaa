"""The caller's limits are tested in a guest, where the tests may enable every controller for the root."""

import shlex
import sys

import pytest

from tests.support.vm.guest import HOST, Guest
from tests.support.vm.kernels import REPOSITORY

SECONDS = 3600


@pytest.mark.vm
@pytest.mark.timeout(SECONDS + 600)
def test_the_callers_limits_bind_its_command():
    command = [sys.executable, "-m", "pytest", "-v", "--timeout=900", "tests/system/vm/guest_limits.py"]
    with Guest("6.1", HOST, steady=True) as guest:
        guest.check("modprobe loop")
        guest.check("echo +memory +pids +cpu +cpuset +io +hugetlb > /sys/fs/cgroup/cgroup.subtree_control")
        print(guest.check(f"cd {shlex.quote(str(REPOSITORY))}; {shlex.join(command)}", SECONDS))
