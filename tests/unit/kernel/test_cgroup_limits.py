"""The files here have the kernel's formats. tests/system/vm/test_limits.py uses the kernel's own."""

import pytest

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel.cgroup_limits import CgroupLimit, impose, tightest

UNSET = {
    "memory.max": "max",
    "memory.min": "4096",
    "memory.current": "4096",
    "pids.max": "max",
    "cpu.max": "max 100000",
    "cpu.max.burst": "0",
    "cpu.weight": "100",
    "cpuset.cpus": "",
    "cpuset.cpus.effective": "0-7",
    "io.max": "",
    "io.weight": "default 100",
    "misc.max": "sev max",
    "hugetlb.2MB.max": "9223372036854771712",
    "cgroup.max.depth": "3",
}


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [
        ({}, {}, []),
        ({"memory.max": "4096"}, {}, [("memory.max", "4096")]),
        ({"memory.max": "8192"}, {"memory.max": "12288"}, [("memory.max", "8192")]),
        ({"pids.max": "100"}, {"pids.max": "20"}, [("pids.max", "20")]),
        (
            {"memory.high": "4096"},
            {"memory.swap.max": "0"},
            [("memory.high", "4096"), ("memory.swap.max", "0")],
        ),
        ({}, {"hugetlb.2MB.max": "0"}, [("hugetlb.2MB.max", "0")]),
        ({"cpu.max": "5000 10000"}, {"cpu.max": "20000 100000"}, [("cpu.max", "20000 100000")]),
        ({"cpu.weight": "500"}, {}, []),
        ({"cpu.weight": "500"}, {"cpu.weight": "20"}, [("cpu.weight", "20")]),
        ({"cpu.weight": "0"}, {}, [("cpu.weight", "1")]),
        ({"cpu.uclamp.max": "80.50"}, {"cpu.uclamp.max": "max"}, [("cpu.uclamp.max", "80.50")]),
        (
            {"cpuset.cpus": "2-5", "cpuset.cpus.effective": "2-3"},
            {"cpuset.cpus": "0-3", "cpuset.cpus.effective": "0-3"},
            [("cpuset.cpus", "2-3")],
        ),
        ({}, {"cpuset.cpus": "1", "cpuset.cpus.effective": "1"}, [("cpuset.cpus", "1")]),
        (
            {"io.max": "8:0 rbps=900 wbps=max riops=5 wiops=max"},
            {"io.max": "8:0 rbps=700 wbps=max riops=9 wiops=max\n8:16 rbps=max wbps=3 riops=max wiops=max"},
            [("io.max", "8:0 rbps=700"), ("io.max", "8:0 riops=5"), ("io.max", "8:16 wbps=3")],
        ),
        ({"io.weight": "default 200\n8:0 10"}, {}, [("io.weight", "8:0 10")]),
        ({"misc.max": "sev 2\nsev_es max"}, {}, [("misc.max", "sev 2")]),
    ],
)
def test_the_tightest_of_each_limit_is_found(tmp_path, inner, outer, expected):
    for name, files in (("inner", inner), ("outer", outer)):
        (tmp_path / name).mkdir()
        for file, text in (UNSET | files).items():
            (tmp_path / name / file).write_text(text and f"{text}\n")
    assert tightest([str(tmp_path / "inner"), str(tmp_path / "outer")]) == expected


def test_a_limit_that_cannot_be_set_is_named(tmp_path):
    with pytest.raises(CannotEnforce, match=r'limit pids\.max "20"'):
        impose(str(tmp_path / "gone/caller"), [CgroupLimit("pids.max", "20")])
