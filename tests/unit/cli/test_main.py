import subprocess
import sys

import pytest

from ebpf_egress.cli.main import COMMANDS, main
from tests.support.paths import REPOSITORY

# With -S, no package outside the standard library can be imported at all.
LIST_IMPORTS = """
import argparse, json, signal, sys
before = set(sys.modules)
import ebpf_egress.cli.main, ebpf_egress.cli.{}
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}})
"""
LIGHT = {"ebpf_egress", "__future__", "importlib", "_socket", "collections", "errno", "io", "time"}
LAUNCHER = {"ctypes", "_ctypes", "struct", "_struct", "select", "termios", "pwd", "grp"}
if sys.version_info >= (3, 14):  # ctypes imports these.
    LAUNCHER |= {"sysconfig", "threading", "_contextvars", "_weakrefset"}


@pytest.mark.parametrize(("command", "allowed"), [("run", LIGHT | LAUNCHER), ("status", LIGHT)])
def test_the_commands_that_start_most_often_import_nothing_heavy(command, allowed):
    script = [sys.executable, "-S", "-c", LIST_IMPORTS.format(command)]
    imported = set(subprocess.check_output(script, cwd=REPOSITORY, text=True).split())
    assert "ebpf_egress" in imported
    assert imported - allowed == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: ebpf-egress {command} ")
