"""Says which sandboxes need a look, so that thousands of idle ones cost almost nothing.

A sandbox rests only while the kernel would tell us of every change to it: its ledger is compared twice a
second, and inotify reports the removal of its cgroup. Some are looked at in turn all the same.
"""

from typing import NamedTuple

from ebpf_egress.kernel import mounts
from ebpf_egress.kernel.cgroup_monitor import IN_DELETE, CgroupMonitor
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.runs.attach_points import AttachedCgroup
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.lifecycle import Lifecycle
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.sandbox import Sandbox

IN_TURN = 48  # This many are looked at each time. On a node that has no more, none rests.


class _Rest(NamedTuple):
    run: Run
    life: Lifecycle
    revision: int
    path: str
    until: float


class RestingSandboxes:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._removals: CgroupMonitor | None = None
        self._rests: dict[Sandbox, _Rest] = {}
        self._watched: set[Sandbox] = set()
        self._turn = 0

    def awake(self, sandboxes: list[Sandbox]) -> list[Sandbox]:
        """Give those that need a look now. Each of them stays awake until `rest` is called for it."""
        if len(sandboxes) <= IN_TURN:
            self._rests, self._watched = {}, set()
            return sandboxes
        removals = self._removals = self._removals or CgroupMonitor(mounts.cgroup_root(), IN_DELETE)
        rests, removed, changed, now = self._rests, removals.drain(), self._ledger.changed(), uptime()
        if not removals.complete:
            rests.clear()
        self._turn += IN_TURN
        if self._turn >= len(sandboxes):
            self._turn = 0
            self._forget_others(sandboxes, removals)
        for sandbox in sandboxes[self._turn : self._turn + IN_TURN]:
            rests.pop(sandbox, None)
        awake = []
        for sandbox in sandboxes:
            if rest := rests.get(sandbox):
                run, life, revision, path, until = rest
                is_same = run is sandbox.run and run.life is life and run.revision == revision
                if is_same and now < until and run.number not in changed and path not in removed:
                    continue
                del rests[sandbox]
            if sandbox not in self._watched and (watched := _path_of(sandbox)):
                removals.watch(watched)  # This comes before the look, so that no removal falls between.
                self._watched.add(sandbox)
            awake.append(sandbox)
        return awake

    def rest(self, sandbox: Sandbox, until: float) -> None:
        """Nothing is due for this sandbox before that time on the boot clock, unless something changes."""
        run = sandbox.run
        if sandbox in self._watched and run.active and not run.above and (path := _path_of(sandbox)):
            self._rests[sandbox] = _Rest(run, run.life, run.revision, path, until)

    def _forget_others(self, sandboxes: list[Sandbox], removals: CgroupMonitor) -> None:
        if (gone := self._watched.difference(sandboxes)) or not removals.complete:
            self._watched -= gone
            for sandbox in gone:
                self._rests.pop(sandbox, None)
            removals.watch_only(filter(None, map(_path_of, self._watched)))


def _path_of(sandbox: Sandbox) -> str | None:
    """Nothing reports a tcx program's removal, a container's new link or the death of a `run`."""
    point = sandbox.point
    return point.cgroup.path if isinstance(point, AttachedCgroup) and point.cgroup else None
