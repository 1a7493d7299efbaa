"""Linux 6.1 is the floor, and its verifier refuses code that later ones accept."""

import shlex
import sys

import pytest

from tests.support.paths import REPOSITORY
from tests.support.vm.guest import HOST, Guest

LOAD = """
import os
from ebpf_egress.kernel import programs
programs.LOG_LINES = 60
loaded = programs.load("/sys/fs/bpf/trial")
print(os.uname().release, *(program.section for program in loaded.by_name.values() if program.fd >= 0))
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize("series", ["6.1", pytest.param("6.12", marks=pytest.mark.vm)])
def test_every_program_loads(series):
    with Guest(series, HOST, memory=1024) as guest:
        output = guest.check(
            f"cd {shlex.quote(str(REPOSITORY))}; {shlex.join([sys.executable, '-c', LOAD])}", 500
        )
    release, *sections = output.split()
    assert release.startswith(f"{series}.")
    assert {"cgroup_skb/egress", "cgroup/connect4", "tc"} <= set(sections)
