"""Carries out the lifecycle's effects. Every change of a run's phase goes through `RunManager.apply`."""

import asyncio
import contextlib
import os
import time
from typing import assert_never

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel.tables import MapContents
from ebpf_egress.model.status import State
from ebpf_egress.runs.accounts import Account, ancestors
from ebpf_egress.runs.attach_points import AttachPoint, NoSandbox
from ebpf_egress.runs.background import Background
from ebpf_egress.runs.draining import drain
from ebpf_egress.runs.enforcer import Enforcer
from ebpf_egress.runs.families import SHUTDOWN, Families, is_orphan
from ebpf_egress.runs.grants import QuotaFull
from ebpf_egress.runs.lifecycle import (
    RECORD_DAMAGED,
    Action,
    CloseLedger,
    Effect,
    End,
    EndRequested,
    HandedOver,
    LedgerEnded,
    Outcome,
    Phase,
    ReleaseRequested,
    Signal,
    Stimulus,
    step,
)
from ebpf_egress.runs.open_flows import kernel_flows
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.run_log import Approval, RunLog
from ebpf_egress.runs.sandbox import Sandbox
from ebpf_egress.runs.table import RunTable
from ebpf_egress.runs.tasks import Task

RECONCILE_WAIT_SECONDS = 1.0
POLL_SECONDS = 0.005
# The monitor finds the end of a window within a tick, which matters only for one that is shorter than this.
TIMED_WINDOW_SECONDS = 3600


