"""Reads the resource limits that bind a cgroup, and puts the same limits on another."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ebpf_egress.errors import CannotEnforce

_WEIGHTS = ("cpu.weight", "io.weight", "io.bfq.weight")
_DEFAULT_WEIGHT = 100
_CPUSETS = ("cpuset.cpus", "cpuset.mems")
_UNLIMITED = 1 << 62  # A hugetlb file that was never written shows a number above this in place of "max".


class CgroupLimit(NamedTuple):
    """Writing `text` to the control file `file` sets this limit."""

    file: str
    text: str


def tightest(lineage: Iterable[str]) -> list[CgroupLimit]:
    """Give the tightest value of each limit that is set in these cgroups, which come deepest first."""
    found: dict[tuple[str, str], tuple[float, str]] = {}
    for folder in lineage:
        for file in os.listdir(folder):
            for key, size, value in _limits_in(Path(folder, file)):
                if (file, key) not in found or size < found[file, key][0]:
                    found[file, key] = size, value
    return [CgroupLimit(file, key + value) for (file, key), (_, value) in sorted(found.items())]


def _limits_in(path: Path) -> Iterator[tuple[str, float, str]]:
    """Yield the key, size and value of each limit that a control file sets. A key names a device, if any."""
    if path.name in _CPUSETS:
        # The deepest cgroup's effective set already allows for those above it, and equal sizes keep it.
        if path.read_text().strip():
            yield "", 0, _effective(path)
    elif path.name == "cpu.max":
        quota, period = path.read_text().split()
        if quota != "max":
            yield "", int(quota) / int(period), f"{quota} {period}"
    elif path.name in _WEIGHTS:
        for key, value in _entries(path.read_text()):
            if int(value) < _DEFAULT_WEIGHT:
                yield key, int(value), str(max(int(value), 1))  # An idle cgroup shows 0, which cannot be set.
    elif path.suffix in (".max", ".high"):
        for key, value in _entries(path.read_text()):
            if (size := math.inf if value == "max" else float(value)) < _UNLIMITED:
                yield key, size, value


def _entries(text: str) -> Iterator[tuple[str, str]]:
    """Split lines of the forms `VALUE`, `KEY VALUE` and `KEY FIELD=VALUE...` just before each value."""
    for line in text.splitlines():
        key, space, fields = line.partition(" ")
        if not space:
            yield "", key
        for field in fields.split():
            name, equals, value = field.rpartition("=")
            yield f"{key} {name}{equals}", value


def _effective(cpuset: Path) -> str:
    return Path(f"{cpuset}.effective").read_text().strip()


def impose(folder: str, limits: Iterable[CgroupLimit]) -> None:
    """Set limits on a cgroup, and enable their controllers in its parent. Each one is set, or this raises."""
    for file, text in limits:
        path = Path(folder, file)
        try:
            if not path.exists():
                Path(folder).with_name("cgroup.subtree_control").write_text(f"+{file.partition('.')[0]}")
            path.write_text(text)
        except OSError as error:
            raise _refusal(path, text, error.strerror) from None
        if file in _CPUSETS and _effective(path) != text:
            raise _refusal(path, text, f"the kernel gives it {_effective(path)}")


def _refusal(path: Path, text: str, cause: str | None) -> CannotEnforce:
    return CannotEnforce(
        f'cannot carry the caller\'s limit {path.name} "{text}" over to {path.parent}: {cause}; give the '
        "caller's unit Delegate=yes, or set cgroup_parent to run under that cgroup's limits instead"
    )
