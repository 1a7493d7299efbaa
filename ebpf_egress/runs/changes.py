"""Changing a run: anyone may narrow it; only a logged authorisation widens it or follows it with another."""

import copy

from ebpf_egress.errors import CannotEnforce, EgressError, InvalidInput
from ebpf_egress.kernel.structs import RunState
from ebpf_egress.policy.effective import Budget, Policy, Rule
from ebpf_egress.policy.stored import encode_rule
from ebpf_egress.runs import ending, starting, status
from ebpf_egress.runs.grants import QuotaFull
from ebpf_egress.runs.records import Json, Record
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.sandbox import Sandbox


def require_active(registry: Registry, run: Run, verb: str) -> None:
    ending.end(registry, run, RunState.ACTIVE)
    if not run.active:
        raise EgressError(
            f"cannot {verb} run {run.id}: it is {run.record.state}, for good; see `reauthorize`"
        )


async def put_in_force(registry: Registry, run: Run) -> None:
    """Returns once the kernel and the broker hold open flows, too, to the run's policy as it is now."""
    try:
        if run.sandbox and not run.sandbox.leaving:
            run.sandbox.sync()
    except (OSError, QuotaFull):
        ending.end(registry, run, RunState.REVOKED, "table-full")
        raise CannotEnforce(
            f"the kernel has no room for the new policy of run {run.id}, so it has ended"
        ) from None
    await registry.services.update(run)
    if run.sandbox:
        await registry.hooks.cut(run.sandbox.site)


async def narrow(registry: Registry, run: Run, drop: list[str], caller: Json) -> None:
    require_active(registry, run, "narrow")
    policy = run.policy.narrowed(drop)
    if policy == run.policy:
        return  # so an agent cannot fill the log by saying it again
    run.adopt_policy(policy)
    run.record.narrowings += 1
    registry.journal.emit(run.event("narrowed", drop=drop, **caller, **run.policy_fields()))
    registry.save(run, policy=True)
    await put_in_force(registry, run)


async def widen(registry: Registry, run: Run, rules: tuple[Rule, ...], authorization: Json) -> None:
    require_active(registry, run, "widen")
    policy = run.policy.widened(rules)
    event = run.event(
        "widened",
        **authorization,
        rules=[encode_rule(rule) for rule in rules],
        budget=status.totals(run, registry.ledger, detailed=False)["budget"],
        policy=policy.to_json(),
        policy_hash=policy.hash,
    )
    registry.journal.require(event)
    run.adopt_policy(policy)
    registry.save(run, policy=True)
    await put_in_force(registry, run)


async def reauthorize(
    registry: Registry, old: Run, run_id: str | None, budget: Budget, authorization: Json
) -> Run:
    """The new run carries on in the old one's sandbox, or waits to be claimed if that is no more."""
    ending.end(registry, old, RunState.ACTIVE)
    if old.active:
        raise EgressError(f"run {old.id} is still active; `widen` it, or `revoke` it first")
    await old.concluded.wait()
    old = registry.find(old.id)
    if old.record.successor:
        raise EgressError(f"run {old.id} has already been reauthorized, as {old.record.successor}")

    sandbox = old.sandbox
    if sandbox and (sandbox.leaving or (sandbox.site.hook == "run" and old.record.on_terminal == "kill")):
        sandbox = None
    new = Run(_successor(old.record, starting.checked_id(run_id), sandbox), old.policy.with_budget(budget))
    if registry.store.find(new.id):
        raise InvalidInput(f'the run id "{new.id}" has been used; each is used once')
    starting.start_clock(registry, new.record)
    granted = status.totals(new, None, detailed=False)["budget"]
    registry.journal.require(
        new.event("reauthorized", parent=old.id, **authorization, budget=granted, **new.policy_fields())
    )
    _hand_over(registry, old, new.record, new.policy)
    if sandbox:
        carry_on(registry, old, new, sandbox)
        await registry.hooks.cut(sandbox.site)
    return new


def _successor(old: Record, run_id: str, sandbox: Sandbox | None) -> Record:
    return Record(
        run_id,
        old.agent,
        old.on_terminal,
        list(old.rule_ids),
        observe=old.observe,
        task=old.task,
        label=old.label,
        reauthorize_command=old.reauthorize_command,
        parent=old.id,
        aliases=[*old.aliases, old.id] if sandbox else [],
        site=sandbox.site if sandbox else None,
        attached=bool(sandbox),
    )


def _hand_over(registry: Registry, old: Run, new: Record, policy: Policy) -> None:
    """One write gives the sandbox to the new run, so after a crash exactly one of the two has it."""
    parent = copy.copy(old.record)
    parent.successor, parent.attached = new.id, parent.attached and not new.attached
    registry.store.add(new, policy, parent)
    old.record.successor = new.id


def carry_on(registry: Registry, old: Run | None, new: Run, sandbox: Sandbox) -> None:
    registry.hold(new)
    if registry.ledger.read(new.number) is None:
        starting.open_ledger(registry, new)
    sandbox.run, new.sandbox, new.names = new, sandbox, sandbox.reach.grants
    registry.journal.emit(starting.started_event(new))
    sandbox.sync()
    if old:
        ending.retire(registry, old)
    if sandbox.processes and new.record.on_terminal == "freeze":
        sandbox.processes.freeze(False)
    new.record.announced = True
    registry.save(new)
    ending.expire_on_time(registry, new)


def guard_addresses(registry: Registry, added: set[str]) -> None:
    """The node has taken on addresses, which runs may hold grants to."""
    for sandbox in registry.sandboxes:
        run = sandbox.run
        if (
            run.active
            and run.record.announced
            and (run.record.observe or any(map(sandbox.reach.grants.name_at, added)))
        ):
            registry.spawn(put_in_force(registry, run))


async def cover_new_links(registry: Registry, sandbox: Sandbox) -> None:
    before = len(sandbox.site.links)
    try:
        await registry.hooks.attach_new_links(sandbox)
    except CannotEnforce as error:
        if not sandbox.leaving and not registry.hooks.is_gone(sandbox.site):
            registry.journal.emit(sandbox.run.event("alert", kind="displaced", message=str(error)))
            displaced(registry, sandbox)
    if len(sandbox.site.links) > before and not sandbox.leaving:
        registry.save(sandbox.run)
        sandbox.sync()


def displaced(registry: Registry, sandbox: Sandbox) -> None:
    """Our hook was removed or is no longer first, so the run's record can no longer be vouched for."""
    ending.end(registry, sandbox.run, RunState.REVOKED, "displaced")
