"""Makes and removes the cgroups under `cgroup_parent`.

    run-ID              holds the command of one `run`
    caller-ID/run-ID    does the same, under a copy of the limits that bind the caller of `run`
    daemon-ID           holds an autostarted daemon and its children

Several nodes may share the parent. Any of them may remove a `caller-ID` or `daemon-ID` that is empty.
"""

import contextlib
import os
import re
import time
from pathlib import Path

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import mounts

EMPTYING_SECONDS = 1
POLL_SECONDS = 0.005
ENTER_ATTEMPTS = 3
_REMOVABLE = re.compile(r"(caller|daemon)-[0-9a-f]{16}")


def parent_of_ours(configured: str | None) -> str:
    """Give the `cgroup_parent` in use, which need not exist yet."""
    if configured is None:
        return os.path.join(mounts.cgroup_root(), "ebpf-egress")
    there = configured
    while not os.path.exists(there):
        there = os.path.dirname(there)
    if not os.path.exists(f"{there}/cgroup.controllers"):
        raise CannotEnforce(
            f"cgroup_parent {configured} is not in cgroup2; choose one under {mounts.cgroup_root()}"
        )
    return configured


def lineage(path: str) -> list[str]:
    """Give a cgroup and its ancestors, up to the root of the mount. A path outside cgroup2 gives none."""
    folders = []
    while os.path.exists(f"{path}/cgroup.controllers"):
        folders.append(path)
        path = os.path.dirname(path)
    return folders


def make_child(parent: str, kind: str) -> str:
    path = os.path.join(parent, f"{kind}-{os.urandom(8).hex()}")
    os.makedirs(path)
    return path


def remove_if_unused(path: str) -> None:
    """Remove a caller's or a daemon's cgroup, unless it has a process or a child. Leave any other alone."""
    if _REMOVABLE.fullmatch(os.path.basename(path)):
        with contextlib.suppress(OSError):
            os.rmdir(path)


def enter_daemon_cgroup(configured: str | None) -> None:
    """Move this process into a new cgroup, and remove those that earlier daemons left empty."""
    parent = parent_of_ours(configured)
    _sweep(parent)
    for attempts_left in reversed(range(ENTER_ATTEMPTS)):
        try:
            _enter(make_child(parent, "daemon"))
            return
        except OSError:  # A daemon that is exiting may have removed it just now.
            if not attempts_left:
                raise


def clear_away(configured: str | None, own: str) -> None:
    """Remove what is left under the parent, as a daemon with no run exits. `own` is the cgroup it is in."""
    try:
        parent = os.path.realpath(parent_of_ours(configured))
    except CannotEnforce:
        return
    if os.path.dirname(own) == parent and _REMOVABLE.fullmatch(os.path.basename(own)):
        _leave(own, lineage(parent)[0 if configured else 1 :])
    _sweep(parent)
    if configured is None:
        with contextlib.suppress(OSError):  # Another node's runs may be in it.
            os.rmdir(parent)


def _leave(own: str, ancestors: list[str]) -> None:
    """Move to the nearest ancestor that may hold a process, and give our children a moment to exit."""
    for folder in ancestors:
        with contextlib.suppress(OSError):
            _enter(folder)
            deadline = time.monotonic() + EMPTYING_SECONDS
            while "populated 1" in Path(own, "cgroup.events").read_text() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            return


def _enter(folder: str) -> None:
    Path(folder, "cgroup.procs").write_text("0")


def _sweep(parent: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(parent):
            remove_if_unused(os.path.join(parent, name))
