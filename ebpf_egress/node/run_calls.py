"""Answers the control calls that wait for, end or change a run that exists."""

import asyncio
import contextlib

from ebpf_egress.config import scalars
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.model import control
from ebpf_egress.node import run_requests
from ebpf_egress.node.control import Caller
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load import assemble
from ebpf_egress.policy.review import lint
from ebpf_egress.policy.rules import Rule
from ebpf_egress.runs.attach_points import LaunchedCgroup
from ebpf_egress.runs.changes import RunChanges
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.manager import RunManager
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.run_log import RunLog
from ebpf_egress.runs.table import RunTable

SUPERSEDING_SECONDS = 30


class RunCalls:
    """Each method gives the run whose status is the answer."""

    def __init__(
        self,
        runs: RunTable,
        manager: RunManager,
        changes: RunChanges,
        log: RunLog,
        clock: Clock,
        require: tuple[str, ...],
    ) -> None:
        self._runs, self._manager, self._changes = runs, manager, changes
        self._log, self._clock, self._require = log, clock, require

    async def wait(self, call: control.WaitCall) -> Run:
        run = self._find(call.run, call.follow)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(call.timeout):
                await self._manager.concluded(run)
                while (successor := await self._past_supersession(run)) is not run:
                    await self._manager.concluded(run := successor)
        return run

    async def finish(self, call: control.FinishCall) -> Run:
        run = await self._past_supersession(self._find(call.run, call.follow))
        ended_before = not run.active
        if call.exit_status is not None and run.record.exit_status is None:
            run.record.exit_status = call.exit_status
            self._manager.save(run)
        await self._manager.finish(run, call.hurry)
        if call.exit_status is not None or ended_before:
            await self._release_launched(run)
        return run

    async def revoke(self, caller: Caller, call: control.RevokeCall) -> Run:
        run = await self._past_supersession(self._runs.find(call.run))
        by = None if call.by is None else run_requests.stated_text("by", call.by)
        ticket = None if call.ticket is None else run_requests.stated_text("ticket", call.ticket)
        if run.active:
            run.revoked_by, run.revocation = run_requests.operator(caller), (by, ticket)
            self._manager.end(run, "revoked", "operator")
        else:
            await self._release_launched(run)
        await self._manager.concluded(run)
        return run

    async def detach(self, caller: Caller, call: control.DetachCall) -> Run:
        run = self._runs.find(call.run)
        self._manager.check(run)
        if run.active:
            raise EgressError(f"run {run.id} is still active; `finish` or `revoke` it first")
        if (current := self._runs.follow(run.id)) is not run and current.life.has_sandbox:
            raise EgressError(f"the sandbox of run {run.id} now belongs to run {current.id}")
        if run.life.has_sandbox:
            self._log.require_detachment(run, run_requests.operator(caller))
            await self._manager.release(run)
        return run

    async def narrow(self, caller: Caller, call: control.NarrowCall) -> Run:
        run = self._runs.find(call.run)
        await self._changes.narrow(run, call.drop, run_requests.operator(caller))
        return run

    async def widen(self, caller: Caller, call: control.WidenCall) -> tuple[Run, list[str], list[str]]:
        """Give also the ids of the rules that were added, and warnings about them."""
        run, approval = self._runs.find(call.run), run_requests.approval(caller, call.by, call.ticket)
        now = run.now() if run.life.has_sandbox else self._clock.now()
        if caller.call_id in run.record.calls:
            added = run.record.calls[caller.call_id]
        else:
            expires_at = _expiry(call.duration, now)

            def parse(policy: Policy) -> tuple[Rule, ...]:
                by, ticket = approval.by, approval.ticket
                return assemble.extra_rules(
                    policy, call.flags, caller.read, now, by, ticket, expires_at, self._require
                )

            added = await self._changes.widen(run, parse, approval, expires_at)
        policy = run.policy
        in_force = tuple(filter(None, map(policy.rule, added)))
        warnings = await asyncio.to_thread(lambda: list(lint.unchecked_by_tunnels(policy, in_force, now)))
        return run, added, [str(problem) for problem in warnings]

    async def reauthorize(self, caller: Caller, call: control.ReauthorizeCall) -> Run:
        old, approval = self._runs.find(call.run), run_requests.approval(caller, call.by, call.ticket)
        budget = assemble.budget_from(old.policy.budget, call.flags)
        run_id = run_requests.optional_text("id", call.flags.get("id"))
        if call.discard:
            if call.now:
                raise InvalidInput("--now cuts no connection, so it has nothing to --discard; leave one out")
            await self._changes.discard(old)
        reauthorize = self._changes.supersede if call.now else self._changes.reauthorize
        return await reauthorize(old, run_id, budget, approval._replace(discard=call.discard))

    async def _past_supersession(self, run: Run) -> Run:
        """A caller that gives an id from before `reauthorize --now` means the run that followed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SUPERSEDING_SECONDS):
                while run.superseded:
                    await run.until(lambda life: bool(life.successor) or not life.keeps_sandbox)
                    if not (successor := run.life.successor and self._runs.get(run.life.successor)):
                        break
                    run = successor
        return run

    def _find(self, run_id: str, follow: bool) -> Run:
        return self._runs.follow(run_id) if follow else self._runs.find(run_id)

    async def _release_launched(self, run: Run) -> None:
        """Nothing that `run` started outlives its run. This is also the way to be rid of a frozen one."""
        if run.life.has_sandbox and isinstance(run.record.attach_point, LaunchedCgroup):
            await self._manager.release(run)


def _expiry(duration: str | None, now: float) -> float | None:
    try:
        seconds = None if duration is None else scalars.limit(scalars.duration)(duration)
    except ValueError as error:
        raise InvalidInput(f'--for: "{duration}": {error}') from None
    return seconds and now + seconds
