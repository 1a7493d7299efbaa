"""Looks at each run twice a second, for all that no kernel event announces or whose event was lost."""

import asyncio
import logging
import math
import time

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel.control import boot_ns
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.runs import processes
from ebpf_egress.runs.attach_points import AttachPoint, LaunchedCgroup, hooked_cgroup, hooked_links
from ebpf_egress.runs.background import Background
from ebpf_egress.runs.changes import RunChanges
from ebpf_egress.runs.departures import Departures
from ebpf_egress.runs.hooks import Hooks
from ebpf_egress.runs.lifecycle import ReleaseRequested
from ebpf_egress.runs.manager import RunManager
from ebpf_egress.runs.resting import RestingSandboxes
from ebpf_egress.runs.run_log import RunLog
from ebpf_egress.runs.sandbox import Sandbox
from ebpf_egress.text import duration

SANDBOXES_AT_A_TIME = 50

logger = logging.getLogger(__name__)


class SandboxMonitor:
    def __init__(
        self,
        manager: RunManager,
        changes: RunChanges,
        log: RunLog,
        ledger: Ledger,
        hooks: Hooks,
        background: Background,
        departures: Departures,
    ) -> None:
        self._manager, self._changes, self._log = manager, changes, log
        self._ledger, self._hooks, self._background = ledger, hooks, background
        self._departures, self._resting = departures, RestingSandboxes(ledger)

    async def look_at(self, sandboxes: list[Sandbox], can_open_files: bool) -> None:
        """A daemon that has no descriptor left can read the ledgers, but cannot look at the sandboxes."""
        gone, sandboxes = [], self._resting.awake(sandboxes)
        for count, sandbox in enumerate(sandboxes, 1):
            try:
                due = self._look_at_run(sandbox) if _settled(sandbox) else 0.0
                if _settled(sandbox) and can_open_files:
                    if self._is_gone(sandbox.point):
                        gone.append(sandbox)
                    elif self._hooks.has_new_devices(sandbox):
                        self._background.start(self._hook_new_links(sandbox))
                    else:
                        self._resting.rest(sandbox, due)
            except Exception:  # One run's failure is no reason to miss the others.
                logger.exception("cannot watch run %s", sandbox.run.id)
            if not count % SANDBOXES_AT_A_TIME:
                await asyncio.sleep(0)
        if not can_open_files:
            return
        self._release(gone)
        self._departures.look()
        for sandbox in await self._hooks.displaced(list(filter(_settled, sandboxes))):
            self._manager.end(sandbox.run, "revoked", "displaced")

    def release_predecessors(self, sandboxes: list[Sandbox], point: AttachPoint) -> None:
        """End the runs of the sandboxes that `point` replaces, so that an exhausted one holds its task."""
        names = _names(point)
        self._release([s for s in sandboxes if names & _names(s.point) and self._is_gone(s.point)])

    def guard_addresses(self, sandboxes: list[Sandbox], added: set[str]) -> None:
        """Withdraw the grants to addresses that the node has just taken on."""
        for sandbox in filter(_settled, sandboxes):
            run = sandbox.run
            if run.active and (run.record.observe or any(map(sandbox.reach.grants.name_at, added))):
                self._background.start(self._changes.put_in_force(run))

    def sync(self, sandboxes: list[Sandbox]) -> None:
        """Put their policies in force again, after a change to something else that their grants follow."""
        for sandbox in filter(_settled, sandboxes):
            if sandbox.run.active:
                self._background.start(self._changes.put_in_force(sandbox.run))

    def _look_at_run(self, sandbox: Sandbox) -> float:
        """Give the time on the boot clock at which time alone next gives cause to look."""
        run, due = sandbox.run, 0.0
        if entry := self._ledger.read(run.number):
            run.tally_entries = entry.tally_count
            if entry.state != "active" or entry.is_due(boot_ns()):
                self._manager.check(run)
            self._log.watch(run, entry)
            expiry = math.inf if run.next_expiry is None else run.next_expiry - run.record.clock_offset
            due = min(self._log.next_watch(run, entry), expiry, (entry.deadline or math.inf) / 1e9)
        if run.active and run.next_expiry is not None and run.now() >= run.next_expiry:
            self._background.start(self._changes.put_in_force(run))
        if not run.active and run.record.on_terminal == "kill":
            self._manager.apply_on_terminal(run)  # Something may have been started in it since.
        end, grace = run.life.stated_end, run.record.recovery.kill_after
        if end and grace and sandbox.processes and time.time() >= end.at + grace:
            message = f"nobody reauthorized run {run.id} within {duration(grace)}, so its sandbox is killed"
            self._log.alert_once(run, "kill-after", message)
            sandbox.processes.kill()
        return due

    def _is_gone(self, point: AttachPoint) -> bool:
        return self._hooks.is_gone(point) or (
            isinstance(point, LaunchedCgroup) and not processes.is_alive(point.owner)
        )

    def _release(self, gone: list[Sandbox]) -> None:
        runs = [sandbox.run for sandbox in gone if _settled(sandbox)]
        self._departures.add(runs)
        for run in runs:
            try:
                self._manager.check(run)
                self._manager.apply(run, ReleaseRequested(time.time()))
            except Exception:
                logger.exception("cannot release run %s", run.id)

    async def _hook_new_links(self, sandbox: Sandbox) -> None:
        before = len(hooked_links(sandbox.point))
        try:
            await self._hooks.attach_new_links(sandbox)
        except CannotEnforce as error:
            if _settled(sandbox) and not self._hooks.is_gone(sandbox.point):
                self._log.alert(sandbox.run, "displaced", str(error))
                self._manager.end(sandbox.run, "revoked", "displaced")
        if len(hooked_links(sandbox.point)) > before and _settled(sandbox):
            self._manager.save(sandbox.run)
            self._manager.sync(sandbox.run)


def _names(point: AttachPoint) -> set[str]:
    cgroup = hooked_cgroup(point)
    return {cgroup.path} if cgroup else {link.name for link in hooked_links(point)}


def _settled(sandbox: Sandbox) -> bool:
    """Say whether the sandbox is neither being set up nor being taken down."""
    return sandbox.run.life.start_logged and sandbox.run.life.keeps_sandbox