class RunManager:
    def __init__(
        self, runs: RunTable, enforcer: Enforcer, log: RunLog, background: Background, families: Families
    ) -> None:
        self._runs, self._enforcer, self._log, self._background = runs, enforcer, log, background
        self.families = families
        self._recovering = True  # Until every run has been recovered, none may end another.

    def apply(self, run: Run, stimulus: Stimulus) -> None:
        outcome = step(run.life, stimulus)
        end = outcome[0].end if run.active else None
        task = end and self.families.end_task_with(run, end)
        self._carry_out(run, outcome)
        if end and not self._recovering:
            self._pass_on_end(run, end)
            if task:
                self._end_below(task, end)
            if run.record.task_ledger:
                self.families.close_idle_tasks()

    def recovered(self, runs: list[Run]) -> None:
        """Pass on the ends that the last daemon did not, or that recovery has found."""
        self._recovering = False
        for run in runs:
            self.check(run)
            if end := run.life.end:
                self._pass_on_end(run, end)
            elif is_orphan(run):
                self.end(run, "revoked", "interrupted")
        self.families.close_idle_tasks()

    async def shut_down(self) -> None:
        """End the runs of tasks, so that each task's count is on disk when the kernel's is lost."""
        runs = [run for task in self.families.tasks.in_kernel.values() for run in self.families.below(task)]
        for run in runs:
            self.end(run, "revoked", SHUTDOWN)
        await asyncio.gather(*map(self.concluded, runs))

    async def start(
        self, run: Run, point: AttachPoint, namespace: int | None, approval: Approval | None
    ) -> None:
        """Enforce on a sandbox and log the start, or else leave nothing of it.

        The sandbox takes over the descriptor `namespace`. `approval` is a reauthorization made elsewhere.
        """
        outcome = step(run.life, Signal.ATTACH)
        run.record.attach_point, point.number = point, run.number
        try:
            self._commit_task(run, starting=True)
            self._runs.commit(run, outcome[0])  # A daemon that dies after this leaves nothing unknown.
        except BaseException:
            run.record.attach_point = None
            if namespace is not None:
                os.close(namespace)
            self.families.close_idle_tasks()
            raise
        sandbox = self._enforcer.add_sandbox(run, point, namespace, MapContents())
        self._carry_out(run, outcome)
        try:
            self.families.share_names(run)
            await self._enforcer.attach(sandbox)
            if approval:
                self._log.require_reauthorization(run, approval, None)
            self._log.require_start(run)
        except BaseException as error:
            self.apply(run, Signal.START_FAILED)
            await run.until(lambda life: life.phase is not Phase.ABANDONING)
            self.families.close_idle_tasks()
            if isinstance(error, QuotaFull):
                raise CannotEnforce("the contract names more address ranges than a run may have") from None
            if isinstance(error, OSError):
                raise CannotEnforce(f"cannot enforce: {error}; see `ebpf-egress doctor`") from error
            raise
        self.apply(run, Signal.STARTED)

    def hand_over(self, old: Run, new: Run, with_sandbox: bool) -> None:
        """One write makes `new` the successor, so after a crash exactly one of the two has the sandbox."""
        leaving = step(old.life, HandedOver(new.id, with_sandbox))
        arriving = step(new.life, Signal.INHERIT if with_sandbox else Signal.AWAIT_CLAIM)
        self._commit_task(new, starting=with_sandbox)
        self._runs.commit(new, arriving[0], (old, leaving[0]))
        if with_sandbox:
            self._enforcer.pass_sandbox(old, new)
            with contextlib.suppress(QuotaFull):  # Its ancestors still count those names, by their numbers.
                self.families.share_names(new)
        try:
            self._carry_out(new, arriving)
        finally:
            self._carry_out(old, leaving)

    def end(self, run: Run, state: State, reason: str | None = None) -> None:
        """End a run, unless the kernel has already: the first end stands."""
        self.apply(run, EndRequested(End(state, reason, time.time())))

    def check(self, run: Run) -> None:
        """Act on it if the kernel has ended the run, or if its window is over."""
        if run.active:
            self._check_above(run)
        if run.active and (end := self._enforcer.check_ledger(run)):
            self.apply(run, LedgerEnded(self.families.inherited_end(run, end)))

    def sync(self, run: Run) -> bool:
        """Put the run's policy in force in the kernel. If there is no room, end the run and give False."""
        try:
            if run.life.keeps_sandbox:
                self._sandbox(run).sync()
        except (OSError, QuotaFull):
            self.end(run, "revoked", "table-full")
            return False
        return True

    def save(self, run: Run) -> None:
        if run.life.phase is not Phase.NEW and self._runs.save(run):
            self.apply(run, Signal.SAVED)

    def report_damage(self, run: Run) -> None:
        """Alert on what was damaged in the store, and write it anew. A run whose record was is revoked."""
        damage, run.damage = run.damage, None
        if damage == "record":
            outcome = "so the run is closed; what the audit log has of it was put back"
            self.end(run, "revoked", RECORD_DAMAGED)
        else:
            outcome = "and has been restored from the audit log"
        self._log.alert(run, RECORD_DAMAGED, f"the stored {damage} of run {run.id} was damaged, {outcome}")
        self.save(run)

    def apply_on_terminal(self, run: Run) -> None:
        try:
            self._sandbox(run).apply_on_terminal()
        except OSError as error:
            message = (
                f"cannot {run.record.on_terminal} the sandbox ({error.strerror}); it is isolated all the same"
            )
            self._log.alert_once(run, "on-terminal", message)

    async def finish(self, run: Run, hurry: bool = False) -> None:
        """Complete a run whose work is done, once what it has already written has left."""
        await drain(run, self._enforcer, self._log, hurry)
        self.end(run, "completed")
        await self.concluded(run)

    async def release(self, run: Run) -> None:
        """Free all that the run's sandbox holds, completing the run if it is still active."""
        self.apply(run, ReleaseRequested(time.time()))
        await run.until(lambda life: not (life.has_sandbox and life.release_wanted))
        if run.life.has_sandbox:
            raise CannotEnforce(f"cannot free the sandbox of run {run.id}; the daemon's own log says why")

    async def concluded(self, run: Run) -> None:
        """Wait until the run's end has been dealt with, or its start has been undone."""
        await run.until(lambda life: life.concluded or life.phase is Phase.NEW)

    def _carry_out(self, run: Run, outcome: Outcome) -> None:
        life, effects = outcome
        run.advance(life)
        for effect in effects:
            self._perform(run, effect)

    def _perform(self, run: Run, effect: Effect) -> None:
        match effect:
            case CloseLedger(end):
                self._check_above(run)
                if run.active:
                    stands = self._enforcer.close_ledger(run, end)
                    self.apply(run, LedgerEnded(self.families.inherited_end(run, stands)))
            case Action.CHECK_LEDGER:
                self.check(run)
            case Action.WATCH_DEADLINE:
                self._watch_deadline(run)
            case Action.FORGET_SANDBOX:
                self._enforcer.forget_sandbox(run)
            case Action.REMOVE_LEDGER:
                self._enforcer.remove_ledger(run)
            case Action.SAVE:
                self.save(run)
            case Action.DISCARD:
                self._runs.discard(run)
            case Action.TAKE_OVER:
                self._enforcer.open_ledger(run)
                self._log.inherited_start(run)
                self.apply(run, Signal.STARTED)
            case Action.SYNC:
                self.sync(run)
            case Action.THAW:
                if run.active:
                    self._sandbox(run).thaw()
            case Action.APPLY_ON_TERMINAL:
                if run.life.state != "completed" and not run.life.end_logged:
                    run.open_flows += kernel_flows(self._sandbox(run))
                self.apply_on_terminal(run)
            case Action.LOG_END | Action.NOTIFY_END:
                self._background.start(self._conclude(run, logged_before=effect is Action.NOTIFY_END))
            case Action.DISMANTLE:
                self._background.start(self._dismantle(run))
            case Action.KEEP_TOTALS:
                self._log.last_totals(run)
            case _:
                assert_never(effect)

    def _commit_task(self, run: Run, starting: bool) -> None:
        try:
            self.families.commit(run, starting)
        except (OSError, QuotaFull):
            raise CannotEnforce("the kernel has no room for the ledger of this task") from None

    def _check_above(self, run: Run) -> None:
        """An ancestor's end is acted on first, so that its descendants can name it."""
        if isinstance(above := run.above, Run):
            self.check(above)
        elif isinstance(above, Task):
            self.families.tasks.check(above)
            if above.record.end and not self._recovering:
                self._end_below(above, above.record.end)

    def _pass_on_end(self, run: Run, end: End) -> None:
        self._end_below(run, end)
        if not (isinstance(run.record.attach_point, NoSandbox) and run.life.keeps_sandbox):
            return
        if run.record.ended_by and isinstance(run.above, Run):
            run.above.record.cut_short.append(run.id)
            self.save(run.above)
        elif run.record.ended_with_task and isinstance(run.above, Task):
            run.above.record.cut_short.append(run.id)
        self.apply(run, ReleaseRequested(time.time()))

    def _end_below(self, account: Account, end: End) -> None:
        """The kernel has closed their ledgers already, unless one was made at that very moment."""
        for run in self.families.below(account):
            if not run.active:
                continue
            if closed := self._enforcer.check_ledger(run):
                stands = self.families.inherited_end(run, closed)
            else:
                stands = self.families.end_from_above(run, self._enforcer.close_ledger(run, end))
            self.apply(run, LedgerEnded(stands))

    async def _reconcile(self, run: Run) -> None:
        """A run's totals include its descendants', so their ends must be in the log first."""
        for other in [other for other in self._runs.open.values() if run in ancestors(other)]:
            await other.until(lambda life: life.end_logged or life.concluded or not life.has_sandbox)
        await self._log.reconcile_or_alert(run)

    def _watch_deadline(self, run: Run) -> None:
        window, number = run.policy.budget.window, run.number  # The timer must not keep the run in memory.

        def check() -> None:
            if still_open := self._runs.open.get(number):
                self.check(still_open)

        if window is not None and window < TIMED_WINDOW_SECONDS:
            asyncio.get_running_loop().call_later(window + POLL_SECONDS, check)

    async def _conclude(self, run: Run, logged_before: bool) -> None:
        try:
            self.families.keep_snapshot(run)
            await self._enforcer.stop_serving(run)
            self._log.end(run, lambda: self.apply(run, Signal.END_LOGGED), logged_before)
            reached = run.record.totals and (
                run.record.totals["destinations"] or run.record.took_connections_of
            )
            if run.life.has_sandbox and reached and not run.keeps_connections:
                await self._enforcer.reset_flows(self._sandbox(run))
            if run.life.start_logged and run.life.end_logged:
                # Most runs are reconciled by the time their `run` returns. A long log is not waited for.
                reconciling = self._background.start(self._reconcile(run))
                await asyncio.wait([reconciling], timeout=0 if run.superseded else RECONCILE_WAIT_SECONDS)
        finally:
            self.apply(run, Signal.CONCLUDED)

    async def _dismantle(self, run: Run) -> None:
        result = Signal.DISMANTLING_FAILED
        try:
            await self._enforcer.dismantle(self._sandbox(run))
            result = Signal.DISMANTLED
        finally:
            self.apply(run, result)

    def _sandbox(self, run: Run) -> Sandbox:
        sandbox = self._enforcer.sandbox_of(run)
        assert sandbox, f"run {run.id} has no sandbox while it is {run.life.phase.name}"
        return sandbox
