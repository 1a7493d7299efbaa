"""Changes a run. Anyone may narrow it, but only a logged authorisation widens or reauthorizes it."""

import asyncio
import contextlib
from collections.abc import Callable

from ebpf_egress.errors import CannotEnforce, EgressError, InvalidInput
from ebpf_egress.model.holds import Attempt
from ebpf_egress.policy import family
from ebpf_egress.policy.decide.reach import is_denied
from ebpf_egress.policy.effective import NODE_DENY, Policy
from ebpf_egress.policy.rules import Budget, Rule
from ebpf_egress.runs import admission, totals
from ebpf_egress.runs.accounts import ancestors
from ebpf_egress.runs.attach_points import NoSandbox
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.enforcer import Enforcer
from ebpf_egress.runs.lifecycle import SUPERSEDED, Lifecycle, Phase
from ebpf_egress.runs.manager import RunManager
from ebpf_egress.runs.records import RunRecord
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.run_log import Approval, Operator, RunLog
from ebpf_egress.runs.table import RunTable


def prepared(policy: Policy) -> Policy:
    """Fill a policy's caches. That takes long for a large one, so do it in a thread and not on the loop."""
    _ = policy.hash, policy.index, policy.dropped_index
    return policy


class RunChanges:
    def __init__(
        self,
        runs: RunTable,
        manager: RunManager,
        enforcer: Enforcer,
        log: RunLog,
        clock: Clock,
        node_deny: tuple[str, ...],
    ) -> None:
        self._node_deny = node_deny
        self._runs, self._manager, self._enforcer, self._log, self._clock = (
            runs,
            manager,
            enforcer,
            log,
            clock,
        )

    def require_active(self, run: Run, verb: str) -> None:
        self._manager.check(run)
        if end := run.life.end:
            raise EgressError(f"cannot {verb} run {run.id}: it is {end.state}, for good; see `reauthorize`")

    async def put_in_force(self, run: Run) -> None:
        """Return once the kernel and the broker hold open flows, too, to the run's policy as it is now."""
        if not self._manager.sync(run):
            raise CannotEnforce(f"the kernel has no room for the new policy of run {run.id}, so it has ended")
        if sandbox := self._enforcer.sandbox_of(run):
            await self._enforcer.recheck_flows(sandbox)

    async def narrow(
        self,
        run: Run,
        drop: list[str],
        operator: Operator | None,
        rule: str | None = None,
        *,
        by: str | None = None,
    ) -> None:
        """With no operator, the agent asks for it, unless it is `rule`'s `then_drop` or `by` says who."""
        policy = await self._derive(run, "narrow", lambda policy: policy.narrowed(drop))
        if policy.hash == run.policy.hash:
            return  # An agent must not fill the log by saying it again.
        run.set_policy(policy)
        run.record.narrowings += 1
        run.denials.once.withdraw()
        self._log.narrowed(run, drop, operator, rule, by)
        self._manager.save(run)
        await asyncio.gather(self.put_in_force(run), self.narrow_children(run, drop))

    async def narrow_children(self, run: Run, drop: list[str]) -> None:
        """Bring a run's descendants within its policy.

        `drop` also applies to rules that they were widened by.
        """

        async def narrow(child: Run) -> None:
            await child.until(lambda life: life.phase not in (Phase.STARTING, Phase.ABANDONING))
            own = [
                *family.known_drops(child.policy, drop),
                *family.missed_drops(run.policy, child.policy, child.origin_of),
            ]
            with contextlib.suppress(EgressError):  # It fails only for a child that has ended.
                if own and child.life.phase is Phase.ACTIVE:
                    await self.narrow(child, list(dict.fromkeys(own)), None, by="ancestor")

        await asyncio.gather(*map(narrow, self._manager.families.below(run)))

    async def drop_on_use(self, run: Run, rule: str, drop: list[str]) -> None:
        """Carry out a rule's `then_drop` on a run's whole family and task, since they share files.

        Return once it is in force on all of them, even where something else dropped the same first.
        """
        families = self._manager.families
        families.remember_drops(run, drop)

        async def take_from(member: Run) -> None:
            await member.until(lambda life: life.phase not in (Phase.STARTING, Phase.ABANDONING))
            with contextlib.suppress(EgressError):  # It fails only for a run that has ended.
                await self.narrow(member, member.policy.known_drops(drop), None, rule)
                await self.put_in_force(member)
            await asyncio.gather(*map(take_from, families.below(member)))

        await asyncio.gather(*map(take_from, families.tops(run)))
        self.require_active(run, "narrow")

    async def apply_node_deny(self, run: Run) -> None:
        """Hold a run that began under other settings to the node's `deny` as it is now."""
        policy = run.policy.denying(self._node_deny)
        if policy is run.policy or not run.active:
            return
        run.set_policy(policy)
        if run.life.start_logged:
            run.record.narrowings += 1
            self._log.narrowed(run, list(self._node_deny), None, by="node")
        self._manager.save(run)
        if not run.life.has_sandbox:
            return
        with contextlib.suppress(CannotEnforce):  # The run has then ended.
            await self.put_in_force(run)
        # The kernel checks an open flow against its rule, and not against `deny`.
        if any(is_denied(policy, place) for place in await self._log.reached(run)) and run.active:
            self._manager.end(run, "revoked", NODE_DENY)

    async def widen(
        self,
        run: Run,
        parse: Callable[[Policy], tuple[Rule, ...]],
        approval: Approval,
        expires_at: float | None,
    ) -> list[str]:
        """Add the rules that `parse` gives for the run's policy, and give their ids."""
        policy = await self._derive(run, "widen", lambda policy: policy.widened(parse(policy)))
        if routing := self._enforcer.routing:
            routing.require_enforceable(policy, run.record.observe)
        rules = policy.rules[len(run.policy.rules) :]
        added = [rule.id for rule in rules]
        self._log.require_widening(run, policy, rules, approval, expires_at)
        run.set_policy(policy)
        run.remember_call(approval.call_id, added)
        self._manager.save(run)
        await self.put_in_force(run)
        return added

    async def allow_once(
        self, run: Run, attempt: Attempt, parse: Callable[[Policy], tuple[Rule, ...]], approval: Approval
    ) -> str:
        """Log the rule that `parse` gives, and offer it to the next such attempt alone. Give its id."""
        rule = (await self._derive(run, "widen", lambda policy: policy.widened(parse(policy)))).rules[-1]
        self._log.require_widening(run, run.policy, (rule,), approval, rule.expires_at)
        run.record.rule_ids.append(rule.id)  # Its shares are counted under this number.
        run.rule_numbers[rule.id] = len(run.record.rule_ids)
        run.denials.once.offer(attempt, rule)
        run.remember_call(approval.call_id, [rule.id])
        run.revision += 1  # The broker must learn to ask for it.
        self._manager.save(run)
        await self.put_in_force(run)
        return rule.id

    async def _derive(self, run: Run, verb: str, change: Callable[[Policy], Policy]) -> Policy:
        """Work out a run's next policy in a thread. The caller must set it before it awaits anything."""
        async with run.changing:
            self.require_active(run, verb)
            policy = run.policy
            policy = await asyncio.to_thread(lambda: prepared(change(policy)))
        self.require_active(run, verb)
        return policy

    async def supersede(self, old: Run, run_id: str | None, budget: Budget, approval: Approval) -> Run:
        """Reauthorize a run that may still be active. Its sandbox stalls between the two runs."""
        self._manager.check(old)
        if old.life.phase is not Phase.ACTIVE:
            return await self.reauthorize(old, run_id, budget, approval)
        self._unused_id(run_id, approval)
        self._log.require_writable()
        self._manager.families.check_superseding(old, budget)
        *_, top = old, *ancestors(old)
        runs = [s.run for s in self._enforcer.sandboxes if top in (s.run, *ancestors(s.run))]
        try:
            await self._set_superseding(runs, True)
            self._manager.end(old, "completed", SUPERSEDED)
            return await self.reauthorize(old, run_id, budget, approval)
        finally:
            await self._set_superseding(runs, False)

    async def _set_superseding(self, runs: list[Run], superseding: bool) -> None:
        for run in runs:
            run.superseding = superseding
            if run.life.phase is Phase.ACTIVE and (sandbox := self._enforcer.sandbox_of(run)):
                sandbox.sync_stalling()
                await self._enforcer.recheck_flows(sandbox)

    async def discard(self, run: Run) -> None:
        """Reset the connections that an ended run has kept, so that nothing which they hold back is sent."""
        self._manager.check(run)
        if not run.active:
            await self._manager.concluded(run)
        if run.keeps_connections and (sandbox := self._enforcer.sandbox_of(run)):
            run.discarded = True
            await self._enforcer.stop_serving(run)
            await self._enforcer.reset_flows(sandbox)

    def _unused_id(self, stated: str | None, approval: Approval) -> str:
        run_id = admission.new_id(stated, approval.call_id)
        if self._runs.get(run_id):
            raise InvalidInput(f'the run id "{run_id}" has been used; each is used once')
        return run_id

    async def reauthorize(self, old: Run, run_id: str | None, budget: Budget, approval: Approval) -> Run:
        """The new run carries on in the old one's sandbox, or is pending until another claims it."""
        self._manager.check(old)
        if old.active:
            raise EgressError(f"run {old.id} is still active; `widen` it, or give --now")
        before = old.policy
        policy = await asyncio.to_thread(
            lambda: prepared(before.with_budget(budget).denying(self._node_deny))
        )
        await self._manager.concluded(old)
        if not old.life.concluded:
            raise EgressError(f"run {old.id} never started")
        if old.life.successor:
            successor = self._runs.get(old.life.successor)
            if successor and approval.call_id in successor.record.calls:
                return successor
            raise EgressError(f"run {old.id} has already been reauthorized, as {old.life.successor}")

        sandbox = self._enforcer.sandbox_of(old) if old.life.keeps_sandbox else None
        if sandbox and sandbox.launched and old.record.on_terminal == "kill" and not old.superseded:
            sandbox = None
        record = _successor(old.record, self._unused_id(run_id, approval), bool(sandbox))
        record.took_connections_of = old.number if old.keeps_connections else 0
        record.relayed_reauthorizations += approval.via is not None
        new = Run(record, policy, Lifecycle())
        new.remember_call(approval.call_id, [])
        self._manager.families.succeed(old, new, approval)
        new.start_clock(self._clock)
        self._log.require_reauthorization(new, approval, totals.budget_usage(new, None))
        self._manager.hand_over(old, new, with_sandbox=bool(sandbox))
        if sandbox:
            await self._enforcer.recheck_flows(sandbox)
        elif isinstance(old.record.attach_point, NoSandbox):
            await self._manager.start(new, NoSandbox(), None, None)
        await self.carry_on(new)
        return new

    async def carry_on(self, run: Run) -> None:
        """Reauthorize the runs that ended with the run or the task that this one has started again."""
        if (given := run.record.authorized_by) is None:
            return
        for waiting in self._manager.families.waiting_for(run):
            operator = Operator(given.uid, given.sudo_uid)
            approval = Approval(given.by, given.ticket, operator, f"{run.id}/{waiting.id}")
            try:
                await self.reauthorize(waiting, None, waiting.policy.budget, approval)
            except EgressError as error:
                self._log.alert(
                    waiting, "not-carried-on", f"run {waiting.id} cannot carry on with {run.id}: {error}"
                )
        self._manager.families.carried_on(run)


def _successor(old: RunRecord, run_id: str, with_sandbox: bool) -> RunRecord:
    new = RunRecord(
        run_id,
        old.agent,
        old.on_terminal,
        list(old.rule_ids),
        observe=old.observe,
        task=old.task,
        labels=old.labels,
        reauthorize_command=old.reauthorize_command,
        approve_command=old.approve_command,
        recovery=old.recovery,
        relayed_reauthorizations=old.relayed_reauthorizations,
        parent=old.id,
    )
    if with_sandbox:
        new.attach_point, new.request_digest = old.attach_point, old.request_digest
        new.aliases, new.was_refused = [*old.aliases, old.id], old.was_refused
        new.hosts = old.hosts
    return new
