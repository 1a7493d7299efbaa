"""A command of the first release imports two modules late, and may do so after an upgrade."""

import subprocess
import sys

import pytest

WAITING = """
import os, sys, types
if sys.argv[2] == "program":
    sys.modules["ebpf_egress.client"] = types.ModuleType("ebpf_egress.client")
from ebpf_egress.node import settings
from ebpf_egress.node.summon import summon
print(settings.load(sys.argv[1]).state_dir)
os.geteuid = lambda: 1000  # This keeps a test that is run by root from starting a daemon.
summon(sys.argv[1])
"""


@pytest.mark.parametrize("caller", ["command", "program"])
def test_the_first_releases_late_imports_reach_autostart(tmp_path, caller):
    (config := tmp_path / "node.yaml").write_text("state_dir: state\n")
    done = subprocess.run([sys.executable, "-c", WAITING, config, caller], capture_output=True, text=True)
    assert done.stdout == f"{tmp_path}/state\n"
    assert (
        f"DaemonDown: no daemon is running for {tmp_path}/state, and starting one needs root" in done.stderr
    )
