import subprocess
import sys

import pytest

from ebpf_egress.audit.describe.status import host_port, usage
from tests.support.paths import REPOSITORY


@pytest.mark.parametrize(
    ("destination", "text"),
    [
        (("a.test", "203.0.113.1", 443), "a.test:443"),
        ((None, "2001:db8::1", 22), "[2001:db8::1]:22"),
        (("a.test", None, 0), "a.test"),
        ((None, None, None), "-"),
    ],
)
def test_a_destination(destination, text):
    assert host_port(*destination) == text


@pytest.mark.parametrize(
    ("dimension", "text"), [("bytes_out", "2 KiB"), ("window", "34m8s"), ("names", "2048"), ("later", "2048")]
)
def test_a_figure_is_spelt_in_its_dimensions_unit(dimension, text):
    assert usage(dimension, {"used": 2048, "limit": None}) == f"{text} of unlimited"


def test_it_imports_nothing_that_would_slow_status():
    script = "import sys, ebpf_egress.audit.describe.status; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=REPOSITORY, text=True).split()
    assert not {"msgspec", "typing", "dataclasses", "ebpf_egress.policy"} & set(loaded)
