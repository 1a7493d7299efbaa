"""The calls that stand in for Python's own behave as those do."""

import os
import signal
import subprocess
import sys

import pytest

from ebpf_egress import portable
from tests.support.paths import REPOSITORY


def test_a_file_in_memory_is_not_inherited():
    with open(portable.memfd_create("name"), "w+b", buffering=0) as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:name (deleted)"
        assert not os.get_inheritable(file.fileno())


def test_a_process_is_signalled_by_descriptor_until_it_is_gone():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child,
        open(portable.pidfd_open(child.pid)) as fd,
    ):
        portable.pidfd_send_signal(fd.fileno(), signal.SIGTERM)
        assert child.wait(20) == -signal.SIGTERM
        with pytest.raises(ProcessLookupError):
            portable.pidfd_send_signal(fd.fileno(), signal.SIGTERM)


def test_importing_the_package_supplies_what_is_missing():
    code = "import os; vars(os).pop('pidfd_open', None); import ebpf_egress; print(os.pidfd_open.__module__)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY, text=True)
    assert printed == "ebpf_egress.portable\n"
